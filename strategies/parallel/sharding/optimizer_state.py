"""Shards an optimizer's state: each replica steps some of the parameters, and sends them on.

The optimizer stays the user's own, with all its parameters, so schedulers and hooks see no change.
It passes over those that have no gradient, and so never makes any state for another rank's.
A hook that reads such state is refused, since it would find it empty.
"""

import heapq
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.parallel.stages.absent import Absent

_OWN_MESSAGE_BYTES = 256 << 10  # a smaller parameter is copied into a bucket with others
_BUCKET_BYTES = 4 << 20


def assign_owners(sizes: Sequence[int], ranks: int) -> list[int]:
    """Gives each size to a rank: the largest first, to whichever has least so far."""
    loads, owners = [(0, rank) for rank in range(ranks)], [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], owners[index]))
    return owners


class _GuardedState(defaultdict[Tensor, Any]):
    """An optimizer's `state`, in which another rank's entries cannot pass for empty ones."""

    elsewhere: Container[Tensor] = ()

    def _check(self, parameter: Any) -> None:
        if parameter in self.elsewhere:
            raise ShoalError(
                "A hook reads the optimizer's state of a parameter, which under shard=optimizer "
                "only one replica has.\nTry strategy=fsdp, or strategy.shard=none."
            )

    def __missing__(self, parameter: Tensor) -> Any:
        self._check(parameter)
        return super().__missing__(parameter)

    def __contains__(self, parameter: Any) -> bool:
        self._check(parameter)
        return super().__contains__(parameter)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        self._check(parameter)
        return super().get(parameter, default)


class ShardedOptimizerState:
    """`group` has the ranks that hold the same parameters, with equal gradients."""

    def __init__(self, optimizer: Optimizer, group: Any) -> None:
        self._optimizer, self._group, self._rank = optimizer, group, dist.get_rank(group)
        self._owners: dict[Tensor, int] = {}
        self._hidden: list[tuple[Tensor, Tensor | None]] | None = None
        for parameter in self._assign():  # Adagrad makes its state at once
            optimizer.state.pop(parameter, None) if not self.owns(parameter) else None
        optimizer.register_load_state_dict_pre_hook(self._drop_others)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _assign(self) -> list[Tensor]:
        """Returns the parameters that are held here. Frozen ones may be trained later."""
        held = [p for p in self._parameters() if not isinstance(p, Absent)]
        for is_trained in (True, False):
            new = [p for p in held if p not in self._owners and p.requires_grad == is_trained]
            owners = assign_owners(
                [p.numel() * p.element_size() for p in new], dist.get_world_size(self._group)
            )
            self._owners.update(zip(new, owners, strict=True))
        return held

    def owns(self, parameter: Tensor) -> bool:
        return self._owners.get(parameter) == self._rank

    def _drop_others(self, _: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
        self._assign()
        own = {index for index, p in enumerate(self._parameters()) if self.owns(p)}
        return {**saved, "state": {i: state for i, state in saved["state"].items() if i in own}}

    def _guard(self, elsewhere: set[Tensor]) -> None:
        if not isinstance(state := self._optimizer.state, _GuardedState):
            state = self._optimizer.state = _GuardedState(dict, state)
        state.elsewhere = elsewhere

    @property
    def is_updating(self) -> bool:
        return self._hidden is not None

    def before_update(self) -> None:
        """Call it just before the update, once the hooks and the clipping have seen everything."""
        self._guard(set())
        self._hidden = [(p, p.grad) for p in self._assign() if not self.owns(p)]
        for parameter, _ in self._hidden:
            parameter.grad = None

    @torch.no_grad()
    def after_update(self) -> None:
        """Gives the gradients back, and sends each parameter from its owner. For all ranks."""
        assert self._hidden is not None
        for parameter, grad in self._hidden:
            parameter.grad = grad
        for parameter, _ in self._hidden:  # it may have made empty entries for them
            self._optimizer.state.pop(parameter, None)
        self._guard({parameter for parameter, _ in self._hidden if parameter.requires_grad})
        self._hidden, works = None, []
        small: dict[int, list[Tensor]] = {}
        for parameter, owner in self._owners.items():
            if parameter.grad is None and not parameter.requires_grad:
                continue
            parameter = compat.local_tensor(parameter)
            if parameter.is_contiguous() and parameter.nbytes >= _OWN_MESSAGE_BYTES:
                options = {"group": self._group, "group_src": owner, "async_op": True}
                works.append(dist.broadcast(parameter, **options))
            else:
                small.setdefault(owner, []).append(parameter)
        for owner, parameters in small.items():
            compat.broadcast_coalesced(self._group, parameters, _BUCKET_BYTES, owner)
        for work in works:
            work.wait()
