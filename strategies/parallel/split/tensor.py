"""A tensor with its whole shape, of which this rank has only a part.

Code that reads a size, counts heads or splits a fused matrix is then right as it is. Each call of a
torch function takes the first of these ways that applies:

    it has a handler (`functions.py`)       as attention has, which exchanges tokens for heads
    its operators have rules                its program runs on the parts
    they have, with one operand split       the other operands are gathered first
    else                                    all the operands are gathered

So a missing rule costs time and memory, and never changes the result.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.operands import READS_SHAPE, READS_TYPE, call_with, op_name, operands
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.programs import Layout, Program, program_for
from shoal.strategies.rules.operators import frozen

# Each gets the axis, the function and its arguments. It returns None to leave them to the rules.
HANDLERS: dict[Any, Callable[..., Any]] = {}
Wrapping = tuple[tuple[Any, ...], ...]  # the axis, cut and layout of each split tensor round a part
_OF_THE_WHOLE = READS_TYPE | READS_SHAPE | {"stride", "is_contiguous", "ndimension", "itemsize"}
_OF_THE_PART = frozenset({"requires_grad", "grad_fn", "is_leaf", "is_inference", "_version"})
_NEEDS_MEMORY = frozenset(
    {"data_ptr", "untyped_storage", "__dlpack__", "__set__", "requires_grad_"}
)
_MEMORY = 8192  # how many programs are remembered
_programs: dict[Hashable, Program | None] = {}


def cannot_split(what: str) -> ShoalError:
    return ShoalError(
        f"The model {what}, which tensor_parallel and context_parallel cannot follow.\n"
        "Write that part in plain torch operations, or try a pipeline or strategy=fsdp."
    )


class SplitTensor(Tensor):
    """`part` carries the gradient. It may itself be split, along an axis of a greater depth."""

    part: Tensor
    axis: Axis
    cut: Cut
    whole_layout: Layout
    # During a block's call: gathered tensors of which it has a view, each with its source.
    viewed: ClassVar[list[tuple[Tensor, int]] | None] = None

    @staticmethod
    def __new__(cls: Any, part: Tensor, axis: Axis, cut: Cut, layout: Layout | None = None) -> Any:
        if layout is None:
            shape, strides, step = cut.shape(part.shape), list(part.stride()), 1
            for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)):
                strides[dim], step = step, step * shape[dim]
            layout = Layout(shape, tuple(strides), part.dtype, part.device, cut)
        tensor = compat.wrapper_of(cls, *layout[:4])
        tensor.part, tensor.axis, tensor.cut, tensor.whole_layout = part, axis, cut, layout
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(func), kwargs or {}
        if name in _OF_THE_WHOLE:
            with compat.no_torch_function():
                return func(*args, **kwargs)
        if name in _OF_THE_PART:
            return func(args[0].part)
        if name in _NEEDS_MEMORY:
            raise cannot_split(f"calls {name.strip('_')} on a split tensor")
        if name == "__getitem__":
            args = with_plain_index(args)
        axis = outermost_axis(*operands(args, kwargs))
        assert axis is not None
        handler = HANDLERS.get(func)
        if handler is not None and (result := handler(axis, func, *args, **kwargs)) is not None:
            return result
        return by_rules(axis, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise cannot_split(f"calls {op} from TorchScript or from compiled code")


def as_parameter(tensor: Tensor) -> Tensor:
    """Marks a split tensor, so that it is an instance of `nn.Parameter`, as its part is."""
    vars(tensor)["_is_param"] = True
    return tensor


def with_plain_index(args: Any) -> Any:
    """`weights[expert]` reads its index, if that is a tensor of one integer."""
    index = args[1]
    is_number = type(index) is Tensor and not index.dim() and index.dtype.itemsize > 1
    return (args[0], int(index)) if is_number else args


def outermost_axis(*tensors: Any) -> Axis | None:
    axes = [each.axis for each in tensors if type(each) is SplitTensor]
    return min(axes, key=lambda axis: axis.depth, default=None)


def cut_of(tensor: Any, axis: Axis) -> Cut | None:
    """None if the tensor is whole along that axis."""
    return tensor.cut if type(tensor) is SplitTensor and tensor.axis is axis else None


def innermost(tensor: Tensor) -> Tensor:
    """The ordinary tensor that this rank has."""
    while type(tensor) is SplitTensor:
        tensor = tensor.part
    return tensor


def wrapping_of(tensor: Any) -> Wrapping:
    if type(tensor) is not SplitTensor:
        return ()
    return *wrapping_of(tensor.part), (tensor.axis, tensor.cut, tensor.whole_layout)


def wrapped(part: Tensor, wrapping: Wrapping) -> Tensor:
    for own in wrapping:
        part = SplitTensor(part, *own)
    return part


def on_part(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Applies a function to the ordinary tensor. It must leave the dimensions that are cut."""
    if type(tensor) is not SplitTensor:
        return function(tensor)
    return SplitTensor(on_part(function, tensor.part), tensor.axis, tensor.cut)


def summed(axis: Axis, term: Tensor) -> Tensor:
    return on_part(axis.sum, term)


def gathered(tensor: Any, axis: Axis) -> Any:
    """The tensor, whole along that axis."""
    if (cut := cut_of(tensor, axis)) is None:
        return tensor
    part = tensor.part
    part = whole(part) if type(part) is SplitTensor and part.cut.dim == cut.dim else part
    return on_part(partial(axis.gather, cut=cut), part)


def whole(tensor: Tensor) -> Tensor:
    while type(tensor) is SplitTensor:
        tensor = gathered(tensor, tensor.axis)
    return tensor


def part_of(tensor: Any, axis: Axis, cut: Cut) -> Tensor:
    """This rank's part under that cut, however the tensor is split now."""
    if cut_of(tensor, axis) == cut:
        part: Tensor = tensor.part
        return part
    return cut.take(gathered(tensor, axis), axis.index)


def _layout(tensor: Tensor, axis: Axis) -> Layout:
    if type(tensor) is not SplitTensor:
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, None)
    return tensor.whole_layout if tensor.axis is axis else tensor.whole_layout._replace(cut=None)


def _program(axis: Axis, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    try:
        layouts = [_layout(tensor, axis) for tensor in tensors]
        autocast = compat.autocast_dtype(layouts[0].device)
        key = func, frozen(args), frozen(list(kwargs.items())), autocast, *layouts
        if key in _programs:
            return _programs[key]
    except (TypeError, RuntimeError):  # an argument has no hash, or a tensor no strides
        return None
    if len(_programs) > _MEMORY:
        _programs.clear()
    return _programs.setdefault(key, program_for(func, args, kwargs, layouts))


def by_rules(axis: Axis, func: Any, args: Any, kwargs: Any) -> Any:
    tensors = operands(args, kwargs)
    if (program := _program(axis, func, args, kwargs, tensors)) is None:
        return _on_gathered(axis, func, args, kwargs, tensors)
    parts = [each.part if cut_of(each, axis) else each for each in tensors]  # type: ignore[attr-defined]
    with compat.without_autocast(program.layouts[0].device):  # the program has the casts
        slots = program.run(axis, parts, partial(summed, axis))
    slots[: len(tensors)] = tensors
    for slot in program.results:
        if slot >= len(tensors) and (layout := program.layouts[slot]).cut:
            slots[slot] = SplitTensor(slots[slot], axis, layout.cut, layout)
    return program.result_of([slots[slot] for slot in program.results])


def _on_gathered(axis: Axis, func: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
    """What the call writes to a gathered copy goes back to the parts."""
    has_grad = torch.is_grad_enabled()
    split = list({id(each): each for each in tensors if cut_of(each, axis)}.values())
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):  # so they have versions
        copies = {id(each): gathered(each, axis) for each in split[1:] or split}
    before = [(own, copies[id(own)]) for own in split if id(own) in copies]
    versions = [compat.version_counter(copy) for _, copy in before]
    result = call_with(func, args, kwargs, [copies.get(id(each), each) for each in tensors])
    if op_name(func) in ("numpy", "__array__"):  # a write to this copy would be lost
        result.flags.writeable = False
    storages = {compat.storage_id(innermost(each)) for each in operands([result])}
    for (own, copy), version in zip(before, versions, strict=True):
        if compat.version_counter(copy) != version:
            if copy.shape != own.shape:
                raise cannot_split(f"calls {op_name(func)} on a split tensor")
            own.part.copy_(own.cut.take(copy, axis.index))
        if result is copy:
            return own
        if SplitTensor.viewed is not None and compat.storage_id(innermost(copy)) in storages:
            SplitTensor.viewed += [(each, compat.version_counter(each)) for each in (own, copy)]
    return result
