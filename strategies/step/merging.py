"""Merges what a step gave for each micro-batch into what it would give for the whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.strategies.containers import fields_of, map_leaves, rebuilt
from shoal.strategies.step import formulas
from shoal.strategies.step.formula_tracker import FormulaTracker, touch
from shoal.strategies.step.formulas import Formula
from shoal.strategies.step.host_copies import HostCopies
from shoal.strategies.step.tracked_numbers import untracked


class Reduced:
    """One micro-batch's value of a number, or of a tensor that has no rows for the samples.

    `device` is where the step had it, while `value` is on the host for merging.
    """

    def __init__(self, value: Any, formula: Formula, device: torch.device | None = None) -> None:
        self.value, self.formula, self.device = value, formula, device

    def like(self, value: Any) -> Any:
        """Puts a tensor from the host where the step had this one, without waiting for a device."""
        return value if self.device is None else value.to(self.device, non_blocking=True)


class _FromDevice:
    """The host's copy of a tensor, on its way to other ranks' devices."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def capture(value: Any, tracker: FormulaTracker) -> Any:
    """Detaches `value`, and marks what is reduced over the samples with its formula."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor) and tracker.has_rows(item):
            return item.detach()
        if isinstance(item, np.floating | np.integer):
            item = item.item()
        if isinstance(item, Tensor | int | float) and not isinstance(item, bool):
            own = item.detach().clone() if isinstance(item, Tensor) else untracked(item)
            return Reduced(own, tracker.sizes.resolved(tracker.formula_of(item)))
        return item

    return map_leaves(leaf, value)


def touch_all(value: Any) -> None:
    """Uses the tensors of something that `capture` gave. See `touch`."""

    def leaf(item: Any) -> None:
        if isinstance(item, Reduced):
            touch(item.formula)
        if isinstance(own := item.value if isinstance(item, Reduced) else item, Tensor):
            own.detach()

    map_leaves(leaf, value)


def to_host(value: Any, copies: HostCopies, for_other_ranks: bool) -> Any:
    """Copies what is reduced in something that `capture` gave, and for other ranks the rows too."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Reduced):
            own = copies.start(item.value)
            device = None if own is item.value else item.value.device
            return Reduced(own, item.formula.map_values(copies.start), device)
        if not (for_other_ranks and isinstance(item, Tensor)):
            return item
        # A copy, since a later pass may change the tensor before it is sent.
        return item.clone() if item.is_cpu else _FromDevice(copies.start(item))

    return map_leaves(leaf, value)


def to_device(value: Any, device: torch.device) -> Any:
    """Takes what any rank's `to_host` gave. What was on that rank's device belongs on `device`."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Reduced) and item.device is not None:
            return Reduced(item.value, item.formula, device)
        return item.tensor.to(device, non_blocking=True) if isinstance(item, _FromDevice) else item

    return value if device.type == "cpu" else map_leaves(leaf, value)


def without_empty(parts: Sequence[Reduced]) -> list[int]:
    """The indices of the parts, but for any 0 that a step gave for a mean with nothing to count."""
    counts = [part.formula.degree == 0 and part.formula.has("total") for part in parts]
    is_zero = [not torch.as_tensor(part.value).any() for part in parts]
    return [i for i in range(len(parts)) if counts[i] or not is_zero[i] or not any(counts)]


def unmarked(value: Any) -> Any:
    """Undoes `capture`."""
    return map_leaves(lambda v: v.like(v.value) if isinstance(v, Reduced) else v, value)


class Merger:
    """Merges the captured values of micro-batches. `rows` has each one's indices in the batch."""

    def __init__(self, rows: Sequence[Sequence[int]], metric_results: Sequence[Any] = ()) -> None:
        self.samples = [len(each) for each in rows]
        self._order = np.argsort(np.concatenate(rows))
        self._metric_results = metric_results
        self.has_averaged = False

    def exactly(self, parts: Sequence[Reduced], weights: Sequence[float] | None = None) -> Tensor:
        """The whole batch's value, in float64. Raises `Unlike` if the formulas do not give it.

        An "average" has `weights`, or else the samples'.
        """
        weights, results = weights or self.samples, self._metric_results
        try:
            return formulas.evaluate([part.formula for part in parts], weights, results)
        except formulas.Unlike:
            if len(parts) == 1:
                return formulas.average([parts[0].value], [1])
        kept = without_empty(parts)
        return formulas.evaluate(
            [parts[i].formula for i in kept], [weights[i] for i in kept], results
        )

    def number(self, parts: Sequence[Reduced], weights: Sequence[float] | None = None) -> Tensor:
        """As `exactly`, or else the average, which sets `has_averaged` if the parts differ."""
        try:
            return self.exactly(parts, weights)
        except formulas.Unlike:
            values = [torch.as_tensor(part.value, dtype=torch.float64) for part in parts]
            self.has_averaged |= not all(torch.equal(value, values[0]) for value in values)
            return formulas.average(values, weights or self.samples)

    def merge_added(self, parts: Sequence[list[Any]]) -> list[Any]:
        """Merges what the micro-batches added to a list. Plain numbers and texts are all kept."""
        is_plain = any(
            isinstance(item, str) or (isinstance(item, Reduced) and item.formula.kind == "constant")
            for item in parts[0]
        )
        merged: list[Any] = self._listed(parts) if is_plain else self.merge(parts)
        return merged

    def _listed(self, parts: Sequence[Any]) -> list[Any]:
        items: list[Any] = unmarked([item for part in parts for item in part])
        return [items[i] for i in self._order] if self._has_rows(parts) else items

    def merge(self, parts: Sequence[Any]) -> Any:
        """What is reduced goes by its formula. Rows are joined, in the order of the batch."""
        first = parts[0]
        if len(parts) == 1 and not self._metric_results:
            return unmarked(first)
        if any(type(part) is not type(first) for part in parts):
            return unmarked(list(parts))
        if isinstance(first, Reduced):
            if len({np.shape(part.value) for part in parts}) > 1:
                return self._joined(unmarked(list(parts)))
            return first.like(self._typed(first.value, self.number(parts)))
        if isinstance(first, Tensor | np.ndarray) and first.ndim:
            return self._joined(parts)
        if isinstance(first, tuple | list):
            if self._are_rows(parts):
                return self._listed(parts)
            return rebuilt(first, [self.merge(column) for column in zip(*parts, strict=True)])
        if (fields := fields_of(first)) is not None:
            each = [fields_of(part) or {} for part in parts]
            return rebuilt(first, {k: self.merge([own.get(k) for own in each]) for k in fields})
        return first

    @staticmethod
    def _typed(value: Any, number: Tensor) -> Any:
        if isinstance(value, Tensor):
            is_exact = value.is_floating_point() or torch.equal(number, number.long())
            return number.to(value.dtype) if is_exact else number
        is_whole = isinstance(value, int) and number == number.long()
        return int(number) if is_whole else float(number)

    def _has_rows(self, parts: Sequence[Any]) -> bool:
        return [len(part) for part in parts] == self.samples

    def _are_rows(self, parts: Sequence[Any]) -> bool:
        """Whether sequences list samples, as opposed to being records such as (logits, labels)."""
        if len(set(map(len, parts))) > 1:
            return True

        def is_field(item: Any, samples: int) -> bool:
            if isinstance(item, Reduced):
                return item.formula.kind != "constant"
            return isinstance(item, Tensor | np.ndarray) and item.shape[:1] == (samples,)

        is_list = isinstance(parts[0], list) or all(isinstance(item, str) for item in parts[0])
        fields = (is_field(item, len(parts[0])) for item in parts[0])
        return is_list and self._has_rows(parts) and not any(fields)

    def _joined(self, parts: Sequence[Any]) -> Any:
        """Joins tensors along the first dimension that has the samples, or else along the first."""
        dims = range(min(part.ndim for part in parts))
        dim = next((d for d in dims if [part.shape[d] for part in parts] == self.samples), None)
        along = dim or 0
        if len({(part.shape[:along], part.shape[along + 1 :]) for part in parts}) > 1:
            return list(parts)  # as generated texts of different lengths
        join = torch.cat if isinstance(parts[0], Tensor) else np.concatenate
        joined: Any = join(list(parts), along)
        if dim is None or isinstance(joined, np.ndarray):
            return joined if dim is None else joined.take(self._order, dim)
        order = torch.from_numpy(self._order).to(joined.device, non_blocking=True)
        return joined.index_select(dim, order)
