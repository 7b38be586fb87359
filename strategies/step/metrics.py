"""Losses and metrics as sums with counts, so that any split of a batch gives the same mean.

Averaging the micro-batches' means would be wrong as soon as they differ in size or in padding.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.step import formulas
from shoal.strategies.step.batches import Microbatch
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.module_contract import call_model


class MetricSum(NamedTuple):
    """A loss or metric summed over some targets, and the number of those targets."""

    total: Any
    targets: Any

    @property
    def mean(self) -> float:
        return float(self.total) / float(self.targets) if self.targets else 0.0


def as_metric_sum(value: Any, samples: int, name: str = "loss") -> MetricSum:
    """Converts `(sum, count)`, or a plain scalar that is the mean over `samples` samples."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    for part in value if is_pair else [value]:
        is_tensor = isinstance(part, Tensor)
        if not (part.numel() == 1 if is_tensor else isinstance(part, int | float)):
            found = f"tensor of shape {tuple(part.shape)}" if is_tensor else type(part).__name__
            raise ShoalError(
                f"The {name} is a {found}, not one number.\n"
                "Return (sum, count of targets), or a scalar that is the mean over the samples."
            )
    return MetricSum(*value) if is_pair else MetricSum(value * samples, samples)


@dataclass
class MetricSums:
    """Running sums of the loss and the metrics by name, kept in float64 on their device."""

    scores: dict[str, MetricSum] = field(default_factory=dict)
    loss_is_mean: bool = False  # whether the module's `loss` gave a mean, and not (sum, count)

    def add(self, scores: dict[str, MetricSum]) -> None:
        for name, score in scores.items():
            total, targets = (
                part.detach().reshape(()).to(torch.float64) if isinstance(part, Tensor) else part
                for part in score
            )
            before = self.scores.get(name, MetricSum(0.0, 0))
            self.scores[name] = MetricSum(before.total + total, before.targets + targets)

    @property
    def loss(self) -> MetricSum:
        return self.scores.get("loss", MetricSum(0.0, 0.0))

    def on_host(self) -> "MetricSums":
        scores = {name: MetricSum(*map(float, score)) for name, score in self.scores.items()}
        return MetricSums(scores, self.loss_is_mean)

    @classmethod
    def merge(cls, all_sums: Iterable["MetricSums"]) -> "MetricSums":
        merged = cls()
        for sums in all_sums:
            merged.add(sums.scores)
            merged.loss_is_mean |= sums.loss_is_mean
        return merged


class Objective(ABC):
    """The step that a strategy runs on each micro-batch of one batch of `samples`."""

    def __init__(self, module: Any, kind: str, samples: int) -> None:
        self.module = module
        self.kind = kind  # a key of `STEPS`
        self.training = kind == "train"
        self.samples = samples
        self.sums = MetricSums()

    @property
    def targets(self) -> float:
        """The count that the loss is a mean over, in this rank's micro-batches so far."""
        return float(self.sums.loss.targets)

    @abstractmethod
    def run(self, microbatch: Microbatch) -> Tensor | None:
        """Runs the model and the loss. In training, returns the tensor to call backward on.

        That is a sum over the micro-batch, as the whole batch's count is not known yet. For a dummy
        batch, whose backward pass must run but add nothing, it is multiplied by 0.
        """


class LayersAndLoss(Objective):
    """Calls a module's `layers`, and sums its `loss` and, in evaluation, its `metrics`."""

    def run(self, microbatch: Microbatch) -> Tensor | None:
        if getattr(self.module, "finds_loss_count", False):
            output, loss = self._with_count(microbatch)
        else:
            output = call_model(self.module.layers, microbatch.input)
            loss = self.module.loss(output, microbatch.target)
        scores = {"loss": as_metric_sum(loss, microbatch.samples)}
        total = torch.as_tensor(scores["loss"].total).reshape(())
        if not microbatch.samples:
            return 0 * total
        if not self.training and callable(getattr(self.module, "metrics", None)):
            for name, value in self.module.metrics(output, microbatch.target).items():
                scores[name] = as_metric_sum(value, microbatch.samples, f"metric {name}")
        self.sums.add(scores)
        self.sums.loss_is_mean = not isinstance(loss, tuple | list)
        # A mean is weighted by the micro-batch's fraction of this batch, as in stock Lightning.
        return total / self.samples if self.sums.loss_is_mean else total

    def _with_count(self, microbatch: Microbatch) -> tuple[Any, Any]:
        """Returns the output, and the loss as a sum and the count that it was a mean over."""
        samples = max(1, microbatch.samples)
        with FormulaTracker(samples, set(map(id, self.module.buffers()))) as tracker:
            output = call_model(self.module.layers, microbatch.input)
            loss = self.module.loss(output, microbatch.target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return output, loss
        if (formula := tracker.formula_of(loss)).degree > 0:
            return output, (loss, samples)
        count = formulas.own_value(formula.mean_over(samples))
        return output, (loss * count, count)
