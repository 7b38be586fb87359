"""What stands for a sharded weight in a step: in the modules, and in the autograd graph.

Neither keeps the values alive, and either has them gathered when they are needed. So a weight may
be used anywhere, and gathered values are never freed under code that still refers to them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.operands import (
    READS_SHAPE,
    READS_TYPE,
    map_operands,
    op_name,
    operands,
)
from shoal.strategies.parallel.sharding.buckets import Weight
from shoal.strategies.parallel.sharding.dtensors import Sharded, used_in_step

_NEEDS_NO_VALUES = READS_TYPE | READS_SHAPE
_NEEDS_NO_VALUES |= {"requires_grad", "grad", "grad_fn", "is_leaf", "is_inference", "_version"}
# Autocast would give each of these a copy of the weight, which the graph would then keep.
_AUTOCAST = {F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.matmul, Tensor.matmul}
_MARK = "_shoal_weight"


class OnDemand(nn.Parameter):
    """The class that a whole weight is given, so that its first use gathers it.

    Between passes, a reference that the user's code has kept leads to the sharded weight.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        marks = [vars(t)[_MARK] for t in operands(args, kwargs) if type(t) is cls]
        name = op_name(func)
        if marks and name != "__hash__" and not Sharded.in_pass:
            args, kwargs = map_operands(as_sharded, (args, kwargs))
        elif marks and name not in _NEEDS_NO_VALUES:
            if Sharded in types:
                raise used_in_step()
            marks[0][0]([weight for _, weight in marks])
            if func in _AUTOCAST:
                args = map_operands(_autocast, args)
        return compat.NO_TORCH_FUNCTION(func, types, args, kwargs)


def make_on_demand(weight: Weight, gather: Callable[[list[Weight]], None]) -> None:
    vars(weight.whole)[_MARK] = gather, weight
    weight.whole.__class__ = OnDemand


def as_sharded(tensor: Tensor) -> Tensor:
    sharded: Tensor = vars(tensor)[_MARK][1].shard if type(tensor) is OnDemand else tensor
    return sharded


def mark_storage(values: Tensor, weight: Weight) -> None:
    """Notes that the tensor has a weight's values, which can be gathered again."""
    setattr(values.untyped_storage(), _MARK, (weight, values.dtype))


def _autocast(tensor: Tensor) -> Tensor:
    if type(tensor) is not OnDemand:
        return tensor
    with compat.no_torch_function():
        device = tensor.device.type
        if tensor.dtype != torch.float32 or not torch.is_autocast_enabled(device):
            return tensor
        mark_storage(cast := tensor.to(torch.get_autocast_dtype(device)), vars(tensor)[_MARK][1])
        return cast


class _SavedWeight(NamedTuple):
    weight: Weight
    dtype: torch.dtype
    layout: tuple[Any, ...]


def saving_no_weights(gather: Callable[[list[Weight]], None]) -> Any:
    """A context in which autograd saves where a weight is to be found, and not its values."""

    def pack(tensor: Tensor) -> Any:
        with compat.no_torch_function():
            if type(tensor) is OnDemand:
                gather([vars(tensor)[_MARK][1]])
            if compat.has_values(tensor) and not (tensor.is_nested or tensor.is_conj()):
                weight, dtype = getattr(tensor.untyped_storage(), _MARK, (None, None))
                if weight is not None and dtype == tensor.dtype:
                    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                    return _SavedWeight(weight, tensor.dtype, layout)
            return tensor.detach(), compat.version_counter(tensor)

    def unpack(saved: Any) -> Tensor:
        with compat.no_torch_function():
            if isinstance(saved, _SavedWeight):
                gather([saved.weight])
                return saved.weight.whole.data.to(saved.dtype).as_strided(*saved.layout)
            tensor: Tensor = saved[0]
            if compat.version_counter(tensor) != saved[1]:  # with hooks, torch does not check it
                raise RuntimeError(
                    f"A tensor of shape {list(tensor.shape)} that the backward pass needs has been "
                    "modified by an inplace operation."
                )
            return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
