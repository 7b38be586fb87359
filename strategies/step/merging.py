"""Merges what a step gave for each micro-batch into what it would give for the whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.strategies.step import formulas
from shoal.strategies.step.containers import fields_of, map_leaves, rebuilt
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.formulas import Formula


class Scalar:
    """One micro-batch's value of a number, or of a tensor with no dimensions."""

    def __init__(self, value: Any, formula: Formula) -> None:
        self.value, self.formula = value, formula


class Pooled:
    """A tensor that has no rows for the samples, such as a mean for each class."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


def capture(value: Any, tracker: FormulaTracker) -> Any:
    """Detaches `value`, and marks its scalars with their formulas."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor) and item.dim():
            return item.detach() if tracker.is_per_sample(item) else Pooled(item.detach())
        if isinstance(item, np.floating | np.integer):
            item = item.item()
        if isinstance(item, Tensor | int | float) and not isinstance(item, bool):
            formula = tracker.formula_of(item)
            return Scalar(item.detach().clone() if isinstance(item, Tensor) else item, formula)
        return item

    return map_leaves(leaf, value)


def moved(value: Any, device: torch.device) -> Any:
    """Moves the tensors of something that `capture` gave. Those in formulas become numbers."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Scalar):
            numbers = item.formula.map_values(lambda v: v.item() if isinstance(v, Tensor) else v)
            return Scalar(leaf(item.value), numbers)
        if isinstance(item, Pooled):
            return Pooled(leaf(item.value))
        if not isinstance(item, Tensor):
            return item
        return item.to(device, copy=True)  # a pickled view would take its whole storage along

    return map_leaves(leaf, value)


def unmarked(value: Any) -> Any:
    """Undoes `capture`."""
    return map_leaves(lambda v: v.value if isinstance(v, Scalar | Pooled) else v, value)


class Merger:
    """Merges the captured values of micro-batches. `rows` has each one's indices in the batch."""

    def __init__(self, rows: Sequence[Sequence[int]], metric_results: Sequence[Any] = ()) -> None:
        self.samples = [len(each) for each in rows]
        self._order = np.argsort(np.concatenate(rows))
        self._metric_results = metric_results

    def number(self, parts: Sequence[Scalar], weights: Sequence[float] | None = None) -> Tensor:
        """The whole batch's value, in float64. An average has `weights`, or else the samples'."""
        weights = weights or self.samples
        try:
            return formulas.evaluate([p.formula for p in parts], weights, self._metric_results)
        except formulas.Unlike:
            return formulas.average([float(part.value) for part in parts], weights)

    def merge(self, parts: Sequence[Any]) -> Any:
        """Scalars go by their formulas. Rows are joined, in the order of the batch."""
        first = parts[0]
        if len(parts) == 1 and not isinstance(first, Scalar) and not self._metric_results:
            return unmarked(first)
        if any(type(part) is not type(first) for part in parts):
            return unmarked(list(parts))
        if isinstance(first, Scalar):
            return self._like(first.value, self.number(parts))
        if isinstance(first, Pooled):
            return self._pooled([part.value for part in parts])
        if isinstance(first, Tensor | np.ndarray) and first.ndim:
            return self._joined(parts)
        if isinstance(first, tuple | list):
            if self._are_rows(parts):
                items = unmarked([item for part in parts for item in part])
                return [items[i] for i in self._order] if self._has_rows(parts) else items
            return rebuilt(first, [self.merge(column) for column in zip(*parts, strict=True)])
        if (fields := fields_of(first)) is not None:
            each = [fields_of(part) or {} for part in parts]
            return rebuilt(first, {k: self.merge([own.get(k) for own in each]) for k in fields})
        return first

    @staticmethod
    def _like(value: Any, number: Tensor) -> Any:
        if isinstance(value, Tensor):
            is_exact = value.is_floating_point() or number == number.round()
            return number.to(value.device, value.dtype if is_exact else None)
        is_whole = isinstance(value, int) and number == number.round()
        return int(number) if is_whole else float(number)

    def _pooled(self, tensors: list[Tensor]) -> Any:
        if len({tensor.shape for tensor in tensors}) > 1:
            return self._joined(tensors)
        if all(torch.equal(tensor, tensors[0]) for tensor in tensors):
            return tensors[0]
        weighted = (t * n for t, n in zip(tensors, self.samples, strict=True))
        return sum(weighted) / sum(self.samples) if tensors[0].is_floating_point() else sum(tensors)

    def _has_rows(self, parts: Sequence[Any]) -> bool:
        return [len(part) for part in parts] == self.samples

    def _are_rows(self, parts: Sequence[Any]) -> bool:
        """Whether sequences list samples, as opposed to being records such as (logits, labels)."""
        if len(set(map(len, parts))) > 1:
            return True

        def is_field(item: Any, samples: int) -> bool:
            if isinstance(item, Scalar):
                return item.formula.kind != "constant"
            return isinstance(item, Tensor | np.ndarray) and item.shape[:1] == (samples,)

        is_list = isinstance(parts[0], list) or all(isinstance(item, str) for item in parts[0])
        fields = (is_field(item, len(parts[0])) for item in parts[0])
        return is_list and self._has_rows(parts) and not any(fields)

    def _joined(self, parts: Sequence[Any]) -> Any:
        if len({part.shape[1:] for part in parts}) > 1:  # as generated texts of different lengths
            return list(parts)
        joined = torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)
        return joined[self._order] if self._has_rows(parts) else joined
