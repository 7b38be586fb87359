"""Runs a model on paper, to plan for a GPU that is not here.

No large operator is computed. It gives memory that is never touched, and so takes none, and its
time is estimated from its operations and its bytes. The planner then measures as it always does.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from shoal.strategies import compat
from shoal.strategies.containers import map_tensors, tensors_in
from shoal.strategies.operands import operands
from shoal.strategies.rules.operators import describe, on_meta
from shoal.trainer.planning.devices import ATTENTION, FORMULAS

# The shares of the peaks that kernels are assumed to reach.
_OF_PRODUCTS, _OF_ATTENTION, _OF_BANDWIDTH = 0.7, 0.4, 0.8
_SMALL, _SMALL_INDEX = 1 << 12, 1 << 24  # values: the step may read these, so they are computed


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > (_SMALL if tensor.is_floating_point() else _SMALL_INDEX)


def _made_up(meta: Tensor) -> Tensor:
    """What may be read has numbers of 0 and conditions that hold, so that a trial passes."""
    tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")
    return tensor if _is_large(tensor) else tensor.fill_(tensor.dtype == torch.bool)


def _bytes_of(tensor: Tensor) -> int:
    """A dimension that only repeats is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.element_size()


class Paper(compat.TorchDispatchMode):
    """`flops` and `bandwidth` are the device's peaks."""

    def __init__(self, flops: float, bandwidth: float) -> None:
        super().__init__()
        self._flops, self._bandwidth, self.estimated_seconds = flops, bandwidth, 0.0
        formulas = {op: flop_counter.shape_wrapper(own) for op, own in FORMULAS.items()}
        self._formulas = flop_counter.flop_registry | formulas

    def _count(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        kind, rate = op.overloadpacket, _OF_PRODUCTS
        flops = (
            self._formulas[kind](*args, **kwargs, out_val=result) if kind in self._formulas else 0
        )
        if kind in ATTENTION:
            rate = _OF_ATTENTION * (2 if compat.arguments_of(op, args, kwargs)["is_causal"] else 1)
        read = operands(args, kwargs)[describe(op).name == "embedding" :]
        moved = sum(map(_bytes_of, [*read, *(tensors_in(result) or read)]))
        limits = flops / (rate * self._flops), moved / (_OF_BANDWIDTH * self._bandwidth)
        self.estimated_seconds += max(limits)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:
            return NotImplemented
        given, kwargs = operands(args, kwargs), kwargs or {}
        is_free = op.is_view or op is compat.LAZY_CLONE or "empty" in describe(op).name
        is_free |= torch.Tag.inplace_view in op.tags or describe(op).name == "_unsafe_view"
        if is_free or any(x.is_meta for x in given) or str(kwargs.get("device")) == "meta":
            return op(*args, **kwargs)
        if op is torch.ops.aten.equal.default and _is_large(args[0]):
            return True
        metas = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in given
        ]
        try:
            result = on_meta(op, args, kwargs | ({} if given else {"device": "meta"}), metas)
        except (RuntimeError, NotImplementedError):  # its result depends on values
            return op(*args, **kwargs)
        self._count(op, args, kwargs, result)
        if not any(map(_is_large, [*given, *tensors_in(result)])):
            return op(*args, **kwargs)
        own = dict(zip(map(id, metas), given, strict=True))
        return map_tensors(lambda x: own[id(x)] if id(x) in own else _made_up(x), result)
