"""The report's table, with a row for each run: rounded for display, and in full for the CSV."""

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
from shoal.trainer.system.terminal import printable

_WIDE = 150  # the terminal width from which a failure's reason fits in its row
_NUMBER = re.compile(r"[+-]?\d*\.?\d+([eE][+-]?\d+)?")


@dataclass
class Column:
    name: str
    cells: list[str]
    is_numeric: bool = False


def throughputs(runs: list[Run]) -> tuple[str, list[float | None]]:
    """Returns a unit and each run's throughput: tokens/s if every timed run has that."""
    timed = [run.results for run in runs if run.results.samples_per_s]
    if timed and all(results.tokens_per_s for results in timed):
        return "tokens/s", [run.results.tokens_per_s for run in runs]
    return "samples/s", [run.results.samples_per_s for run in runs]


def _loss(loss: float) -> str:
    return f"{loss:.4f}" if 1e-3 <= abs(loss) < 1e5 else f"{loss:.3g}"


def _metric_names(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.results.metrics))


def columns(runs: list[Run]) -> list[Column]:
    """Returns the table's columns, without those that are empty for every run."""

    def numeric(name: str, values: list[float | None], text: Callable[[float], str]) -> Column:
        return Column(name, ["" if value is None else text(value) for value in values], True)

    own = [run.results for run in runs]
    found = [
        Column("run", [run.name for run in runs]),
        *(Column(key, [run.keys[key] for run in runs]) for key in runs[0].keys),
        numeric(*throughputs(runs), units.speed),
        numeric("peak memory", [run.peak for run in runs], units.size),
        numeric("idle", [max(f.idle_share or (), default=None) for f in own], "{:.0%}".format),
        numeric("loss", [f.train_loss for f in own], _loss),
        numeric("val loss", [f.val_loss for f in own], _loss),
        *(
            numeric(name.replace("_", " ", 1), [f.metrics.get(name) for f in own], _loss)
            for name in _metric_names(runs)
        ),
        Column("status", ["" if f.status == "finished" else f.status for f in own]),
        Column("reason", [run.reason for run in runs]),
    ]
    return [column for column in found if any(column.cells)]


def show(runs: list[Run], console: Console) -> None:
    """Prints the table. On a narrow terminal, the reasons for failures go below it."""
    shown = columns(runs)
    reasons_below = any(run.reason for run in runs) and console.width < _WIDE
    table = Table(box=None, pad_edge=False, padding=(0, 1 if console.width < 100 else 2, 0, 0))
    for column in (shown := shown[:-1] if reasons_below else shown):
        side = "right" if column.is_numeric else "left"
        table.add_column(Text(printable(column.name)), justify=side, overflow="fold")  # type: ignore[arg-type]
        if column.is_numeric:
            table.columns[-1].min_width = max(map(len, column.cells))
    for row in zip(*(column.cells for column in shown), strict=True):
        table.add_row(*(Text(printable(cell, console.encoding)) for cell in row))
    console.print(table)
    for run in runs if reasons_below else ():
        if run.reason:
            console.print(Text(printable(f"{run.name}: {run.reason}")))


def escape_formula(cell: object) -> object:
    """Quotes text that starts like a formula, which a spreadsheet would otherwise run."""
    is_risky = isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@")
    return f"'{cell}" if is_risky and not _NUMBER.fullmatch(str(cell)) else cell


def as_csv(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        results = run.results.model_dump(exclude={"format_version", "error", "metrics", *run.keys})
        results |= {name: run.results.metrics.get(name) for name in _metric_names(runs)}
        results["peak_memory_bytes"] = run.peak
        results["idle_share"] = max(run.results.idle_share or (), default=None)
        rows.append({"run": run.name} | run.keys | results | {"reason": run.reason})
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text).writerows(map(escape_formula, line) for line in lines)
    return text.getvalue()
