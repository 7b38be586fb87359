"""Shards a module's parameters, one at a time, and sorts them into buckets by block."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import METRIC_TYPES, Blocks
from shoal.strategies.model.deferred_init import (
    materialize,
    materialized_copy,
    own_attributes,
    replace_contents,
)
from shoal.strategies.model.pretrained import float32_tensors
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.buckets import Bucket, Weight


def without_values(like: Tensor) -> Tensor:
    """A tensor of that shape and no memory. As NaN, a mistake cannot pass for a result."""
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=like.device).expand(like.shape)


def _places(module: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """Where each parameter is. Those of metrics, which run outside the passes, stay whole."""
    metrics = (part for part in module.modules() if isinstance(part, METRIC_TYPES))
    kept, places = {p for metric in metrics for p in metric.parameters()}, defaultdict(list)
    for part in module.modules():
        for key, parameter in part.named_parameters(recurse=False, remove_duplicate=False):
            if parameter not in kept:
                places[parameter].append((part, key))
    return places


def _shard(
    parameter: nn.Parameter, mesh: DeviceMesh, device: torch.device, dtype: torch.dtype | None
) -> nn.Parameter:
    """Returns rank 0's values, sharded, and frees the parameter's own."""
    dtype = dtype if dtype and parameter.is_floating_point() else parameter.dtype
    if dist.get_rank() == 0:
        values = materialized_copy(parameter).detach().to(device, dtype)
    else:
        values = torch.empty(parameter.shape, dtype=dtype, device=device)
    shard = nn.Parameter(dtensors.scatter(values, mesh), parameter.requires_grad)
    vars(shard).update(own_attributes(parameter))
    if parameter.is_meta:
        replace_contents(parameter, nn.Parameter(without_values(values), parameter.requires_grad))
    parameter.grad, parameter.data = None, without_values(values)
    return shard


@torch.no_grad()
def shard_parameters(
    module: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None,
    group: Any,
    known: Sequence[Weight] = (),
) -> list[Weight]:
    """Gives the module `DTensor`s for parameters, on `device`. Every rank must call it.

    `group` has all the ranks. It is for the collectives that hooks start by using those tensors.
    The `known` weights have been sharded before, and so have copies of them.
    """
    places, weights = _places(module), []
    named = [(name, p) for name, p in module.named_parameters() if p in places]
    for name, parameter in named:
        if (
            type(parameter) not in (nn.Parameter, dtensors.Sharded)
            or parameter.layout != torch.strided
        ):
            raise ShoalError(
                f"{name} is a {type(parameter).__name__}, and only plain, dense parameters can be "
                "sharded.\nTry strategy.shard=optimizer."
            )
    float32 = {tensor for _, _, tensor in float32_tensors(module)}
    mesh = DeviceMesh.from_group(group, device.type)
    by_shard = {id(weight.shard): weight for weight in known}
    for name, parameter in named:
        if isinstance(parameter, dtensors.Sharded):
            whole = nn.Parameter(without_values(parameter), parameter.requires_grad)
            weight = by_shard.get(id(parameter)) or Weight(
                name, parameter, whole, parameter.stride(), []
            )
            weight.places = places[parameter]
            weights.append(weight)
            continue
        strides, own = torch.empty_like(parameter, device="meta").stride(), places[parameter]
        shard = _shard(parameter, mesh, device, None if parameter in float32 else dtype)
        weights.append(Weight(name, shard, parameter, strides, own))
        for part, key in own:
            setattr(part, key, weights[-1].shard)
    materialize(module)
    return weights


def into_buckets(weights: Sequence[Weight], blocks: Blocks) -> list[Bucket]:
    """Weights that the same blocks have share a bucket. Outside blocks, a module's weights do."""
    blocks_of = defaultdict(set)
    for block, parts in blocks.parts.items():
        for part in parts:
            blocks_of[part].add(block)
    members: dict[tuple[frozenset[nn.Module], Hashable], list[Weight]] = defaultdict(list)
    for weight in weights:
        owners = frozenset(each for part, _ in weight.places for each in blocks_of[part] or [part])
        members[owners, weight.shard.dtype].append(weight)
    buckets = [(owners, Bucket(own)) for (owners, _), own in members.items()]
    for owners, bucket in buckets:
        bucket.siblings = {other for theirs, other in buckets if theirs & owners}
    return [bucket for _, bucket in buckets]
