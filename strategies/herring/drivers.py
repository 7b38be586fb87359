"""Keeps several slices in flight, so that the link is busy while others are being added up.

A slice takes its scratch memory when it starts, and gives it up when it ends.
"""

import atexit
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shoal.strategies.herring.routes import PHASES, Phase

_FIRST_TAG = 0x4E770000  # far from those that a user's own messages are likely to have


@dataclass
class Slice:
    start: Callable[[], list[Phase]]
    end: Callable[[Exception | None], None]


def _run(phases: list[Phase], group: Any, tag: int) -> None:
    # gloo sends nothing until it hears that the receive is posted, and that word would queue
    # behind other slices' data. So all the receives are posted first.
    receives = [
        [group.recv([tensor], peer, tag + number) for peer, tensor in phase.receives]
        for number, phase in enumerate(phases)
    ]
    sends = []
    for number, phase in enumerate(phases):
        sends += [group.send([tensor], peer, tag + number) for peer, tensor in phase.sends]
        for work in receives[number]:
            work.wait()
        phase.finish()
    for work in sends:
        work.wait()


def _serve(lane: "queue.SimpleQueue[Slice | None]", group: Any, tag: int) -> None:
    failure: Exception | None = None
    while (work := lane.get()) is not None:
        try:
            if failure is None:  # after one, the messages would no longer match
                with torch.no_grad():
                    _run(work.start(), group, tag)
        except Exception as error:
            failure = error
        work.end(failure)
        del work  # it holds a bucket


def _close(lanes: Sequence[Any]) -> None:
    for lane in lanes:
        lane.put(None)


_threads: weakref.WeakKeyDictionary[threading.Thread, Any] = weakref.WeakKeyDictionary()


@atexit.register
def _end_threads() -> None:
    """One that let go of its group while Python shuts down would abort the process."""
    _close(list(_threads.values()))
    deadline = time.monotonic() + 2  # one may be waiting for a peer that has gone
    for thread in list(_threads):
        thread.join(max(0, deadline - time.monotonic()))


class ThreadedDriver:
    """For gloo, where waiting blocks a thread. Each lane has a thread, and tags of its own."""

    def __init__(self, group: Any, count: int, first_lane: int) -> None:
        self._lanes: deque[queue.SimpleQueue[Slice | None]] = deque()
        for number in range(first_lane, first_lane + count):
            lane: queue.SimpleQueue[Slice | None] = queue.SimpleQueue()
            self._lanes.append(lane)
            arguments = (lane, group, _FIRST_TAG + number * PHASES)
            thread = threading.Thread(target=_serve, args=arguments, name="herring", daemon=True)
            thread.start()
            _threads[thread] = lane
        weakref.finalize(self, _close, list(self._lanes))

    def submit(self, slices: Sequence[Slice], device: torch.device, last: bool) -> None:
        for work in slices:
            self._lanes[0].put(work)
            self._lanes.rotate()


class LockstepDriver:
    """For NCCL, which has no tags, and where waiting only orders a stream.

    The caller's thread issues everything, in one order on all ranks. A row is one batch of
    messages, a letter a slice, and a number its phase:

        a1
        a2 b1
        a3 b2 c1
        a4 b3 c2 d1    <- the slices in flight wait here for the next bucket, unless it is the last
           b4 c3 d2
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._flying: deque[tuple[Slice, deque[Phase]]] = deque()
        self._stream: Any = None

    def submit(self, slices: Sequence[Slice], device: torch.device, last: bool) -> None:
        if device.type == "cuda":  # so that the backward pass goes on beside it
            self._stream = self._stream or torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for work in slices:
                self._flying.append((work, deque(work.start())))
                self._advance()
            while last and self._flying:
                self._advance()

    def _advance(self) -> None:
        phases = [rest.popleft() for _, rest in self._flying]
        ops = [
            dist.P2POp(op, tensor, group=self._group, group_peer=peer)
            for phase in phases
            for op, messages in ((dist.irecv, phase.receives), (dist.isend, phase.sends))
            for peer, tensor in messages
        ]
        for work in dist.batch_isend_irecv(ops) if ops else []:
            work.wait()
        for phase in phases:
            phase.finish()
        if not self._flying[0][1]:
            self._flying.popleft()[0].end(None)
