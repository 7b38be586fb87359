"""Records when each part of a step runs, on one clock for all the ranks.

A GPU runs its work long after the host has queued it, so there the timestamps are CUDA events,
which are read only when the recording is over. Idle time is not recorded: it is the gaps between
spans.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_NO_OP = nullcontext()
_CLOCK_TRIES = 20


class Span(NamedTuple):
    """One timed interval of a step, such as a micro-batch's forward pass."""

    kind: str
    start: float  # seconds
    end: float
    step: int
    chunk: int | None = None  # the micro-batch's index
    stage: int | None = None


class Recorder:
    """Collects the spans of one rank. It records nothing while `step` is None."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.device = torch.device("cpu")
        self._spans: list[Span] = []
        self._enclosing: tuple[int | None, int | None] = (None, None)

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        return torch.cuda.current_stream(self.device).record_event(event)

    def mark(self) -> Any:
        """Takes a timestamp: a CUDA event on a GPU, seconds on a CPU, or None if not recording."""
        if self.step is None:
            return None
        return self._event() if self.device.type == "cuda" else time.perf_counter()

    def add(self, kind: str, start: Any, end: Any = None, chunk: int | None = None) -> None:
        """Records a span between two results of `mark`. `end` defaults to the present."""
        if self.step is not None and start is not None:
            end = self.mark() if end is None else end
            self._spans.append(Span(kind, start, end, self.step, chunk))

    def span(
        self, kind: str, chunk: int | None = None, stage: int | None = None
    ) -> AbstractContextManager[None]:
        """Records the block as a span. A nested one inherits the outer micro-batch and stage."""
        return _NO_OP if self.step is None else self._span(kind, self.step, chunk, stage)

    @contextmanager
    def _span(self, kind: str, step: int, chunk: int | None, stage: int | None) -> Iterator[None]:
        outer, start = self._enclosing, self.mark()
        self._enclosing = outer if chunk is None else (chunk, stage)
        try:
            yield
        finally:  # torch ends a recomputation early by raising
            self._spans.append(Span(kind, start, self.mark(), step, *self._enclosing))
            self._enclosing = outer

    def recomputing(self) -> AbstractContextManager[None]:
        return self.span("recomputation")

    def _mark_to_seconds(self) -> Callable[[Any], float]:
        """Returns a function that converts a mark to seconds on the host's clock."""
        if self.device.type != "cuda":
            return float
        torch.cuda.synchronize(self.device)
        last = self._event()
        last.synchronize()
        now = time.perf_counter()
        return lambda event: now - event.elapsed_time(last) / 1000

    def take(self, group: Any = None) -> list[Span]:
        """Ends the recording, and returns its spans.

        Given a gloo group, whose ranks must all call this, the times are on rank 0's clock.
        """
        spans, read = self._spans, self._mark_to_seconds()
        self.step, self._spans = None, []
        lag = 0.0 if group is None else clock_lag(group)
        return [s._replace(start=read(s.start) + lag, end=read(s.end) + lag) for s in spans]


def clock_lag(group: Any) -> float:
    """How far this rank's clock is behind rank 0's, to within half of the quickest round trip."""
    reading = torch.zeros(1, dtype=torch.float64, device="cpu")
    if dist.get_rank() == 0:
        for peer in range(1, dist.get_world_size()):
            for _ in range(_CLOCK_TRIES):
                dist.recv(reading, peer, group)
                dist.send(reading.fill_(time.perf_counter()), peer, group)
        return 0.0
    trips = []
    for _ in range(_CLOCK_TRIES):
        asked = time.perf_counter()
        dist.send(reading, 0, group)
        dist.recv(reading, 0, group)
        answered = time.perf_counter()
        trips.append((answered - asked, reading.item() - (asked + answered) / 2))
    return min(trips)[1]
