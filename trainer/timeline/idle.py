"""Finds the waiting in a recording, and what the schedule alone would account for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shoal.strategies.measuring.recorder import Span
from shoal.strategies.pipeline.balance import Cost, simulate
from shoal.strategies.pipeline.layout import Layout
from shoal.strategies.pipeline.schedules import order_for

Recording = Sequence[Sequence[Span]]  # by rank

PASSES = ("forward", "backward", "weight gradients")


def extents(spans: Iterable[Span]) -> dict[int, tuple[float, float]]:
    """By step, from the first span's start to the last one's end."""
    found: dict[int, tuple[float, float]] = {}
    for span in spans:
        start, end = found.get(span.step, (span.start, span.end))
        found[span.step] = min(start, span.start), max(end, span.end)
    return found


def _windows(ranks: Recording) -> dict[int, tuple[float, float]]:
    return extents(span for spans in ranks for span in spans if span.kind in PASSES)


def with_waiting(ranks: Recording) -> list[list[Span]]:
    """Fills each rank's gaps, from a step's first pass on any rank to its last. Sorted by time."""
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


def _computing(spans: Sequence[Span]) -> dict[str, float]:
    """Seconds by kind. A backward pass that ends by waiting for the exchange counts without it."""
    seconds: dict[str, float] = defaultdict(float)
    for span in spans:
        seconds[span.kind] += span.end - span.start
        if span.kind == "gradient exchange" and span.chunk is not None:
            seconds["backward"] -= span.end - span.start
    return {kind: seconds[kind] for kind in PASSES}


def measured(ranks: Recording) -> list[float]:
    length = sum(end - start for start, end in _windows(ranks).values())
    return [max(0.0, 1 - sum(_computing(spans).values()) / length) for spans in ranks]


def in_theory(ranks: Recording, layout: Layout | None) -> float:
    """If all the stages shared the measured work equally, and messages took no time."""
    if layout is None:
        return 0.0
    stage = Cost(*_computing([span for spans in ranks for span in spans]).values())
    chunks = 1 + max(span.chunk or 0 for spans in ranks for span in spans)
    length = simulate(order_for(layout, chunks), [stage] * layout.stages)
    return max(0.0, 1 - stage.seconds * chunks * layout.stages_per_rank / length)
