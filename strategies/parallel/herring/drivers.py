"""Reduces several slices at once, so that the network is busy while some are being summed.

A slice allocates its scratch memory when it starts, and frees it when it ends.
"""

import atexit
import functools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shoal.strategies.parallel.herring.routes import PHASES, Phase

_FIRST_TAG = 0x4E770000  # far from those that a user's own messages are likely to have


@dataclass
class Slice:
    """One piece of a tensor to all-reduce. `start` builds its phases, and `end` gets any error."""

    start: Callable[[], list[Phase]]
    end: Callable[[Exception | None], None]


def _run(phases: list[Phase], group: Any, tag: int) -> None:
    # gloo sends nothing until it is told that the receive is posted, and that notice would queue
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
    """The loop of one lane's thread: reduces the queued slices in order, until it gets None."""
    failure: Exception | None = None
    while (work := lane.get()) is not None:
        try:
            if failure is None:  # after a failure, the messages would no longer match
                with torch.no_grad():
                    _run(work.start(), group, tag)
        except Exception as error:
            failure = error
        work.end(failure)
        del work  # it would keep a gradient bucket alive


def _close(lanes: Sequence[Any]) -> None:
    for lane in lanes:
        lane.put(None)


_threads: weakref.WeakKeyDictionary[threading.Thread, Any] = weakref.WeakKeyDictionary()


@atexit.register
def _end_threads() -> None:
    """Stops the lanes' threads at exit.

    A thread that released its process group while Python shuts down would abort the process.
    """
    _close(list(_threads.values()))
    deadline = time.monotonic() + 2  # a thread may be waiting for a peer that has gone
    for thread in list(_threads):
        thread.join(max(0, deadline - time.monotonic()))


class ThreadedDriver:
    """Runs slices on gloo, where waiting blocks a thread.

    They go in turn to `count` lanes. A lane is a queue with its own thread and message tags.
    """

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


def _exchange(phases: Sequence[Phase], group: Any) -> None:
    """Runs phases as one batch of messages without tags, as NCCL needs."""
    ops = [
        dist.P2POp(op, tensor, group=group, group_peer=peer)
        for phase in phases
        for op, messages in ((dist.irecv, phase.receives), (dist.isend, phase.sends))
        for peer, tensor in messages
    ]
    for work in dist.batch_isend_irecv(ops) if ops else []:
        work.wait()
    for phase in phases:
        phase.finish()


class _SideStream:
    """A CUDA stream on which slices overlap with the backward pass. Other devices have none."""

    def __init__(self) -> None:
        self._stream: Any = None

    def after_current(self, device: torch.device) -> AbstractContextManager[Any]:
        if device.type != "cuda":
            return nullcontext()
        self._stream = self._stream or torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        return torch.cuda.stream(self._stream)


class LockstepDriver:
    """Runs slices on NCCL, which has no tags, and where waiting only orders a CUDA stream.

    The caller's thread issues everything, in one order on all ranks. A row is one batch of
    messages, a letter a slice, and a number its phase:

        a1
        a2 b1
        a3 b2 c1
        a4 b3 c2 d1    <- unfinished slices wait here for the next bucket, unless this is the last
           b4 c3 d2
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._in_progress: deque[tuple[Slice, deque[Phase]]] = deque()
        self._stream = _SideStream()

    def submit(self, slices: Sequence[Slice], device: torch.device, last: bool) -> None:
        with torch.no_grad(), self._stream.after_current(device):
            for work in slices:
                self._in_progress.append((work, deque(work.start())))
                self._advance()
            while last and self._in_progress:
                self._advance()

    def _advance(self) -> None:
        _exchange([rest.popleft() for _, rest in self._in_progress], self._group)
        if not self._in_progress[0][1]:
            self._in_progress.popleft()[0].end(None)


def _once_copied(event: Any, phases: list[Phase]) -> list[Phase]:
    if event is not None:
        event.synchronize()
    return phases


class StagedDriver:
    """Runs slices between NCCL ranks and dedicated servers, which have only gloo.

    The caller's thread issues phase 1 on NCCL, and the copy to the host. A lane of `host` waits for
    that copy, and runs phases 2 and 3. So the backward pass goes on meanwhile. NCCL needs one order
    on all ranks, so the copies back and phase 4 wait for the last bucket.
    """

    def __init__(self, group: Any, host: ThreadedDriver) -> None:
        self._group, self._host = group, host
        self._in_progress: deque[tuple[Slice, Future[Exception | None], list[Phase]]] = deque()
        self._stream = _SideStream()

    def submit(self, slices: Sequence[Slice], device: torch.device, last: bool) -> None:
        with torch.no_grad(), self._stream.after_current(device):
            for work in slices:
                self._send(work, device)
            while last and self._in_progress:
                self._share(*self._in_progress.popleft())

    def _send(self, work: Slice, device: torch.device) -> None:
        inside, out, back, shared = work.start()
        _exchange([inside], self._group)
        copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        outcome: Future[Exception | None] = Future()
        across = [Phase([], []), out, Phase(back.sends, back.receives)]  # a tag goes by the place
        start = functools.partial(_once_copied, copied, across)
        self._host.submit([Slice(start, outcome.set_result)], device, last=False)
        self._in_progress.append((work, outcome, [Phase([], [], back.finish), shared]))

    def _share(self, work: Slice, outcome: Future[Exception | None], rest: list[Phase]) -> None:
        if (failure := outcome.result()) is not None:
            raise failure
        for phase in rest:
            _exchange([phase], self._group)
        work.end(None)
