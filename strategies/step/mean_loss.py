"""Turns each micro-batch's mean loss into a sum, by finding the count that it is a mean over."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.step import formulas, merging
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.formulas import Formula
from shoal.strategies.step.merging import Merger, Reduced

_UNKNOWN = (
    "has a loss that comes whole from a block, so Shoal cannot see what it is a mean over, and "
    "takes it for a mean over the samples"
)
_COUPLED = (
    "has a loss that ties the samples to each other, as a contrastive one does, or that Shoal "
    "cannot follow. It sees one micro-batch at a time, so it may differ from the whole batch's"
)
_NOT_LINEAR = (
    "has a loss that is not a sum or a mean over one count, so its gradient differs from the "
    "whole batch's. Each micro-batch is weighted by its first term's count"
)


class WeightedLoss(NamedTuple):
    """One micro-batch's loss, and the weight that it was multiplied by."""

    loss: Reduced
    weight: Reduced
    is_stated: bool = False


def weigh(
    loss: Tensor, tracker: FormulaTracker, samples: int, stated: Formula | None = None
) -> tuple[Tensor, WeightedLoss]:
    """Returns the loss times its count, which is a sum that micro-batches can add, and the two."""
    own = merging.capture(loss := loss.squeeze() if loss.dim() else loss, tracker)
    count = stated or own.formula.mean_over(samples)
    weight = formulas.own_value(count)
    return loss * weight, WeightedLoss(own, Reduced(weight, count), stated is not None)


def stated_count(count: Any) -> Formula:
    """The formula of a count that a step gives. None says that its loss is a sum."""
    if count is None:
        return Formula("constant", value=1)
    return Formula("total", value=torch.as_tensor(count).detach())


def whole_loss(
    parts: Sequence[WeightedLoss], merger: Merger, warn: Callable[[str], None]
) -> tuple[float, float]:
    """Returns the batch's loss, and what the sum of the weighted losses is to be divided by."""
    losses, values = [part.loss for part in parts], [float(part.loss.value) for part in parts]
    weights = [float(part.weight.value) for part in parts]
    if len(parts) == 1:
        return values[0] if weights[0] else 0.0, weights[0]
    kept = merging.without_empty(losses)
    try:
        count = float(formulas.evaluate([parts[i].weight.formula for i in kept], [1] * len(kept)))
    except formulas.Unlike:
        count = sum(weights[i] for i in kept)
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    trained = total / count if count else 0.0
    if parts[0].is_stated or not count:
        return trained, count
    if not any(loss.formula.over_samples for loss in losses):
        warn(_UNKNOWN) if len(set(values)) > 1 else None
        return trained, count
    try:
        exact = float(merger.exactly(losses))
    except formulas.Unlike:
        is_drawn = not any(loss.formula.has("opaque") for loss in losses)  # as mixup's share is
        warn(_NOT_LINEAR if is_drawn else _COUPLED)
        return trained, count
    tolerance = max(1e-6, 16 * torch.finfo(losses[0].value.dtype).eps) * max(map(abs, values))
    if abs(exact - trained) > tolerance or losses[0].formula.has("ratio"):
        warn(_NOT_LINEAR)
    return exact, count
