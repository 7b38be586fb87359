"""`timeline.png`: one step, with a row for each rank."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from shoal.trainer.timeline.idle import PASSES, Recording, extents

# From the Okabe-Ito palette, which stays distinct to colour-blind readers.
_COLOURS = {
    "data": "#999999",
    "recording": "#000000",
    "first pass": "#B5DEF5",
    "forward": "#56B4E9",
    "recomputation": "#0072B2",
    "backward": "#E69F00",
    "weight gradients": "#F0E442",
    "waiting": "#F1F1F1",
    "gradient exchange": "#CC79A7",
    "weight exchange": "#D55E00",
    "activation exchange": "#882255",
    "optimizer": "#009E73",
}
_STRIPS = {"recomputation": 0.17, "activation exchange": -0.42}  # along the passes that have them
_WIDTH, _ROW_HEIGHT, _MAX_ROWS_HEIGHT = 12.0, 0.62, 28.0  # inches
_DIGIT_WIDTH = 1 / 130  # as a fraction of the plot's width


def draw(ranks: Recording, idle: Sequence[float], title: str) -> bytes:
    """Draws the step of median length, as a PNG. `idle` is each rank's idle fraction."""
    steps = extents(span for spans in ranks for span in spans)
    step = sorted(steps, key=lambda number: steps[number][1] - steps[number][0])[len(steps) // 2]
    origin, end = steps[step]
    scale, unit = (1, "s") if end - origin >= 10 else (1000, "ms")
    figure = Figure(
        (_WIDTH, 1.3 + min(_ROW_HEIGHT * len(ranks), _MAX_ROWS_HEIGHT)), layout="constrained"
    )
    axes, seen = figure.subplots(), set()
    for rank, spans in enumerate(ranks):
        shown = [span for span in spans if span.step == step]
        stages = sorted({span.stage for span in shown if span.stage is not None})
        for kind, colour in _COLOURS.items():
            if bars := [(s.start - origin, s.end - s.start) for s in shown if s.kind == kind]:
                seen.add(kind)
                axes.broken_barh(
                    [(start * scale, length * scale) for start, length in bars],
                    (rank + _STRIPS[kind], 0.25) if kind in _STRIPS else (rank - 0.42, 0.84),
                    facecolor=colour,
                    edgecolor="white",
                    linewidth=0.6 * (kind in PASSES),
                    zorder=1 + (kind in _STRIPS),
                )
        for span in (span for span in shown if span.kind in PASSES):
            label = str(span.chunk) + "'" * (stages.index(span.stage) if span.stage else 0)
            if span.end - span.start > (end - origin) * _DIGIT_WIDTH * len(label):
                middle = ((span.start + span.end) / 2 - origin) * scale
                axes.text(middle, rank, label, ha="center", va="center", fontsize=9)
    axes.set_yticks(range(len(ranks)), [f"rank {r}\n{s:.0%} idle" for r, s in enumerate(idle)])
    axes.set(xlim=(0, (end - origin) * scale), ylim=(len(ranks) - 0.5, -0.5))
    primes = "; a prime marks a rank's next stage" if stages[1:] else ""
    axes.set_xlabel(f"{unit} into step {step}. Numbers are chunks{primes}.")
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    keys = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items() if kind in seen]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)  # `own_files` knows its width
    return file.getvalue()
