"""Notes when each piece of a step runs, on one clock for all the ranks.

A GPU runs its work long after the host has asked for it, so there the marks are events in the
stream, and are read only when the recording is over. Waiting needs no marks: it is what is left.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_NOTHING = nullcontext()
_CLOCK_TRIES = 20


class Span(NamedTuple):
    kind: str
    start: float  # seconds
    end: float
    step: int
    chunk: int | None = None
    stage: int | None = None


class Recorder:
    """Does nothing while `step` is None."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.device = torch.device("cpu")
        self._spans: list[Span] = []
        self._inside: tuple[int | None, int | None] = (None, None)

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        return torch.cuda.current_stream(self.device).record_event(event)

    def mark(self) -> Any:
        if self.step is None:
            return None
        return self._event() if self.device.type == "cuda" else time.perf_counter()

    def add(self, kind: str, start: Any, end: Any = None, chunk: int | None = None) -> None:
        """From one mark to another, or to now."""
        if self.step is not None and start is not None:
            end = self.mark() if end is None else end
            self._spans.append(Span(kind, start, end, self.step, chunk))

    def span(
        self, kind: str, chunk: int | None = None, stage: int | None = None
    ) -> AbstractContextManager[None]:
        """One that lies within another has that one's chunk and stage."""
        return _NOTHING if self.step is None else self._span(kind, self.step, chunk, stage)

    @contextmanager
    def _span(self, kind: str, step: int, chunk: int | None, stage: int | None) -> Iterator[None]:
        outer, start = self._inside, self.mark()
        self._inside = outer if chunk is None else (chunk, stage)
        try:
            yield
            self._spans.append(Span(kind, start, self.mark(), step, *self._inside))
        finally:
            self._inside = outer

    def recomputing(self) -> AbstractContextManager[None]:
        return self.span("recomputation")

    def _reader(self) -> Callable[[Any], float]:
        """From a mark to its time on the host's clock."""
        if self.device.type != "cuda":
            return float
        torch.cuda.synchronize(self.device)
        last = self._event()
        last.synchronize()
        now = time.perf_counter()
        return lambda event: now - event.elapsed_time(last) / 1000

    def take(self, group: Any = None) -> list[Span]:
        """Ends the recording. Given a gloo group, whose ranks all call this, on rank 0's clock."""
        spans, read = self._spans, self._reader()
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
