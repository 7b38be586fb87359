"""Units: the modules that Shoal gives to `fully_shard`, in place of the user's own.

`fully_shard` would change a module's class, forbid copying it, and refuse its scalars and its
channels-last weights. A unit has a flat parameter for each of some weights, over the memory of
their shards. torch then gathers, prefetches and reduces those as it does any module's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor

from shoal.strategies import compat
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.partition import Weight, as_runs


def _real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat


class Root(nn.ModuleList):
    """Units may run only within a call of their root, whose streams they share."""

    def forward(self, work: Callable[[], None]) -> None:
        work()


class Unit(nn.Module):
    """Weights of one type, which one collective gathers as `dtype`, and one reduces.

    A call gathers them, until `reshard`. In the backward pass, `fully_shard` gathers them again
    when the call's result gets its gradient, and reduces theirs when its `token` does.
    """

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weights, own = weights, weights[0].shard.dtype
        for index, weight in enumerate(weights):
            flat = _real(torch.empty(weight.ranks * weight.width, dtype=own, device="meta"))
            self.register_parameter(str(index), nn.Parameter(flat, flat.is_floating_point()))
        policy = MixedPrecisionPolicy(dtype, own, cast_forward_inputs=False)
        policy = policy if dtype != own else MixedPrecisionPolicy()
        unit: Any = fully_shard(self, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
        unit.set_gradient_divide_factor(1.0)  # each rank's gradient is already its part of the mean
        unit.set_force_sum_reduction_for_comms(True)
        self._sharded: list[Any] = list(self.parameters())

    def forward(self, work: Callable[..., Any], *token: Tensor) -> Any:
        return work(*token)

    def _sharded_like(self, index: int, run: Tensor) -> DTensor:
        like = self._sharded[index]
        return DTensor.from_local(_real(run), like.device_mesh, like.placements)

    def follow_shards(self) -> None:
        """Points the parameters at the shards, to which a hook may have given other memory."""
        pairs = enumerate(zip(self.weights, self._sharded, strict=True))
        moved = {
            str(index): self._sharded_like(index, weight.run_of(weight.shard))
            for index, (weight, own) in pairs
            if not _is_same_memory(dtensors.local(own), dtensors.local(weight.shard))
        }
        if moved:
            self.load_state_dict(moved, strict=False, assign=True)
            self._sharded = list(self.parameters())

    def gathered(self) -> list[Tensor]:
        """Each weight's values, over memory that `reshard` frees and a gather fills again."""
        found, self._flat = [], list(compat.parameters_table(self).values())
        for weight, flat in zip(self.weights, self._flat, strict=True):
            own = dtensors.local(weight.shard).dtype
            dtype = own if own.is_complex else flat.dtype
            found.append(flat.detach().view(dtype)[: weight.shape.numel()].view(weight.shape))
        return found

    def give_gradient(self, index: int, grad: Tensor) -> None:
        """Hands over a weight's whole gradient, to be reduced and added to what its shard has."""
        weight, own = self.weights[index], self._sharded[index]
        self._flat[index].grad = _real(as_runs(grad, weight.ranks))
        if own.grad is None and weight.shard.grad is not None:
            own.grad = self._sharded_like(index, weight.run_of(weight.shard.grad))

    def take_gradient(self, index: int) -> Tensor | None:
        """The sum of the reduced gradients, sharded as the weight is."""
        shard, own = self.weights[index].shard, self._sharded[index]
        grad, own.grad = own.grad, None
        if grad is None:
            return None
        rows = dtensors.local(shard)
        run = dtensors.local(grad).view(rows.dtype)
        return dtensors.with_rows(shard, run[: rows.numel()].view(rows.shape))


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    places = ((compat.storage_id(t), t.storage_offset() * t.itemsize) for t in (first, second))
    return len(set(places)) == 1 and second.is_contiguous()
