"""Formulas: how a step's scalars are made from sums over samples, so that micro-batches merge.

A step that sees one micro-batch computes `cross_entropy(...)`, `correct / total` or `loss.exp()`
for those samples alone, and no average of such values is the whole batch's. Their formulas are
exact: add up each sum over the micro-batches, and evaluate once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The operations on scalars that formulas follow.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "__rsub__": lambda a, b: b - a,
    "__rdiv__": lambda a, b: b / a,
    "__rpow__": lambda a, b: b**a,
    "stack": lambda *parts: torch.stack(parts),
} | {
    name: getattr(torch, name)
    for group in (
        ("add", "sub", "mul", "div", "neg", "abs", "pow", "sqrt", "exp", "exp2", "log", "log2"),
        ("log10", "clamp", "clamp_min", "maximum", "minimum", "sum", "mean"),
    )
    for name in group
}
_LINEAR = ("add", "sub", "__rsub__", "neg", "mul", "div", "stack", "sum", "mean")


class Formula(NamedTuple):
    """An operation on formulas, or a leaf with one micro-batch's `value`.

    A leaf is a "total", "largest" or "smallest" over the samples; an "average", of which nothing
    more is known than that it describes them; a "constant"; or the result of a "metric" call.
    """

    kind: str
    parts: tuple["Formula", ...] = ()
    value: Any = None  # of an operation: its keyword arguments

    @property
    def degree(self) -> int:
        """1 if it grows with the number of samples, as a sum does, and 0 if not, as a mean."""
        degrees = [part.degree for part in self.parts]
        if self.kind == "div":
            return degrees[0] - degrees[1]
        if self.kind == "mul":
            return sum(degrees)
        return max(degrees, default=int(self.kind == "total"))

    def denominators(self) -> Iterator["Formula"]:
        """Yields the count of each mean among the terms."""
        if self.kind == "div" and self.parts[1].degree == 1:
            yield self.parts[1]
        elif self.kind in _LINEAR:
            for part in self.parts:
                yield from part.denominators()

    def mean_over(self, samples: int) -> "Formula":
        """What it is a mean over. Of several counts, the first that the data's values decide."""
        if self.degree > 0:
            return Formula("constant", value=1)
        counts = sorted(self.denominators(), key=Formula.depends_on_values, reverse=True)
        return counts[0] if counts else Formula("total", value=samples)

    def depends_on_values(self) -> bool:
        return isinstance(self.value, Tensor) or any(map(Formula.depends_on_values, self.parts))

    def map_values(self, function: Callable[[Any], Any]) -> "Formula":
        if not self.parts:
            return self._replace(value=function(self.value))
        return self._replace(parts=tuple(part.map_values(function) for part in self.parts))


class Unlike(Exception):
    """The micro-batches computed a value in different ways."""


def is_followed(name: str) -> bool:
    return name in _OPERATIONS


def evaluate(
    formulas: Sequence[Formula], weights: Sequence[float], metric_results: Sequence[Any] = ()
) -> Tensor:
    """Returns the whole batch's value, from each micro-batch's formula.

    `weights` are those of the "average" leaves.
    """
    kind, parts, first = formulas[0]
    if any((each.kind, len(each.parts)) != (kind, len(parts)) for each in formulas):
        raise Unlike
    if parts:
        columns = zip(*(each.parts for each in formulas), strict=True)
        values = [evaluate(column, weights, metric_results) for column in columns]
        return _OPERATIONS[kind](*values, **(first or {}))
    if kind == "metric":
        if first[0] >= len(metric_results):
            raise Unlike
        result = metric_results[first[0]]
        return (result if first[1] is None else result[first[1]]).detach().double().cpu()
    numbers = torch.tensor([float(each.value) for each in formulas], dtype=torch.float64)
    if kind == "total":
        return numbers.sum()
    if kind in ("largest", "smallest"):
        return numbers.max() if kind == "largest" else numbers.min()
    if (numbers == numbers[0]).all():
        return numbers[0]
    if kind == "constant":  # as mixup's share is
        raise Unlike
    return average(numbers.tolist(), weights)


def average(values: Sequence[float], weights: Sequence[float]) -> Tensor:
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    return torch.tensor(total / (sum(weights) or 1), dtype=torch.float64)


def own_value(formula: Formula) -> Any:
    """Evaluates the formula for its own micro-batch, without waiting for a device."""
    if not formula.parts:
        return formula.value
    values = [torch.as_tensor(own_value(part), dtype=torch.float64) for part in formula.parts]
    return _OPERATIONS[formula.kind](*values, **(formula.value or {}))
