"""Usage: shoal report DIR

Prints a table of the runs under DIR, which is a sweep's folder or any other, and writes
DIR/report.csv and DIR/report.html. A sweep does the same when it ends.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.units import near
from shoal.trainer.launcher.display import plain_screen
from shoal.trainer.sweeps import tables
from shoal.trainer.sweeps.runs import Run, find_runs
from shoal.trainer.system.files import write_atomically


def report(folder: Path) -> list[Run]:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # of its caches
    from shoal.trainer.sweeps.html_report import as_html

    runs, screen = find_runs(folder), plain_screen()
    tables.show(runs, screen)
    table = tables.as_csv(runs)
    files = {
        # Excel takes a file for UTF-8 only if it starts with this mark.
        "report.csv": table if table.isascii() else f"\ufeff{table}",
        "report.html": as_html(f"Shoal report: {folder.resolve().name}", runs),
    }
    for name, text in files.items():
        try:
            write_atomically(folder / name, text.encode("utf-8", "backslashreplace").decode())
        except OSError as error:
            raise ShoalError(
                f"Cannot write {folder / name}: {error.strerror}.\nMend the folder, or copy it."
            ) from None
    screen.print(f"\nThe report is in {near(folder / 'report.html')} and .csv", soft_wrap=True)
    return runs


def main(words: Sequence[str]) -> None:
    if words[1:]:
        raise ShoalError("shoal report takes one folder.\nName the one that holds all the runs.")
    report(Path(words[0]).expanduser())
