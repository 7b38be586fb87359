"""Shards a module's parameters, one at a time, as `fully_shard` lays them out.

rank 0   a a a   b b   c        Each rank has an equal run of a weight's rows, and the
rank 1   a a a   b b   c        last runs are padded. Every rank has the scalar c.
rank 2   a . .   b .   c

Tensor parallelism cuts a weight first, and what a rank of that axis has is then sharded likewise.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.messages.objects import broadcast_all
from shoal.strategies.model.blocks import METRIC_TYPES
from shoal.strategies.model.deferred_init import (
    materialize,
    materialized_copy,
    own_attributes,
    replace_contents,
)
from shoal.strategies.model.pretrained import float32_tensors
from shoal.strategies.operands import map_call, op_name
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.meshes import Meshes
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import SplitTensor, as_parameter
from shoal.strategies.parallel.stages.absent import Absent

_SHARD = "_shoal_shard"


@dataclass(eq=False)
class Weight:
    """One sharded parameter. `places` are the modules that have it, with its key there."""

    name: str
    shard: Any  # a `DTensor`, which the modules have unless the weight is gathered
    original: Tensor  # the parameter that they had before, which has no values now
    strides: tuple[int, ...]  # of that one
    places: list[tuple[nn.Module, str]]
    axis: Axis | None = None  # of tensor parallelism

    def __post_init__(self) -> None:
        """`shape` is of what a pass has on this rank, and `ranks` share that out."""
        cuts, self.shape, self.ranks = dtensors.cuts_of(self.shard), self.shard.shape, 1
        self.cut: Any
        self.cut, index = cuts.get("tensor", (None, 0))
        if self.cut is not None:
            self.shape = torch.Size(self.cut.shape(self.shape, index))
            self.strides = torch.empty(self.shape, device="meta").stride()
        if "shard" in (mesh := self.shard.device_mesh).mesh_dim_names:
            self.ranks = mesh.size(mesh.ndim - 1)
        self.width = _width(self.shape, self.ranks)

    def as_used(self, own: Tensor) -> Tensor:
        """What the modules have in a pass, given the values of `shape`."""
        return as_parameter(SplitTensor(own, self.axis, self.cut)) if self.cut else own

    def run_of(self, sharded: Tensor) -> Tensor:
        """This rank's padded run of the weight or its gradient. It is a view, if there is room."""
        rows: Tensor = dtensors.local(sharded).detach()
        room = rows.untyped_storage().nbytes() // rows.element_size() - int(rows.storage_offset())
        if rows.is_contiguous() and room >= self.width:
            return rows.as_strided((self.width,), (1,))
        return F.pad(rows.reshape(-1), (0, self.width - rows.numel()))

    def put(self, parameter: Tensor) -> None:
        for part, key in self.places:
            if isinstance(part, nn.RNNBase):  # which also has a list of its weights
                setattr(part, key, parameter)
            else:  # several times as fast
                compat.parameters_table(part)[key] = parameter


def _width(shape: torch.Size, ranks: int) -> int:
    return max(1, math.ceil(shape[0] / ranks) * math.prod(shape[1:])) if shape else 1


def as_runs(whole: Tensor, ranks: int) -> Tensor:
    """The runs of all the ranks, one after another."""
    if not whole.dim():
        return whole.repeat(ranks)
    padding = ranks * _width(whole.shape, ranks) - whole.numel()
    return F.pad(whole.reshape(-1), (0, padding)) if padding else whole.reshape(-1)


class _Original(nn.Parameter):
    """The class that a parameter gets once it is sharded, so that a kept reference still works."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op_name(func) == "__hash__":
            return id(args[0])
        args, kwargs = map_call(as_sharded, args, kwargs or {})
        return func(*args, **kwargs)


def as_sharded(tensor: Tensor) -> Tensor:
    sharded: Tensor = vars(tensor)[_SHARD] if type(tensor) is _Original else tensor
    return sharded


def _places(module: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """Where each parameter is. Those of metrics, which run outside the passes, stay whole."""
    metrics = (part for part in module.modules() if isinstance(part, METRIC_TYPES))
    kept, places = {p for metric in metrics for p in metric.parameters()}, defaultdict(list)
    for part in module.modules():
        for key, parameter in part.named_parameters(recurse=False, remove_duplicate=False):
            if parameter not in kept:
                places[parameter].append((part, key))
    return places


def _check_no_views(
    module: nn.Module, named: list[tuple[str, nn.Parameter]], dtype: torch.dtype | None
) -> None:
    """In one process a view follows its weight, unless that is moved or cast."""
    plain = (pair for pair in named if compat.has_values(pair[1]))
    names = {compat.storage_id(p): name for name, p in plain if dtype in (None, p.dtype)}
    for part in module.modules():
        for key, item in (vars(part) | compat.buffers_table(part)).items():
            if type(item) is Tensor and (name := names.get(compat.storage_id(item))):
                raise ShoalError(
                    f"{type(part).__name__}.{key} is a view of {name}, which would not follow the "
                    "sharded weight.\nMake the view where it is used, keep a clone, or try "
                    "strategy.shard=optimizer."
                )


def check_places(weights: Sequence[Weight]) -> None:
    for weight in weights:
        if any(compat.parameters_table(p).get(k) is not weight.shard for p, k in weight.places):
            raise ShoalError(
                f"{weight.name} has been replaced since it was sharded, which would have no "
                "effect.\nTry strategy.shard=optimizer."
            )


def _part(parameter: Tensor, meshes: Meshes, cut: Cut | None, like: Tensor) -> Any:
    """The first rank makes the values, and each other gets its part. `like` has their type."""
    shape, axis = parameter.shape, meshes.axis
    values = like.new_empty(shape if meshes.has_first_shard else 0)
    if meshes.has_first_shard and not (axis and axis.index):
        values = materialized_copy(parameter).detach().to(like).contiguous()
    if axis and meshes.has_first_shard:
        broadcast_all([values], dist.get_global_rank(axis.group, 0), axis.group)
    if cut and axis:
        shape = torch.Size(cut.shape(shape, axis.index))
        values = cut.take(values, axis.index).contiguous() if meshes.has_first_shard else values
    placements = [dtensors.placement_for(cut)] if cut else []
    if meshes.shards is None:
        return dtensors.from_local(values.clone(), meshes.split, placements, parameter.shape)
    shards = meshes.shards["shard"]
    run = like.new_empty(_width(shape, ranks := shards.size()))
    if meshes.is_first_copy:
        runs = list(as_runs(values, ranks).chunk(ranks)) if meshes.has_first_shard else None
        dist.scatter(run, runs, group=shards.get_group(), group_src=0)
    if meshes.shards.ndim > 1:
        dist.broadcast(run, group=meshes.shards.get_group("replicate"), group_src=0)
    own = Cut.chunked(0, shape[0], ranks).shape(shape, shards.get_local_rank()) if shape else ()
    placements.append(Shard(0) if shape else Replicate())
    rows = run[: math.prod(own)].view(own)
    return dtensors.from_local(rows, meshes.split if cut else shards, placements, parameter.shape)


def _shard(
    parameter: nn.Parameter,
    meshes: Meshes,
    cut: Cut | None,
    device: torch.device,
    dtype: torch.dtype | None,
) -> nn.Parameter:
    """Returns the first rank's values, sharded, and frees the parameter's own."""
    dtype = dtype if dtype and parameter.is_floating_point() else parameter.dtype
    zero = torch.zeros((), dtype=dtype, device=device)
    shard = nn.Parameter(_part(parameter, meshes, cut, zero), parameter.requires_grad)
    vars(shard).update(own_attributes(parameter))
    compat.share_grad_hooks(parameter, shard)
    no_values = zero.expand(parameter.shape)
    if parameter.is_meta:
        replace_contents(parameter, nn.Parameter(no_values, parameter.requires_grad))
    parameter.grad, parameter.data = None, no_values
    vars(parameter)[_SHARD], parameter.__class__ = shard, _Original
    return shard


@torch.no_grad()
def shard_parameters(
    module: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None,
    meshes: Meshes,
    cuts: Mapping[str, Cut],
    known: Sequence[Weight] = (),
) -> list[Weight]:
    """Gives the module `DTensor`s for parameters, on `device`. Every rank must call it.

    `cuts` are those of tensor parallelism, by name. Without `meshes.shards`, the other parameters
    stay whole. The `known` weights have been sharded before, and so have copies of them.
    """
    places, weights = _places(module), []
    named = [(name, p) for name, p in module.named_parameters() if p in places]
    if meshes.shards is None:
        named = [(n, p) for n, p in named if n in cuts or isinstance(p, dtensors.Sharded)]
        named = [(name, p) for name, p in named if not isinstance(p, Absent)]
    for name, parameter in named:
        if (
            type(parameter) not in (nn.Parameter, dtensors.Sharded)
            or parameter.layout != torch.strided
        ):
            raise ShoalError(
                f"{name} is a {type(parameter).__name__}, and only plain, dense parameters can be "
                "sharded.\nTry strategy.shard=optimizer."
            )
    _check_no_views(module, [(name, p) for name, p in named if p.device == device], dtype)
    float32 = {tensor for _, _, tensor in float32_tensors(module)}
    by_shard = {id(weight.shard): weight for weight in known}
    for name, parameter in named:
        if isinstance(parameter, dtensors.Sharded):
            copy = Weight(name, parameter, parameter, parameter.stride(), [], meshes.axis)
            weights.append(by_shard.get(id(parameter), copy))
            weights[-1].places = places[parameter]
            continue
        strides, own = torch.empty_like(parameter, device="meta").stride(), places[parameter]
        cut, wanted = cuts.get(name), None if parameter in float32 else dtype
        shard = _shard(parameter, meshes, cut, device, wanted)
        weights.append(Weight(name, shard, parameter, strides, own, meshes.axis))
        weights[-1].put(shard)
    materialize(module)
    return weights
