"""Measures the latency and bandwidth between two ranks, for sends and for all-reduce."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shoal.strategies import compat
from shoal.strategies.messages.objects import broadcast_object
from shoal.strategies.parallel.process_groups import group_for

_SMALL, _LARGE = 1, 1 << 19  # float32 values, on a CPU
_GPU_FACTOR = 32
_TRIES = 5
_PAUSE_S, _INTERRUPTION_S = 0.004, 20e-6


class Link(NamedTuple):
    """A cost model of the connection between two ranks. The defaults make communication free."""

    latency: float = 0.0  # seconds
    send: float = 0.0  # seconds for each byte
    sum: float = 0.0  # seconds for each byte, in a ring all-reduce
    # Seconds of compute that each end loses. On a CPU, the same cores also move the bytes.
    per_message: float = 0.0
    per_byte: float = 0.0

    def handling(self, size: float, messages: float) -> float:
        """The compute time, in seconds, that each end loses to `size` bytes in `messages`."""
        return messages * self.per_message + size * self.per_byte

    def all_reduce(self, size: float, ranks: int) -> float:
        """The seconds that a ring all-reduce of `size` bytes takes."""
        return 2 * (ranks - 1) * (self.latency + size * self.sum / ranks)


def clock(device: torch.device) -> float:
    """Returns `time.perf_counter()`, after waiting for the device's queued work.

    Within a dispatch mode that only counts the `estimated_seconds` of operators, it returns those.
    """
    for mode in compat.dispatch_modes():
        if hasattr(mode, "estimated_seconds"):
            return float(mode.estimated_seconds)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _median_seconds(work: Callable[[], Any], device: torch.device) -> float:
    marks = []
    for _ in range(_TRIES + 1):  # the first call is a warm-up, which opens the connection
        work()
        marks.append(clock(device))
    return statistics.median(end - start for start, end in itertools.pairwise(marks))


def _cpu_overhead(tensor: torch.Tensor, peer: int, pair: Any, pause: float) -> float:
    """Measures the compute time that a rank loses to one message, while both ends are busy.

    It spins for `pause` seconds during the transfer, and adds up the interruptions.
    """
    spare, lost = torch.empty_like(tensor), []
    for _ in range(2 * _TRIES):
        start = time.perf_counter()
        works = [dist.irecv(spare, peer, pair), dist.isend(tensor, peer, pair)]
        marks = [time.perf_counter()]
        while marks[-1] < marks[0] + pause:
            marks.append(time.perf_counter())
        gaps = (end - begin for begin, end in itertools.pairwise(marks))
        lost.append(marks[0] - start + sum(gap for gap in gaps if gap > _INTERRUPTION_S))
        for work in works:
            assert work is not None
            work.wait()
    return statistics.fmean(sorted(lost)[:-1]) / 2


def measure_link(first: int, second: int, device: torch.device, host: Any) -> Link:
    """Measures the link between two ranks.

    Every rank must call it. The result is broadcast over `host`, a gloo group of all the ranks.
    """
    rank, result = dist.get_rank(), Link()
    pair = group_for("link", [first, second], None) if dist.get_world_size() > 2 else None
    if rank in (first, second):
        count = _LARGE * (_GPU_FACTOR if device.type == "cuda" else 1)
        small, large = (torch.zeros(n, dtype=torch.float32, device=device) for n in (_SMALL, count))
        peer = first + second - rank

        def round_trip(tensor: torch.Tensor) -> None:
            for move in (dist.send, dist.recv)[:: 1 if rank == first else -1]:
                move(tensor, peer, pair)

        summing = _median_seconds(lambda: dist.all_reduce(large, group=pair), device)
        latency = _median_seconds(lambda: round_trip(small), device) / 2
        sending = _median_seconds(lambda: round_trip(large), device) / 2
        spans = (max(0.0, sending - latency), max(0.0, summing - 2 * latency))
        result = Link(latency, *(span / large.nbytes for span in spans))
        if device.type == "cpu":
            least, most = (_cpu_overhead(tensor, peer, pair, _PAUSE_S) for tensor in (small, large))
            each = max(0.0, most - least) / large.nbytes
            result = result._replace(per_message=least, per_byte=each)
    shared: Link = broadcast_object(result, first, host)
    return shared
