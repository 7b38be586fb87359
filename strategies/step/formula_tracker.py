"""Finds the formulas of a step's scalars, by watching its reductions and its arithmetic."""

import itertools
import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.step import glue
from shoal.strategies.step.formulas import Formula, is_followed

_COPIES = frozenset(
    {"float", "double", "to", "type_as", "detach", "clone", "cpu", "squeeze", "data", "contiguous"}
)
_ALIASES = {"true_divide": "div", "divide": "div", "clip": "clamp", "__radd__": "add"}
_EXTREMES = {"max": "largest", "amax": "largest", "min": "smallest", "amin": "smallest"}
_REDUCTIONS = frozenset(
    {"sum", "mean", "std", "var", "norm", "logsumexp", "median", "prod", "any", "all", *_EXTREMES}
)
_HISTOGRAMS = frozenset({"histc", "bincount", "unique"})
_SCATTERS = frozenset({"scatter_add", "scatter_reduce", "index_add"})


def _nonzero(count: Any) -> Any:
    """Replaces 0 with 1, so that a micro-batch with nothing to count gives 0 instead of NaN."""
    return count + (count == 0)


def _targets_that_count(input: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
    """What the mean of `cross_entropy` or `nll_loss` divides by."""
    if target.is_floating_point():
        return input.numel() // input.shape[min(1, input.dim() - 1)]
    counted = target != options.get("ignore_index", -100)
    if (weight := options.get("weight")) is None:
        return counted.sum()
    return (weight.detach()[target * counted] * counted).sum()


def _mean(total: Any, count: Any) -> Formula:
    return Formula("div", (Formula("total", value=total), Formula("total", value=count)))


def _frozen(scalar: Tensor) -> Tensor:
    return scalar.detach().to(torch.float64, copy=True)


class FormulaTracker(glue.GlueMode):
    """Follows one micro-batch of `samples` through a step. `buffers` has the ids of the module's.

    Only a reduction of values that belong to single samples counts as a sum over samples. A sum of
    weights, or of statistics that are already pooled, is an "average".
    """

    def __init__(self, samples: int, buffers: Container[int]) -> None:
        super().__init__()
        self._samples = samples
        self._buffers = buffers
        self._formulas: glue.TensorMap[Formula] = glue.TensorMap()
        self._pooled: glue.TensorMap[bool] = glue.TensorMap()
        self._numbers: dict[int, tuple[Any, Formula]] = {}  # from `item`, by their ids
        self._size_read: Any = None  # by the last operation
        self._counts: Container[int] = ()  # the divisors that would make a mean of the last sum

    def is_per_sample(self, tensor: Tensor) -> bool:
        is_state = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers
        return not (is_state or self._pooled.get(tensor)) and tensor.dim() > 0

    def assign(self, tensor: Tensor, formula: Formula) -> None:
        self._formulas[tensor] = formula

    def formula_of(self, value: Any) -> Formula:
        """The formula of a number, or of a tensor with one element."""
        if isinstance(value, Tensor):
            return self._formulas.get(value) or Formula("average", value=_frozen(value))
        if id(value) in self._numbers:
            return self._numbers[id(value)][1]
        is_size = type(value) is int and value == self._size_read and not value % self._samples
        return Formula("total" if is_size else "constant", value=value)

    def on_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name in glue.READS_TYPE:
            return func(*args, **kwargs)
        if name in glue.READS_SHAPE:
            size = func(*args, **kwargs)
            if self.is_per_sample(args[0]):
                self._size_read = size[0] if isinstance(size, tuple) else size
            return size
        operands, written = glue.operands(args, kwargs), glue.written_by(name, args, kwargs)
        plain = name if name.endswith("__") else name.removesuffix("_")
        plain = _ALIASES.get(plain, plain)
        from_samples = any(map(self.is_per_sample, operands))
        is_pooled = not from_samples or self._pools(plain, args, kwargs)
        run = self._reduce if from_samples else self._calculate
        result, formula = run(plain, func, args, kwargs)
        self._size_read = self._size_read if plain in _COPIES else None
        for tensor in written or glue.operands([result]):
            if written or all(tensor is not operand for operand in operands):
                self._pooled[tensor] = is_pooled
                self._formulas.discard(tensor)
        if formula is not None and isinstance(result, Tensor):
            self._formulas[result] = formula
        elif formula is not None:
            self._numbers[id(result)] = result, formula
        return result

    def _pools(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether the operation's result mixes the samples."""
        if name in _HISTOGRAMS or (name in _SCATTERS and not self.is_per_sample(args[0])):
            return True
        if name not in _REDUCTIONS or not isinstance(args[0], Tensor):
            return False
        dim = kwargs.get("dim", args[1] if args[1:] and name != "norm" else None)
        dims = dim if isinstance(dim, tuple | list) else [dim]
        return any(d is None or (type(d) is int and d in (0, -args[0].dim())) for d in dims)

    def _reduce(self, name: str, func: Any, args: Any, kwargs: Any) -> tuple[Any, Formula | None]:
        """Runs an operation on samples. Returns its result, and the formula if that is a scalar."""
        reduction = kwargs.get("reduction", name)
        if name in ("cross_entropy", "nll_loss") and reduction == "mean":
            total = func(*args, **kwargs | {"reduction": "sum"})
            count = _targets_that_count(args[0], args[1], kwargs)
            return total / _nonzero(count), _mean(_frozen(total), count)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dim() or not isinstance(args[0], Tensor):
            return result, None
        if reduction in ("sum", "count_nonzero"):
            shape = args[0].shape
            self._counts = {self._samples, *itertools.accumulate(shape, operator.mul)}
            return result, Formula("total", value=_frozen(result))
        if reduction in ("mean", "batchmean"):
            count = args[0].numel() if reduction == "mean" else len(args[0])
            result = result if count else args[0].sum()
            return result, _mean(_frozen(result) * count, count)
        if name in _EXTREMES:
            return result, Formula(_EXTREMES[name], value=_frozen(result))
        return result, None

    def _calculate(
        self, name: str, func: Any, args: Any, kwargs: Any
    ) -> tuple[Any, Formula | None]:
        """Runs an operation that involves no single samples, and extends any formulas."""
        given = args[0] if name == "stack" else args
        if not any(self._formulas.get(item) for item in given):
            return func(*args, **kwargs), None
        if name in _COPIES or name in ("item", "__float__", "__int__"):
            return func(*args, **kwargs), self._formulas.get(args[0])
        is_scalar = all(
            self._formulas.get(item) or isinstance(item, int | float) or _is_scalar(item)
            for item in given
        )
        is_plain = not glue.operands((), kwargs) and (name not in ("sum", "mean") or not args[1:])
        if not (is_followed(name) and is_scalar and is_plain):
            return func(*args, **kwargs), None
        parts = [self.formula_of(item) for item in given]
        if name == "div" and parts[0].degree == 1:
            if parts[1].kind == "constant" and parts[1].value in self._counts:
                parts[1] = parts[1]._replace(kind="total")
            if parts[1].degree == 1:
                args = (args[0], _nonzero(args[1]))
        options = {} if name == "stack" else kwargs
        return func(*args, **kwargs), Formula(name, tuple(parts), options)


def _is_scalar(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.dim()
