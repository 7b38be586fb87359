"""Exchanges a BatchNorm layer's statistics among ranks. They are tiny, so only latency matters.

Every rank gathers all the ranks' values and merges them in rank order. That takes one hop, where an
all-reduce takes several, and it gives every rank the same bits.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.options import check_group_size
from shoal.strategies.parallel.batchnorm.moments import Moments
from shoal.strategies.parallel.batchnorm.shared_memory import SharedMemoryGather

DEFAULT_TIMEOUT = timedelta(minutes=30)


class Exchange:
    """The collectives of SyncBatchNorm: over shared memory if possible, or else over `group`.

    Every rank of `group` must construct one at the same time.
    """

    def __init__(
        self, group: Any, timeout: timedelta | None = None, shared_memory: bool = True
    ) -> None:
        self.group = group
        self.size = dist.get_world_size(group)
        self.board = None
        if shared_memory and self.size > 1 and dist.get_backend(group) != "nccl":
            self.board = SharedMemoryGather.connect(group, timeout or DEFAULT_TIMEOUT)

    def gather(self, row: Tensor) -> Tensor:
        """All-gathers a vector, into a matrix with a row for each rank."""
        if self.size == 1:
            return row[None]
        if self.board is not None and self.board.supports(row):
            return self.board.gather(row)
        rows = row.new_empty(self.size, len(row))
        if row.is_cpu:  # gloo's all-gather goes round a ring, and its all-to-all goes direct
            dist.all_to_all_single(rows, row.repeat(self.size, 1), group=self.group)
        else:
            dist.all_gather_into_tensor(rows.view(-1), row, self.group)
        return rows

    def moments(self, own: Moments, dtype: torch.dtype) -> Moments:
        """Merges this rank's statistics with those of the other ranks, and rounds to `dtype`."""
        return Moments.merge(self.gather(own.packed()), own.has_spread, dtype)

    def sums(self, *vectors: Tensor) -> Tensor:
        """Sums vectors of one length over the ranks in one message, and returns them stacked."""
        row = torch.cat(vectors)
        if row.is_cpu:
            row = self.gather(row).sum(0)
        elif self.size > 1:  # a device would launch one more kernel to sum gathered rows
            dist.all_reduce(row, group=self.group)
        return row.view(len(vectors), -1)


def new_subgroup(size: int | None, timeout: timedelta | None = None) -> Any:
    """Creates groups of `size` neighbouring ranks (None for all), and returns this rank's.

    The group is new, so that its messages do not queue behind gradients.
    """
    check_group_size(size, dist.get_world_size())
    return dist.new_subgroups(size or dist.get_world_size(), timeout=timeout)[0]
