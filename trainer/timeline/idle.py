"""Measures each rank's idle time in a recording, and the theoretical pipeline bubble."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shoal.strategies.parallel.layout import Layout
from shoal.strategies.profiling.balance import Cost, simulate, simulate_forward
from shoal.strategies.runtime.schedules import order_for
from shoal.strategies.spans import Span

Recording = Sequence[Sequence[Span]]  # by rank

PASSES = ("forward", "backward", "weight gradients", "first pass")
_EXCHANGES = ("gradient exchange", "weight exchange", "activation exchange")


def extents(spans: Iterable[Span]) -> dict[int, tuple[float, float]]:
    """Returns each step's first start and last end, by step."""
    found: dict[int, tuple[float, float]] = {}
    for span in spans:
        start, end = found.get(span.step, (span.start, span.end))
        found[span.step] = min(start, span.start), max(end, span.end)
    return found


def _windows(ranks: Recording) -> dict[int, tuple[float, float]]:
    return extents(span for spans in ranks for span in spans if span.kind in PASSES)


def with_waiting(ranks: Recording) -> list[list[Span]]:
    """Returns each rank's spans, sorted by time, with a "waiting" span in every gap.

    Gaps count from a step's first pass on any rank to its last.
    """
    filled, windows = [], _windows(ranks)
    for spans in ranks:
        gaps = []
        for step, (now, end) in windows.items():
            own = sorted((s.start, s.end) for s in spans if s.step == step and s.start < end)
            for start, stop in (*own, (end, end)):
                gaps += [Span("waiting", now, start, step)] if start > now else []
                now = max(now, stop)
        filled.append(sorted([*spans, *gaps], key=lambda span: (span.start, -span.end)))
    return filled


def _compute_seconds(spans: Sequence[Span]) -> dict[str, float]:
    """Returns the seconds of each kind of pass, less the exchanges that they wait for."""
    seconds: dict[str, float] = defaultdict(float)
    latest = "backward"
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        seconds[span.kind] += span.end - span.start
        latest = span.kind if span.kind in PASSES else latest
        if span.kind in _EXCHANGES and span.chunk is not None:
            seconds[latest] -= span.end - span.start
    return {kind: seconds[kind] for kind in PASSES}


def idle_shares(ranks: Recording) -> list[float]:
    """Returns the fraction of the recorded steps that each rank did not spend in a pass."""
    length = sum(end - start for start, end in _windows(ranks).values())
    return [max(0.0, 1 - sum(_compute_seconds(spans).values()) / length) for spans in ranks]


def bubble_share(ranks: Recording, layout: Layout | None) -> float:
    """Returns the pipeline bubble, as a fraction, for equal stages and free communication."""
    if layout is None:
        return 0.0
    *parts, first = _compute_seconds([span for spans in ranks for span in spans]).values()
    stage = Cost(*parts)
    chunks = 1 + max(span.chunk or 0 for spans in ranks for span in spans)
    order = order_for(layout, chunks)
    length = simulate(order, [stage] * layout.stages)
    length += simulate_forward(order, [Cost(first, 0)] * layout.stages)
    return max(0.0, 1 - (stage.seconds + first) * chunks * layout.stages_per_rank / length)
