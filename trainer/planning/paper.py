"""Runs a model on paper, to plan for a GPU that is not here.

No large operator is computed. It gives memory that is never touched, and so takes none, and its
time is estimated from its operations and its bytes. The planner then measures as it always does.
"""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import flop_counter

from shoal.strategies import compat
from shoal.strategies.containers import map_tensors, tensors_in
from shoal.strategies.operands import operands
from shoal.strategies.rules.operators import describe, frozen, on_meta
from shoal.trainer.planning.devices import ATTENTION, FORMULAS

# The shares of the peaks that kernels are assumed to reach.
_OF_PRODUCTS, _OF_ATTENTION, _OF_BANDWIDTH = 0.7, 0.4, 0.8
_SMALL, _SMALL_INDEX = 1 << 12, 1 << 24  # values: the step may read these, so they are computed
_FREE = re.compile("empty|_unsafe_view|_lazy_clone")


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


class _Estimate(NamedTuple):
    """A call on meta tensors. One that writes in place returns its operand."""

    operands: list[Tensor]
    result: Any
    seconds: float


class Paper(compat.TorchDispatchMode):
    """`flops` and `bandwidth` are the device's peaks."""

    def __init__(self, flops: float, bandwidth: float) -> None:
        super().__init__()
        self._flops, self._bandwidth, self.estimated_seconds = flops, bandwidth, 0.0
        formulas = {op: flop_counter.shape_wrapper(own) for op, own in FORMULAS.items()}
        self._formulas = flop_counter.flop_registry | formulas
        self._estimates: dict[Hashable, _Estimate] = {}

    def _seconds(self, op: Any, args: Any, kwargs: Any, result: Any) -> float:
        kind, rate, formula = op.overloadpacket, _OF_PRODUCTS, self._formulas.get(op.overloadpacket)
        flops = formula(*args, **kwargs, out_val=result) if formula else 0
        if kind in ATTENTION:
            rate = _OF_ATTENTION * (2 if compat.arguments_of(op, args, kwargs)["is_causal"] else 1)
        read = operands(args, kwargs)[describe(op).name == "embedding" :]
        moved = sum(map(_bytes_of, [*read, *(tensors_in(result) or read)]))
        return max(flops / (rate * self._flops), moved / (_OF_BANDWIDTH * self._bandwidth))

    def _estimate(self, op: Any, args: Any, kwargs: Any, given: list[Tensor]) -> _Estimate | None:
        """None if the result depends on values."""
        forms = [(x.shape, x.stride(), x.dtype) for x in given]
        key = op, frozen(args), frozen(list(kwargs.items())), *forms
        if key not in self._estimates:
            metas = [torch.empty_strided(*own[:2], dtype=own[2], device="meta") for own in forms]
            try:
                result = on_meta(op, args, kwargs | ({} if given else {"device": "meta"}), metas)
            except RuntimeError:
                return None
            self._estimates[key] = _Estimate(metas, result, self._seconds(op, args, kwargs, result))
        return self._estimates[key]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        given, kwargs, name = operands(args, kwargs), kwargs or {}, describe(op).name
        is_free = op.is_view or torch.Tag.inplace_view in op.tags or _FREE.search(name)
        devices = [kwargs["device"]] if kwargs.get("device") else [x.device for x in given]
        if is_free or torch.device("meta") in devices:
            return op(*args, **kwargs)
        if name == "equal" and _is_large(args[0]):
            return True
        if (found := self._estimate(op, args, kwargs, given)) is None:
            return op(*args, **kwargs)
        self.estimated_seconds += found.seconds
        if not any(map(_is_large, [*given, *tensors_in(found.result)])):
            return op(*args, **kwargs)
        own = dict(zip(map(id, found.operands), given, strict=True))
        return map_tensors(lambda x: own[id(x)] if id(x) in own else _made_up(x), found.result)
