"""One row for each run: rounded for people, and in full for `report.csv`."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shoal.trainer.config import units
from shoal.trainer.sweeps.runs import Run

_WIDE = 150  # columns, from which a reason has room in its row
_NUMBER = re.compile(r"[+-]?\d*\.?\d+([eE][+-]?\d+)?")


@dataclass
class Column:
    name: str
    cells: list[str]
    is_figure: bool = False


def rate_of(runs: list[Run]) -> tuple[str, list[float | None]]:
    timed = [run.figures for run in runs if run.figures.samples_per_s]
    if timed and all(figures.tokens_per_s for figures in timed):
        return "tokens/s", [run.figures.tokens_per_s for run in runs]
    return "samples/s", [run.figures.samples_per_s for run in runs]


def _loss(loss: float) -> str:
    return f"{loss:.4f}" if 1e-3 <= abs(loss) < 1e5 else f"{loss:.3g}"


def columns(runs: list[Run]) -> list[Column]:
    """Without those that no run has a figure for."""

    def figure(name: str, values: list[float | None], text: Callable[[float], str]) -> Column:
        return Column(name, ["" if value is None else text(value) for value in values], True)

    own = [run.figures for run in runs]
    found = [
        Column("run", [run.name for run in runs]),
        *(Column(key, [run.keys[key] for run in runs]) for key in runs[0].keys),
        figure(*rate_of(runs), units.speed),
        figure("peak memory", [run.peak for run in runs], units.size),
        figure("idle", [max(f.idle_share or (), default=None) for f in own], "{:.0%}".format),
        figure("loss", [f.train_loss for f in own], _loss),
        figure("val loss", [f.val_loss for f in own], _loss),
        Column("status", ["" if f.status == "finished" else f.status for f in own]),
        Column("reason", [run.reason for run in runs]),
    ]
    return [column for column in found if any(column.cells)]


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show(runs: list[Run], screen: Console) -> None:
    shown = columns(runs)
    is_apart = any(run.reason for run in runs) and screen.width < _WIDE
    table = Table(box=None, pad_edge=False, padding=(0, 1 if screen.width < 100 else 2, 0, 0))
    for column in (shown := shown[:-1] if is_apart else shown):
        side = "right" if column.is_figure else "left"
        table.add_column(Text(_printable(column.name)), justify=side, overflow="fold")  # type: ignore[arg-type]
        if column.is_figure:
            table.columns[-1].min_width = max(map(len, column.cells))
    for row in zip(*(column.cells for column in shown), strict=True):
        table.add_row(*(Text(_printable(cell)) for cell in row))
    screen.print(table)
    for run in runs if is_apart else ():
        if run.reason:
            screen.print(Text(_printable(f"{run.name}: {run.reason}")))


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@")
    return f"'{cell}" if is_risky and not _NUMBER.fullmatch(str(cell)) else cell


def as_csv(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        figures = run.figures.model_dump(exclude={"format_version", "error", *run.keys})
        figures["peak_memory_bytes"] = run.peak
        figures["idle_share"] = max(run.figures.idle_share or (), default=None)
        rows.append({"run": run.name} | run.keys | figures | {"reason": run.reason})
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text).writerows(map(_inert, line) for line in lines)
    return text.getvalue()
