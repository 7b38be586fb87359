"""The report's charts, as SVG."""

import io
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shoal.trainer.sweeps.runs import Run
from shoal.trainer.sweeps.tables import throughputs

_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 10}
_MAX_LEGEND_ENTRIES, _MAX_LABEL_LENGTH = 20, 44
_MARKERS = "osD^vP"


def _new_figure() -> tuple[Figure, Axes]:
    figure = Figure((10, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    return figure, axes


def _svg(figure: Figure, keys: dict[str, object]) -> bytes:
    if 1 < len(keys) <= _MAX_LEGEND_ENTRIES:
        names = ["".join(filter(str.isprintable, name))[:_MAX_LABEL_LENGTH] for name in keys]
        place = {"loc": "outside right upper", "frameon": False, "fontsize": 9}
        figure.legend(list(keys.values()), names, **place)  # type: ignore[call-overload]
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about missing glyphs, which the browser draws anyway
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()


def _grouping(runs: list[Run]) -> str | None:
    """Returns the varied key with the fewest values, to group by; None if all have over 10."""
    counts = {key: len({run.keys[key] for run in runs}) for key in runs[0].keys}
    return min((k for k in counts if counts[k] <= 10), key=counts.__getitem__, default=None)


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def speed_and_memory(runs: list[Run]) -> bytes | None:
    """Plots throughput against peak memory, with the Pareto front. None if no run has both."""
    unit, rates = throughputs(runs)
    points = [(r.peak / 2**20, y, r) for r, y in zip(runs, rates, strict=True) if y and r.peak]
    if not points:
        return None
    (figure, axes), key, keys = _new_figure(), _grouping(runs), {}
    for i, value in enumerate(dict.fromkeys(run.keys.get(key or "") for *_, run in points)):
        x, y, _ = zip(*(p for p in points if p[2].keys.get(key or "") == value), strict=True)
        keys[f"{key}={value}"] = axes.scatter(x, y, 45, marker=_MARKERS[i % len(_MARKERS)])
    front: list[tuple[float, float]] = []
    for memory, rate, run in sorted(points, key=lambda point: (point[0], -point[1])):
        name = "".join(filter(str.isprintable, run.name))[-_MAX_LABEL_LENGTH // 2 :]
        axes.annotate(name, (memory, rate), (5, 4), textcoords="offset points", fontsize=9)
        front += [(memory, rate)] if not front or rate > front[-1][1] else []
    axes.step(*zip(*front, strict=True), where="post", color="#999999", linewidth=1, zorder=0)
    axes.margins(x=0.08)
    axes.set(xlabel="peak memory of the largest rank, MiB", ylabel=unit)
    axes.set_ylim(0, 1.12 * max(point[1] for point in points))
    return _svg(figure, dict(keys))


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def losses(runs: list[Run]) -> bytes | None:
    """Plots each run's training and validation loss. None if no run has a training curve."""
    (figure, axes), keys = _new_figure(), {}
    for i, run in enumerate(runs):
        train, val = (sorted(curve.items()) for curve in run.curves().values())
        colour, dashes = f"C{i % 10}", ("-", "--", ":")[i // 10 % 3]
        if train:
            name = f"{run.name}: {', '.join(run.keys.values())}".removesuffix(": ")
            marker = "." if len(train) < 30 else ""
            [keys[name]] = axes.plot(*zip(*train, strict=True), colour + marker + dashes, lw=1.2)
        if val:
            axes.plot(*zip(*val, strict=True), colour + "D", markerfacecolor="none")
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure, dict(keys)) if keys else None
