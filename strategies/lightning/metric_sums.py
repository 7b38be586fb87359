"""Losses and metrics as sums with counts, so that any split of a batch gives the same mean.

Averaging the micro-batches' means would be wrong as soon as they differ in size or in padding.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError


class MetricSum(NamedTuple):
    """A loss or metric summed over some targets, and the number of those targets."""

    total: Any
    targets: Any

    @property
    def mean(self) -> float:
        """NaN if there are no targets, as in torch."""
        return float(self.total) / float(self.targets) if self.targets else math.nan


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


def _added(total: Any, part: Any) -> Any:
    if not isinstance(part, Tensor):
        return total + part
    part = part.detach() if part.requires_grad else part
    part = part.reshape(()) if part.dim() else part
    return total + (part if isinstance(total, Tensor) else part.to(torch.float64))


@dataclass
class MetricSums:
    """Running sums of the loss and the metrics by name, kept in float64 on their device."""

    scores: dict[str, MetricSum] = field(default_factory=dict)

    def add(self, scores: dict[str, MetricSum]) -> None:
        for name, score in scores.items():
            before = self.scores.get(name, MetricSum(0.0, 0))
            self.scores[name] = MetricSum(*map(_added, before, score))

    @property
    def loss(self) -> MetricSum:
        return self.scores.get("loss", MetricSum(0.0, 0.0))

    def on_host(self) -> "MetricSums":
        scores = {name: MetricSum(*map(float, score)) for name, score in self.scores.items()}
        return MetricSums(scores)

    @classmethod
    def merge(cls, all_sums: Iterable["MetricSums"]) -> "MetricSums":
        merged = cls()
        for sums in all_sums:
            merged.add(sums.scores)
        return merged
