"""Starts an all-gather or a reduce-scatter of a matrix that has a row for each rank.

Each returns a function that waits for the result. NCCL has both operations. gloo makes them of
others, which copy or send everything twice, so CPU ranks send each other the rows directly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies import compat

_GATHER_TAG, _REDUCE_TAG = 0x5A4D0000, 0x5A4D0001  # unlike those of a user's own messages


def _exchange(sent: Sequence[Tensor], received: Sequence[Tensor], tag: int) -> list[Any]:
    """Sends each other rank its item of `sent`, and receives into its item of `received`."""
    peers = [peer for peer in range(len(sent)) if peer != dist.get_rank() and sent[peer].numel()]
    receives = [dist.irecv(received[peer], peer, tag=tag) for peer in peers]
    return receives + [dist.isend(sent[peer], peer, tag=tag) for peer in peers]


def all_gather(rows: Tensor) -> Callable[[], Tensor]:
    """Fills in the other ranks' rows."""
    own = rows[dist.get_rank()]
    if rows.is_cpu:
        works = _exchange([own] * len(rows), rows.unbind(), _GATHER_TAG)
    else:
        works = [compat.all_gather_single(rows.view(-1), own, async_op=True)]

    def wait() -> Tensor:
        while works:
            works.pop().wait()
        return rows

    return wait


def reduce_scatter(rows: Tensor) -> Callable[[], Tensor]:
    """Sums this rank's row over the ranks."""
    total, others = torch.empty_like(rows[0]), []
    if rows.is_cpu:
        own = dist.get_rank()
        others = [torch.empty_like(total) for _ in rows[1:]]
        works = _exchange(rows.unbind(), [*others[:own], total, *others[own:]], _REDUCE_TAG)
        total.copy_(rows[own])
    else:
        works = [compat.reduce_scatter_single(total, rows.view(-1), async_op=True)]

    def wait() -> Tensor:
        while works:
            works.pop().wait()
        for other in others:
            total.add_(other)
        return total

    return wait
