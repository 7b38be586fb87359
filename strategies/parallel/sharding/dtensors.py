"""A `DTensor`, of which each rank has a part, that hooks can use as if it were whole.

torch's own does not ensure that: `item` of a sum gives each rank that of its rows, and a write to
`w[0]` or to `w.data` is dropped, all without a word. Here an operation on each value by itself runs
on the rows. Any other runs on the gathered tensor, and what it writes goes back to the rows.
"""

import copy
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.optim import Optimizer

from shoal.strategies import compat
from shoal.strategies.errors import CannotPickle, ShoalError
from shoal.strategies.messages.meeting import meet_for_weight
from shoal.strategies.operands import (
    READS_SHAPE,
    READS_TYPE,
    map_call,
    map_operands,
    op_name,
    operands,
    written_by,
)
from shoal.strategies.parallel.gathered import without_gradient
from shoal.strategies.parallel.split.cuts import Cut

_BY_VALUE = re.compile(
    r"(_foreach)?_*([ri]?(add|sub|mul|div|truediv|pow)|lerp|addc(mul|div)|copy|zero|(masked_)?fill"
    r"|where|clamp(_min|_max)?|abs|neg|sign|sqrt|square|nan_to_num|is(finite|nan)|[gl][te])_*"
)
# What is left to `DTensor`: it reads no value, or makes a copy of the rows.
_NATIVE = re.compile(
    r"clone|contiguous|to|type|cpu|cuda|float|double|half|bfloat16|(zeros|ones|empty|full)_like"
    r"|stride|storage_offset|untyped_storage|data_ptr|requires_grad_|register_\w*hook|_?(is|has)_\w+"
    r"|__repr__|" + "|".join(READS_TYPE | READS_SHAPE)
)
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag")
# A step asks for these thousands of times.
_FREQUENT_READS = {getattr(Tensor, n).__get__ for n in ("grad", "requires_grad", "shape", "dtype")}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_SOURCE = "_shoal_source"


class Sharded(DTensor):
    in_pass: ClassVar[bool] = False  # where some ranks may not run the code that would gather one
    host_group: ClassVar[Any] = None  # where the ranks meet before they gather one

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.no_torch_function():
            if func in _FREQUENT_READS:
                return _as_sharded(func(*args))
            name, kwargs = op_name(func), kwargs or {}
            if name == "__set__":
                return _assign(func, *args)
            if name == "detach":  # `Module.to` swaps a parameter for this, attributes and all
                return with_marks(_as_sharded(func(*args)), args[0])
            is_attribute = getattr(func, "__name__", "") == "__get__"
            if (is_attribute and name not in _VIEW_ATTRIBUTES) or _NATIVE.fullmatch(name):
                return _as_sharded(func(*args, **kwargs))
            if name == _UNSCALE:  # `LossScale` has the ranks agree on what it finds
                return func(*map_operands(local, args), **kwargs)
            if Sharded.in_pass:
                raise used_in_step()
            if _BY_VALUE.fullmatch(name):
                run = _for_each if name.startswith("_foreach") else _on_rows
                return run(name, func, args, kwargs)
            return _on_whole(name, func, args, kwargs)

    def full_tensor(self, **_: Any) -> Any:
        meet_for_weight(Sharded.host_group, f"a weight of shape {list(self.shape)} in full_tensor")
        return whole(self).clone()

    def to_local(self, **_: Any) -> Any:
        return local(self)

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise CannotPickle

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        other = self.detach().clone().requires_grad_(self.requires_grad)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other


compat.allow_foreach(Sharded)


class _View(Tensor):
    """A view of a gathered tensor, whose storage knows the sharded one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.no_torch_function():
            return _on_whole(op_name(func), func, args, kwargs or {})


def used_in_step() -> ShoalError:
    return ShoalError(
        "A block uses a hook's copy of a sharded weight, or for only some samples another block's "
        "weight.\nMake a whole copy, with weight.full_tensor(), or pass that weight as an "
        "argument; or try strategy.shard=optimizer."
    )


def _as_sharded(value: Any) -> Any:
    if type(value) is DTensor:
        value.__class__ = Sharded
    return value


def with_marks(tensor: Any, source: Tensor) -> Any:
    """Copies what the user's code has set on a weight, such as a factor for its rate."""
    vars(tensor).update(mark for mark in vars(source).items() if mark[0] != "_is_param")
    return tensor


def _assign(setter: Any, tensor: Sharded, value: Any) -> None:
    value = shard_like(tensor, value) if not isinstance(value, DTensor) else value
    if setter.__self__.__name__ != "data":
        return setter(tensor, value)
    if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise ShoalError(
            "A hook gives a sharded tensor data of another shape or type.\n"
            "Do that in the module's setup, or try strategy.shard=optimizer."
        )
    compat.set_private(tensor, "_local_tensor", local(value))


def placement_for(cut: Cut) -> Any:
    """A fused matrix has sections, of each of which a rank has a part."""
    outer = cut.rows.outer
    return compat.StridedShard(cut.dim, split_factor=outer) if outer > 1 else Shard(cut.dim)


def cuts_of(like: DTensor) -> dict[str, tuple[Cut, int]]:
    """The cut along each named axis that shards it, with this rank's index. They apply in turn."""
    mesh, shape, found = like.device_mesh, tuple(like.shape), {}
    own: Any
    for axis, own in enumerate(like.placements):
        if not own.is_replicate():
            outer, index = getattr(own, "split_factor", 1), mesh.get_local_rank(axis)
            cut = Cut.chunked(own.dim, shape[own.dim], mesh.size(axis), outer)
            found[(mesh.mesh_dim_names or "012")[axis]] = cut, index
            shape = cut.shape(shape, index)
    return found


def _rows(like: DTensor, tensor: Tensor) -> Any:
    """This rank's part of a tensor, whole or not, that has the shape of `like` or none."""
    if isinstance(tensor, DTensor) or not tensor.dim():
        return local(tensor)
    for cut, index in cuts_of(like).values():
        tensor = cut.take(tensor, index)
    return tensor


def _on_rows(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    given, written = operands(args, kwargs), written_by(name, args, kwargs)
    like = next((t for t in given if isinstance(t, DTensor) and t.dim()), None)
    is_alike = like is not None and all(t.shape in (like.shape, ()) for t in given)
    is_alike &= len({t.placements for t in given if isinstance(t, DTensor) and t.dim()}) == 1
    if like is None or not is_alike or not all(isinstance(t, DTensor) for t in written):
        return _on_whole(name, func, args, kwargs)
    args, kwargs = map_call(partial(_rows, like), args, kwargs)
    result = func(*args, **kwargs)
    return written[0] if written else map_operands(partial(with_rows, like), result)


def _for_each(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    """Makes one call if it can, and else one for each tensor of the lists."""
    lists = [item for item in args if isinstance(item, list | tuple)]
    rows = map(operands, zip(*lists, strict=True))
    kinds = ({getattr(t, "placements", None) for t in row} for row in rows)
    if name.endswith("_") and all(len(kind) == 1 for kind in kinds):
        args, kwargs = map_call(local, args, kwargs)
        func(*args, **kwargs)
        return args[0]
    calls = (
        [[item[i]] if isinstance(item, list | tuple) else item for item in args]
        for i in range(len(args[0]))
    )
    return operands([_on_rows(name, func, call, kwargs) for call in calls])


def _source_of(tensor: Tensor) -> Any:
    """The sharded tensor that was gathered into this one's storage, if any was."""
    return getattr(tensor.untyped_storage(), _SOURCE, None) if compat.has_values(tensor) else None


def _on_whole(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    def gathered(tensor: Tensor) -> Any:
        if not isinstance(tensor, DTensor) or not tensor.dim():
            return local(tensor)
        what = f"a weight of shape {list(tensor.shape)}"
        meet_for_weight(Sharded.host_group, f"{what} in {name.strip('_')}")
        with torch.inference_mode(False):  # so that it has a version
            values = whole(tensor).clone()
        setattr(values.untyped_storage(), _SOURCE, tensor)
        return values if written_by(name, args, kwargs) else without_gradient(values, tensor, what)

    def all_of(view: Tensor) -> Tensor:
        return view.detach().as_strided(_source_of(view).shape, _source_of(view).stride(), 0)

    given = operands(args, kwargs)
    with compat.with_python_dispatch():
        for view in (t for t in written_by(name, args, kwargs) if type(t) is _View):
            all_of(view).copy_(whole(_source_of(view)))  # it may have been kept for some steps
        args, kwargs = map_call(gathered, args, kwargs)
        used = [(t, compat.version_counter(t)) for t in operands(args, kwargs)]
        result = func(*args, **kwargs)
        for tensor, version in used:
            if (
                compat.version_counter(tensor) != version
                and (sharded := _source_of(tensor)) is not None
            ):
                local(sharded).detach().copy_(_rows(sharded, all_of(tensor)))
    if name in ("numpy", "__array__"):  # a write to this copy would be lost
        result.flags.writeable = False
    if written_by(name, args, kwargs) and used and result is used[0][0]:
        return given[0]
    for tensor in operands([result]):
        if type(tensor) is Tensor and _source_of(tensor) is not None:
            tensor.__class__ = _View
    return result


def from_local(part: Tensor, mesh: DeviceMesh, placements: Any, shape: torch.Size) -> Any:
    layout: dict[str, Any] = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    return _as_sharded(DTensor.from_local(part, mesh, placements, **layout))


def local(value: Any) -> Any:
    """This rank's rows of a sharded tensor, and not a copy. Anything else stays as it is."""
    return compat.private(value, "_local_tensor") if isinstance(value, DTensor) else value


def whole(value: Any, only: str | None = None) -> Any:
    """Gathers a sharded tensor, for which every rank must call it. Anything else stays as it is.

    With `only`, it is gathered along that axis, and stays split along another.
    """
    if not isinstance(value, DTensor):
        return value
    with compat.no_torch_function():
        part = local(value).detach()
        for axis, (name, (cut, _)) in reversed(list(enumerate(cuts_of(value).items()))):
            if only in (None, name):
                part = _gathered(part, cut, value.device_mesh.get_group(axis))
        return part


def _gathered(part: Tensor, cut: Cut, group: Any) -> Tensor:
    """The first rank's part is the largest, and the others are padded to that."""
    padded = part.new_empty(cut.shape(part.shape, 0))
    padded.narrow(cut.dim, 0, part.shape[cut.dim]).copy_(part)
    parts = padded.new_empty(group.size(), *padded.shape)
    if parts.numel():
        dist.all_gather(
            [p.view(-1).view(torch.uint8) for p in parts], padded.view(-1).view(torch.uint8), group
        )
    sizes = (cut.shape(part.shape, rank)[cut.dim] for rank in range(group.size()))
    return cut.join([own.narrow(cut.dim, 0, size) for own, size in zip(parts, sizes, strict=True)])


def unwatched(tensor: Tensor) -> Tensor:
    """A sharded tensor as torch's own `DTensor`, of which no use can start a collective."""
    if isinstance(tensor := tensor.detach(), Sharded):
        tensor.__class__ = DTensor  # type: ignore[assignment]
    return tensor


def with_rows(like: DTensor, rows: Tensor) -> Any:
    """A tensor that is sharded as `like`, of which this rank has `rows`."""
    if rows.dtype == local(like).dtype and not rows.requires_grad:  # in a tenth of the time
        return _as_sharded(DTensor(rows, compat.private(like, "_spec"), requires_grad=False))
    layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
    return _as_sharded(DTensor.from_local(rows, like.device_mesh, like.placements, **layout))


def with_local(like: Tensor, rows: Tensor) -> Tensor:
    """The inverse of `local`. Unlike `with_rows`, it leaves the rows on their device."""
    if not isinstance(like, DTensor):
        return rows
    compat.set_private(other := like.detach(), "_local_tensor", rows)
    return other


def shard_like(like: Any, value: Any) -> Any:
    """Keeps only this rank's rows of a whole tensor, if `like` is a sharded one of its shape."""
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if not (isinstance(like, DTensor) and is_whole and value.shape == like.shape):
        return value
    rows = _rows(like, value.detach())
    return with_rows(like, rows.to(like.device, copy=True, memory_format=torch.contiguous_format))


def shard_state(parameter: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """Shards an optimizer's state of one parameter as that is sharded."""
    return {k: value if k == "step" else shard_like(parameter, value) for k, value in state.items()}


def shard_state_on_load(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A hook with which the optimizer of sharded weights takes a whole state."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    state = {index: shard_state(parameters[index], own) for index, own in saved["state"].items()}
    return {**saved, "state": state}
