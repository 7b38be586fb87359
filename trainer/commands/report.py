"""Usage: shoal report DIR

Prints a table of the runs under DIR, which is a sweep's folder or any other, and writes
DIR/report.csv and DIR/report.html. A sweep does the same when it ends.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.units import near
from shoal.trainer.sweeps import tables
from shoal.trainer.sweeps.runs import Run, find_runs
from shoal.trainer.system import own_files
from shoal.trainer.system.terminal import plain_console, printable


def report(folder: Path) -> list[Run]:
    """Prints the table of the runs under `folder`, writes the report, and returns the runs."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # hides messages about its caches
    from shoal.trainer.sweeps.html_report import as_html

    runs = find_runs(folder)
    tables.show(runs, plain_console())
    table = tables.as_csv(runs)
    files = {
        # Excel reads a file as UTF-8 only if it starts with a byte order mark.
        "report.csv": table if table.isascii() else f"\ufeff{table}",
        "report.html": as_html(f"Shoal report: {folder.resolve().name}", runs),
    }
    written = []
    for name, text in files.items():
        try:
            written.append(own_files.publish(folder / name, printable(text)))
        except OSError as error:
            raise ShoalError(
                f"Cannot write {folder / name}: {error.strerror}.\nMend the folder, or copy it."
            ) from None
        for notice in own_files.detour_notices(folder / name, written[-1]):
            print(f"Note: {notice}")
    print(f"\nThe report is in {near(written[1])} and {written[0].name}")
    return runs


def main(args: Sequence[str]) -> None:
    if args[1:]:
        raise ShoalError("shoal report takes one folder.\nName the one that holds all the runs.")
    report(Path(args[0]).expanduser())
