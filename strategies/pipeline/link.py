"""What it costs to send bytes from one rank to another, and to sum them over ranks."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_SMALL, _LARGE = 1, 1 << 19  # float32 values, on a CPU
_GPU_FACTOR = 32
_TRIES = 5


class Link(NamedTuple):
    latency: float = 0.0  # seconds
    send: float = 0.0  # seconds for each byte
    sum: float = 0.0  # the same, in a ring's all-reduce

    def transfer(self, size: float) -> float:
        return self.latency + size * self.send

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


def measure_link(first: int, second: int, device: torch.device, host: Any) -> Link:
    """Between two ranks. All the ranks call this, and get the same answer over `host`."""
    rank, result = dist.get_rank(), [Link()]
    pair = dist.new_group([first, second]) if dist.get_world_size() > 2 else None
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
    dist.broadcast_object_list(result, first, host)
    return result[0]
