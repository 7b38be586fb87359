"""Builds `report.html`, a self-contained page with no JavaScript."""

import base64
import contextlib
from collections.abc import Iterator
from html import escape

from shoal.strategies.errors import plural
from shoal.trainer.sweeps import charts, tables
from shoal.trainer.sweeps.runs import STALE, Run

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; }
h2 { font-size: 1.2em; margin: 2em 0 0.2em; }
h3 { font-size: 1em; margin: 1.5em 0 0; overflow-wrap: anywhere; }
p { color: #555; margin: 0.3em 0 1em; }
img { width: 100%; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; }
th, td { padding: 0.3em 0.7em; text-align: left; vertical-align: top;
         border-bottom: 1px solid #e4e4e4; }
th { border-bottom-color: #888; }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.fastest { background: #e6f4ea; }
.unfinished { color: #a33; }
"""


def _image(content: bytes, kind: str, description: str) -> str:
    data = base64.b64encode(content).decode()
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{data}">'


def _table(runs: list[Run]) -> Iterator[str]:
    columns = tables.columns(runs)
    rates = tables.throughputs(runs)[1]
    rates = [
        r if run.results.status == "finished" else None for r, run in zip(rates, runs, strict=True)
    ]

    def row(tag: str, cells: list[str], kind: str) -> str:
        marks = (' class="figure"' * column.is_numeric for column in columns)
        parts = (f"<{tag}{m}>{escape(cell)}</{tag}>" for m, cell in zip(marks, cells, strict=True))
        return f'<tr class="{kind}">{"".join(parts)}</tr>'

    yield '<div class="scrolls"><table>'
    yield row("th", [column.name for column in columns], "")
    for i, run in enumerate(runs):
        kind = "fastest" if rates[i] and rates[i] == max(filter(None, rates)) else ""
        kind = kind if run.results.status == "finished" else "unfinished"
        yield row("td", [column.cells[i] for column in columns], kind)
    yield "</table></div>"


def _timelines(runs: list[Run]) -> Iterator[str]:
    for run in runs:
        with contextlib.suppress(OSError):
            picture = (run.folder / "timeline.png").read_bytes()
            label = "  ".join([run.name, *(f"{key}={value}" for key, value in run.keys.items())])
            yield f"<h3>{escape(label)}</h3>{_image(picture, 'png', f'The timeline of {label}')}"


def _body(title: str, runs: list[Run]) -> Iterator[str]:
    finished = sum(run.results.status == "finished" for run in runs)
    yield f"<h1>{escape(title)}</h1>"
    yield (
        f"<p>{plural(len(runs), 'run')}, {finished} finished. The fastest is shaded. Speed is the "
        "median after warm-up. Memory and idle share are those of the rank with the most.</p>"
    )
    yield from _table(runs)
    runs = [run for run in runs if run.results.status != STALE]
    if runs and (chart := charts.speed_and_memory(runs)):
        yield "<h2>Throughput against memory</h2>"
        yield "<p>Up and left is better. The line is the best speed within that much memory.</p>"
        yield _image(chart, "svg+xml", "Each run's throughput against its peak memory")
    if chart := charts.losses(runs):
        yield "<h2>Loss</h2>"
        yield "<p>Diamonds are validations. Runs that differ only in strategy share one curve.</p>"
        yield _image(chart, "svg+xml", "Each run's loss by step")
    yield "<h2>Timelines</h2>"
    yield from list(_timelines(runs)) or ["<p>Add <code>timeline=true</code> to record them.</p>"]


def as_html(title: str, runs: list[Run]) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{escape(title)}</title><style>{_STYLE}</style>"
    body = "\n".join(_body(title, runs))
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
