"""Formulas: how a step's values are made from sums over samples, so that micro-batches merge.

A step that sees one micro-batch computes `cross_entropy(...)`, `correct / total` or `loss.exp()`
for those samples alone, and no average of such values is the whole batch's. Their formulas are
exact: add up each sum over the micro-batches, and repeat the step's operations once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.containers import map_leaves

_LINEAR = frozenset(
    {"add", "sub", "__rsub__", "neg", "mul", "div", "stack", "cat", "sum", "mean", "__getitem__"}
    | {"view", "reshape", "unsqueeze", "squeeze", "dot", "matmul", "__setitem__"}
)
_OVER_SAMPLES = ("total", "largest", "smallest", "opaque")


class Part:
    """Stands for a formula's part among the arguments of its `Call`."""

    def __init__(self, index: int) -> None:
        self.index = index


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    in_place: bool = False

    def apply(self, values: Sequence[Tensor]) -> Tensor:
        values = [values[0].clone(), *values[1:]] if self.in_place else values
        args, kwargs = map_leaves(
            lambda item: values[item.index] if isinstance(item, Part) else item,
            (self.args, self.kwargs),
        )
        result = self.function(*args, **kwargs)
        return values[0] if self.in_place else result


@dataclass(eq=False)
class Formula:
    """An operation on formulas, whose `value` is a `Call`; or a leaf with a micro-batch's `value`.

    A leaf's kind is one of these:

        total, largest, smallest    of the samples
        average                     a tensor of unknown origin, such as a weight or a block's result
        constant                    a Python number
        divisor                     one that a sum is divided by. If it varies, it is a count.
        metric                      the result of a torchmetrics call
        opaque                      depends on the samples together, as their median does
    """

    kind: str
    parts: tuple["Formula", ...] = ()
    value: Any = None
    degree: int = field(init=False)  # 1 if it grows with the samples, as a sum does; 0 for a mean
    over_samples: bool = field(init=False)

    def __post_init__(self) -> None:
        degrees = [part.degree for part in self.parts]
        self.degree = max(degrees, default=int(self.kind == "total"))
        if self.kind in ("div", "ratio", "mul"):
            self.degree = degrees[0] + (degrees[1] if self.kind == "mul" else -degrees[1])
        self.over_samples = self.kind in _OVER_SAMPLES or any(p.over_samples for p in self.parts)

    def __getstate__(self) -> dict[str, Any]:
        """A number is far quicker to send than a tensor."""
        is_number = isinstance(self.value, Tensor) and not self.value.dim()
        return vars(self) | ({"value": self.value.item()} if is_number else {})

    def nodes(self) -> list["Formula"]:
        """Itself and its parts at any depth, once each, and each after its own parts."""
        found: dict[Formula, None] = {}
        stack = [self]
        while stack:
            waiting = [part for part in stack[-1].parts if part not in found]
            stack += waiting[::-1]
            if not waiting:
                found[stack.pop()] = None
        return list(found)

    def has(self, kind: str) -> bool:
        return any(node.kind == kind for node in self.nodes())

    def _denominators(self) -> Iterator["Formula"]:
        """Yields what each of the terms is divided by."""
        if self.kind == "div" and (self.parts[1].degree == 1 or self.parts[1].kind == "divisor"):
            yield self.parts[1]
        elif self.kind in _LINEAR:
            for part in self.parts:
                yield from part._denominators()  # noqa: SLF001

    def mean_over(self, samples: int) -> "Formula":
        """What it is a mean over. Of several counts, the first that the data's values decide."""
        counts = [count for count in self._denominators() if not count.has("opaque")]
        if self.degree > 0:
            return next((c for c in counts if c.kind == "divisor"), Formula("constant", value=1))
        counts = [count for count in counts if count.degree == 1]
        counted = (c for c in counts if any(isinstance(n.value, Tensor) for n in c.nodes()))
        return next(counted, counts[0] if counts else Formula("total", value=samples))

    def map_values(self, function: Callable[[Any], Any]) -> "Formula":
        """A copy with `function` applied to the value of each leaf."""
        copies: dict[Formula, Formula] = {}
        for node in self.nodes():
            value = node.value if node.parts else function(node.value)
            copies[node] = Formula(node.kind, tuple(copies[part] for part in node.parts), value)
        return copies[self]


OPAQUE = Formula("opaque")


class Unlike(Exception):
    """The micro-batches computed a value in different ways, or in one that cannot be merged."""


def operation(kind: str, function: Callable[..., Any], *parts: Formula) -> Formula:
    return Formula(kind, parts, Call(function, tuple(map(Part, range(len(parts)))), {}))


def mean(total: Any, count: Any) -> Formula:
    return operation("div", torch.div, Formula("total", value=total), Formula("total", value=count))


def _precise(value: Any) -> Tensor:
    is_float = isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point())
    return torch.as_tensor(value, dtype=torch.float64 if is_float else None)


def _apply(node: Formula, values: list[Tensor]) -> Tensor:
    is_division = node.kind in ("div", "ratio", "__rdiv__")
    return _precise(node.value.apply([v.double() for v in values] if is_division else values))


def _merge_leaves(
    leaves: Sequence[Formula], weights: Sequence[float], metric_results: Sequence[Any]
) -> Tensor:
    kind, first = leaves[0].kind, leaves[0].value
    if kind == "opaque" or (kind == "metric" and first[0] >= len(metric_results)):
        raise Unlike
    if kind == "metric":
        result = metric_results[first[0]]
        return _precise((result if first[1] is None else result[first[1]]).detach().cpu())
    values = torch.stack([_precise(leaf.value) for leaf in leaves])
    if kind in ("largest", "smallest"):
        return values.amax(0) if kind == "largest" else values.amin(0)
    if kind != "total" and (values == values[0]).all():
        return values[0]
    if kind == "constant":  # as mixup's share is
        raise Unlike
    return average(list(values), weights) if kind == "average" else values.sum(0)


def evaluate(
    formulas: Sequence[Formula], weights: Sequence[float], metric_results: Sequence[Any] = ()
) -> Tensor:
    """Returns the whole batch's value, from each micro-batch's formula, whose leaves are on a CPU.

    `weights` are those of the "average" leaves.
    """
    nodes = [formula.nodes() for formula in formulas]
    if len({tuple((node.kind, len(node.parts)) for node in own) for own in nodes}) > 1:
        raise Unlike
    values: dict[Formula, Tensor] = {}
    try:
        for column in zip(*nodes, strict=True):
            if (node := column[0]).parts:
                values[node] = _apply(node, [values[part] for part in node.parts])
            else:
                values[node] = _merge_leaves(column, weights, metric_results)
    except (RuntimeError, IndexError, TypeError) as error:  # as when shapes follow from the values
        raise Unlike from error
    return values[formulas[0]]


def average(values: Sequence[Any], weights: Sequence[float]) -> Tensor:
    total = sum(_precise(value).double() * w for value, w in zip(values, weights, strict=True) if w)
    return _precise(total / (sum(weights) or 1))


def own_value(formula: Formula) -> Any:
    """Evaluates the formula for its own micro-batch, without waiting for a device."""
    if not formula.parts:
        return formula.value
    return _apply(formula, [_precise(own_value(part)) for part in formula.parts])
