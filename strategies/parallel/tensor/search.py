"""Finds how to split a block's weights, by replaying one of its calls on tensors without values.

It tries each weight in turn, the largest first, along each dimension and in up to four interleaved
sections. A cut stays if nothing has to be gathered, and the block still hands on whole tensors. So
a layer that is split by columns is only kept if its outputs end in one that can be split by rows.
Biases, LoRA's matrices and whatever else has a row for each head then follow, as they cost nothing.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.containers import tensors_in
from shoal.strategies.operands import call_with, map_call, op_name, operands
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.products import OPENED
from shoal.strategies.parallel.split.tensor import SplitTensor, cut_of, with_plain_index

_SECTIONS = (1, 2, 3, 4)  # 2 for a fused gate and up, 3 for a fused query, key and value
_NARROWEST = 8  # a pair whose inner width is less than 1/8 of the outer is not worth its sum


class _Call(NamedTuple):
    func: Any
    arguments: tuple[Any, Any]
    inputs: list[int]  # the tensors' ids
    outputs: list[int]


class _Recording(TorchFunctionMode):
    """Keeps each tensor, so that its id stays its own."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.tensors: dict[int, Tensor] = {}

    def ids(self, tensors: list[Tensor]) -> list[int]:
        self.tensors.update(zip(map(id, tensors), tensors, strict=True))
        return list(map(id, tensors))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = (
            with_plain_index(args) if op_name(func) == "__getitem__" else args,
            kwargs or {},
        )
        if func in OPENED:
            with self:
                return OPENED[func](*args, **kwargs)
        result = func(*args, **kwargs)
        ids = self.ids(operands(args, kwargs)), self.ids(tensors_in(result))
        self.calls.append(_Call(func, map_call(lambda x: x, args, kwargs), *ids))
        return result


def _without_values(tensor: Tensor, func: Any) -> Tensor:
    """Autocast passes over meta tensors, so a call's all have one type, which it takes."""
    dtype = torch.bfloat16 if op_name(func) == "_grouped_mm" else torch.float32
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


class Search:
    """`call` runs the block on whole tensors. Weights and their cuts go by the weights' ids."""

    def __init__(self, call: Callable[[], Any], weights: Collection[Tensor], ranks: int) -> None:
        self.sums = 0  # how many all-reduces the block makes, under the `cuts`
        with torch.no_grad(), _Recording() as recording:
            self._results = recording.ids(tensors_in(call()))
        self._calls, self._tensors = recording.calls, recording.tensors
        self._axis, self._weights = Axis(0, ranks), [w for w in weights if id(w) in self._tensors]
        self._outcomes: dict[Hashable, tuple[list[Cut | None], list[str]]] = {}
        self._of_weights = set(map(id, self._weights))  # and their views and casts
        for own in self._calls:
            floats = {i for i in own.inputs if self._tensors[i].is_floating_point()}
            self._of_weights.update(own.outputs if floats and floats <= self._of_weights else ())

    def _outcome(self, call: _Call, cuts: list[Cut | None]) -> tuple[list[Cut | None], list[str]]:
        """The cuts of a call's results, and its collectives."""
        axis, given = self._axis, []
        for key, cut in zip(call.inputs, cuts, strict=True):
            meta = _without_values(self._tensors[key], call.func)
            given.append(SplitTensor(cut.take(meta, 0), axis, cut) if cut else meta)
        try:
            with axis.simulated(), torch.no_grad(), compat.without_modes():
                results = tensors_in(call_with(call.func, *call.arguments, given))
        except Exception:  # it needs values
            return [], ["gather"]
        return [cut_of(each, axis) for each in results], [kind for kind, _ in axis.log]

    def _sums_under(self, cuts: dict[int, Cut]) -> int | None:
        """How many all-reduces the block makes, or None if it does more than pairs do."""
        placed: dict[int, Cut | None] = dict(cuts)
        sums = 0
        for number, call in enumerate(self._calls):
            if not any(given := list(map(placed.get, call.inputs))):
                continue
            if (key := (number, *given)) not in self._outcomes:
                self._outcomes[key] = self._outcome(call, given)
            results, collectives = self._outcomes[key]
            split = set(itertools.compress(call.inputs, given))
            if {*collectives} - {"sum"} or (collectives and split <= self._of_weights):
                return None
            placed.update(zip(call.outputs, results, strict=False))
            sums += len(collectives)
        return None if any(map(placed.get, self._results)) else sums

    def _options(self, weight: Tensor) -> Iterator[Cut]:
        ranks = self._axis.size
        for outer, (dim, size) in itertools.product(_SECTIONS, enumerate(weight.shape)):
            if size and not size % (outer * ranks):
                yield Cut.chunked(dim, size, ranks, outer)

    def cuts(self, hinted: Collection[int] = ()) -> dict[int, Cut]:
        """The weights that are `hinted` are tried first. A row's layer needs a second round."""
        found: dict[int, Cut] = {}
        weights = sorted(self._weights, key=lambda w: (id(w) in hinted, w.numel()))[::-1]
        for may_start_pair, weight in itertools.product((True, False), weights):
            for cut in self._options(weight) if id(weight) not in found else ():
                is_wide = weight.dim() > 1 and _NARROWEST * weight.shape[cut.dim] > max(
                    weight.shape
                )
                needed = self._sums_under(found | {id(weight): cut})
                if needed is not None and (needed <= self.sums or (may_start_pair and is_wide)):
                    found[id(weight)], self.sums = cut, needed
                    break
        return found
