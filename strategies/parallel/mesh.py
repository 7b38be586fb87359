"""The ranks of a job as pipelines side by side, and the process groups that join them."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal.strategies.parallel.process_groups import group_for


class ProcessMesh:
    """A grid of replicas by pipeline positions, and this rank's process groups in it.

    A pipeline has `ranks` ranks, and the global rank is `replica * ranks + position`. Every rank
    must ask for the same groups in the same order.
    """

    def __init__(
        self, ranks: int, device: torch.device, host: Any, timeout: timedelta | None
    ) -> None:
        self.ranks = ranks
        self.replicas = dist.get_world_size() // ranks
        self.replica, self.position = divmod(dist.get_rank(), ranks)
        self.device = device
        self._timeout = timeout
        self.host = host  # all the ranks, over gloo
        pipelines = [self._group(range(r * ranks, (r + 1) * ranks)) for r in range(self.replicas)]
        self.pipeline = pipelines[self.replica]
        if self.replicas > 1:  # the ranks that hold the same stages as this one
            self.peers = [self.across_replicas([p]) for p in range(ranks)][self.position]
        # NCCL connects on first use, which has to involve the whole group.
        dist.all_reduce(torch.zeros(1, device=device), group=self.pipeline)

    def _group(self, members: Sequence[int]) -> Any:
        whole = len(members) == dist.get_world_size()
        return dist.group.WORLD if whole else group_for("stages", members, self._timeout)

    def across_replicas(self, positions: Iterable[int]) -> Any:
        """The group of the ranks at these positions in every pipeline."""
        positions = list(positions)
        return self._group(
            sorted(r * self.ranks + p for r in range(self.replicas) for p in positions)
        )

    def global_rank(self, position: int) -> int:
        return self.replica * self.ranks + position
