"""Watches the torch functions that a block calls in its trial."""

import re
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.graph.one_rank import is_collective
from shoal.strategies.operands import (
    READS_SHAPE,
    READS_TYPE,
    READS_VALUES,
    op_name,
    operands,
    written_by,
)
from shoal.strategies.parallel.split.tensor import innermost

_DRAWS = re.compile(r"(randn?|bernoulli|uniform|normal|exponential)(_like|_)?")
_AUTOCAST = {F.linear, F.conv1d, F.conv2d, F.conv3d, F.multi_head_attention_forward}
_AUTOCAST |= {torch.addmm, torch.matmul, torch.bmm, Tensor.matmul}
_SHOWS_VALUES = READS_VALUES | {"nonzero", "argwhere", "masked_select", "bincount", "unique"}
_SEES_GRADIENTS = frozenset({"register_hook", "retain_grad", "backward"})
_SAME_IN_16_BITS = READS_SHAPE | READS_TYPE - {"dtype", "element_size"}


class Unfit(Exception):
    """The block cannot run on micro-batches. If it `may_pass` later, it may have filled a cache."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


class Steady(TorchFunctionMode):
    """Makes random draws constants, and drops nothing, so that two calls can be compared."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), op_name(func)
        if func is F.scaled_dot_product_attention:
            args = (*args[:4], *[0.0][: len(args[4:5])], *args[5:])
            kwargs.pop("dropout_p", None)
        result = args[0] if name == "dropout" and args else func(*args, **kwargs)
        if _DRAWS.fullmatch(name) and isinstance(result, Tensor):
            result.detach().fill_(1 if name.startswith("bernoulli") else 0.7)
        return result


class Watch(TorchFunctionMode):
    """Notes the tensors that a call makes."""

    def __init__(self, inputs: list[Tensor], weights: list[Tensor], is_split: bool) -> None:
        super().__init__()
        self.derived = {id(tensor): weakref.ref(tensor) for tensor in (*inputs, *weights)}
        self._of_samples = {id(x) for x in inputs if x.dim() and x.is_floating_point()}
        self.written: set[int] = set()  # storages
        self._is_split, self._started = is_split, compat.sequence_number()
        self._autocast = {id(weight): compat.autocast_dtype(weight.device) for weight in weights}
        self.only_casts: dict[int, bool] = {}  # for each weight that it has read, by id
        self.may_branch = False  # on values, so that other samples could use a weight otherwise

    def _note_reads(self, func: Any, given: list[Tensor], result: Any) -> None:
        for each in given:
            if (dtype := self._autocast.get(id(each))) is not None:
                is_cast = func is Tensor.to and each is given[0] and result.dtype == dtype
                is_cast |= func in _AUTOCAST and compat.autocast_dtype(each.device) == dtype
                self.only_casts[id(each)] = is_cast and self.only_casts.get(id(each), True)

    def _is_derived(self, tensor: Tensor) -> bool:
        return (found := self.derived.get(id(tensor))) is not None and found() is tensor

    def _is_trained_elsewhere(self, tensor: Tensor) -> bool:
        if self._is_derived(tensor):
            return False
        own = innermost(tensor)
        is_older = own.requires_grad and (
            own.is_leaf or compat.sequence_number(own) < self._started
        )
        return is_older or isinstance(tensor, nn.Parameter)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, kwargs, name = operands(args, kwargs), kwargs or {}, op_name(func)
        if is_collective(func):
            raise Unfit("calls torch.distributed")
        if self._is_split and (name in _SEES_GRADIENTS or func is torch.autograd.grad):
            raise Unfit("looks at a gradient, of which a rank has only a term")
        if name == "__set__" or written_by(name, args, kwargs):  # it may change no value this time
            self.written.update(compat.storage_id(innermost(each)) for each in given[:1])
        if any(map(self._is_trained_elsewhere, given)):
            raise Unfit("uses a weight, or a tensor with a gradient, that is not its own")
        result = func(*args, **kwargs)
        is_masked = name == "__getitem__" and any(t.dtype == torch.bool for t in given[1:])
        self.may_branch |= is_masked or name in _SHOWS_VALUES or (name, len(args)) == ("where", 1)
        if name not in _SAME_IN_16_BITS:
            self._note_reads(func, given, result)
        if sources := [id(each) for each in given if self._is_derived(each)]:
            is_of_samples = not self._of_samples.isdisjoint(sources)
            for each in operands([result]):
                self.derived[id(each)] = weakref.ref(each)
                (self._of_samples.add if is_of_samples else self._of_samples.discard)(id(each))
                if is_of_samples and not each.dim() and each.is_floating_point():
                    raise Unfit("makes one number of its samples")  # which may only matter later
        return result
