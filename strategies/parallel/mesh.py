"""The ranks of a job as a grid with named axes, and the process groups along them.

It is not torch's `DeviceMesh`, which makes new groups for every fit, and has none for the stages
that share a tied weight.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.messages.objects import all_gather_object, start_gathering
from shoal.strategies.parallel.process_groups import group_for, own_group


class Mesh:
    """`Mesh(device, replica=2, stage=4, tensor=8)`. The last axis has neighbouring ranks.

    An axis that is not named has one rank, so `Mesh(device)` is a single process. Every rank must
    ask for the same groups in the same order. `host` has all the ranks, over gloo.
    """

    def __init__(
        self, device: torch.device, timeout: timedelta | None = None, **sizes: int
    ) -> None:
        self.device, self._timeout, self._sizes = device, timeout, sizes
        self.world_size = math.prod(sizes.values())
        self.rank = dist.get_rank() if self.world_size > 1 else 0
        self._places = list(itertools.product(*map(range, sizes.values())))
        self._index = dict(zip(sizes, self._places[self.rank], strict=True))
        self.per_replica = self.world_size // self.size("replica")  # ranks
        self._groups: dict[str, Any] = {}
        self.host: Any = None
        if self.world_size > 1:
            self.host = group_for("facts", range(self.world_size), timeout, "gloo")
            for axis in sizes:
                self._connect(axis)

    def _connect(self, axis: str) -> None:
        if self.size(axis) > 1:
            groups = [(own, self.group_of(own)) for own in self._lines([axis])]
            self._groups[axis] = next(group for own, group in groups if self.rank in own)
        if axis in self._groups:  # NCCL connects on first use, which must involve the whole group
            dist.all_reduce(torch.zeros(1, device=self.device), group=self._groups[axis])

    def _lines(self, axes: Sequence[str], replicas: int | None = None) -> list[list[int]]:
        """The sets of ranks that differ only along the axes, within so many replicas."""
        found = defaultdict(list)
        for rank, place in enumerate(self._places):
            others = (i for name, i in zip(self._sizes, place, strict=True) if name not in axes)
            found[replicas and rank // self.per_replica // replicas, *others].append(rank)
        return list(found.values())

    def along(
        self, purpose: str, *axes: str, replicas: int | None = None, backend: str | None = None
    ) -> Any:
        """A group of its own, of this rank's peers along the axes. Every rank must call it."""
        return own_group(purpose, self._lines(axes, replicas), self._timeout, backend)

    def group_among(self, purpose: str, parts: Iterable[Sequence[int]]) -> Any:
        return own_group(purpose, parts, self._timeout)

    def is_first(self, *axes: str) -> bool:
        return not any(map(self.index, axes))

    def size(self, axis: str) -> int:
        return self._sizes.get(axis, 1)

    def index(self, axis: str) -> int:
        return self._index.get(axis, 0)

    def group(self, axis: str) -> Any:
        """The ranks that differ from this one only along the axis. None if there are no others."""
        return self._groups.get(axis)

    def ranks_where(self, **indices: Iterable[int]) -> list[int]:
        wanted = [set(indices.get(axis, range(size))) for axis, size in self._sizes.items()]
        found = (all(map(set.__contains__, wanted, place)) for place in self._places)
        return list(itertools.compress(itertools.count(), found))

    def neighbour(self, axis: str, index: int) -> int:
        """The global rank of this one's peer at that index of the axis."""
        return self._places.index(
            tuple((self._index | {axis: index})[name] for name in self._sizes)
        )

    def group_of(self, ranks: list[int]) -> Any:
        is_all = len(ranks) == self.world_size
        return dist.group.WORLD if is_all else group_for("stages", ranks, self._timeout)

    def gather_objects(self, value: Any) -> list[Any]:
        return all_gather_object(value, self.host)

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        return start_gathering(numbers, self.host)()

    def sum_(self, tensor: Tensor, axis: str | None = None) -> None:
        """Sums a dense tensor in place, over all the ranks or along an axis."""
        if self.world_size > 1 and tensor.numel():
            flat = tensor.as_strided((tensor.numel(),), (1,))
            flat = flat.view(torch.uint8) if flat.dtype == torch.bool else flat
            dist.all_reduce(moved := flat.to(self.device), group=self.group(axis) if axis else None)
            moved is flat or flat.copy_(moved)
