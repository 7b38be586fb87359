"""What it costs to send bytes from one rank to another, and to sum them over ranks."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shoal.strategies.process_groups import group_for

_SMALL, _LARGE = 1, 1 << 19  # float32 values, on a CPU
_GPU_FACTOR = 32
_TRIES = 5
_PAUSE_S, _INTERRUPTION_S = 0.004, 20e-6


class Link(NamedTuple):
    latency: float = 0.0  # seconds
    send: float = 0.0  # seconds for each byte
    sum: float = 0.0  # the same, in a ring's all-reduce
    # Seconds that each end cannot compute for. On a CPU, its cores also move the bytes.
    per_message: float = 0.0
    per_byte: float = 0.0

    def handling(self, size: float, messages: float) -> float:
        return messages * self.per_message + size * self.per_byte

    def all_reduce(self, size: float, ranks: int) -> float:
        return 2 * (ranks - 1) * (self.latency + size * self.sum / ranks)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    marks = []
    for _ in range(_TRIES + 1):  # the first connects
        work()
        marks.append(clock(device))
    return statistics.median(end - start for start, end in itertools.pairwise(marks))


def _handling(tensor: torch.Tensor, peer: int, pair: Any, pause: float) -> float:
    """The time that a message takes from a rank, while the ranks at both ends are at work."""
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
    """Between two ranks. All the ranks call this, and get the same answer over `host`."""
    rank, result = dist.get_rank(), [Link()]
    pair = group_for("link", [first, second], None) if dist.get_world_size() > 2 else None
    if rank in (first, second):
        count = _LARGE * (_GPU_FACTOR if device.type == "cuda" else 1)
        small, large = (torch.zeros(n, dtype=torch.float32, device=device) for n in (_SMALL, count))
        peer = first + second - rank

        def there_and_back(tensor: torch.Tensor) -> None:
            for move in (dist.send, dist.recv)[:: 1 if rank == first else -1]:
                move(tensor, peer, pair)

        summing = _seconds(lambda: dist.all_reduce(large, group=pair), device)
        latency = _seconds(lambda: there_and_back(small), device) / 2
        sending = _seconds(lambda: there_and_back(large), device) / 2
        spans = (max(0.0, sending - latency), max(0.0, summing - 2 * latency))
        result = [Link(latency, *(span / large.nbytes for span in spans))]
        if device.type == "cpu":
            least, most = (_handling(tensor, peer, pair, _PAUSE_S) for tensor in (small, large))
            each = max(0.0, most - least) / large.nbytes
            result = [result[0]._replace(per_message=least, per_byte=each)]
    dist.broadcast_object_list(result, first, host)
    return result[0]
