"""Losses and metrics as sums with counts, so that batches of any size and padding weigh rightly."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


def check_score(value: Any, name: str = "loss") -> None:
    """Raises unless it is `(sum, count)`, or one number."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    for part in value if is_pair else [value]:
        is_tensor = isinstance(part, Tensor)
        if not (part.numel() == 1 if is_tensor else isinstance(part, int | float)):
            found = f"tensor of shape {tuple(part.shape)}" if is_tensor else type(part).__name__
            raise ShoalError(
                f"The {name} is a {found}, not one number.\n"
                "Return (sum, count of targets), or a scalar that is the mean over the samples."
            )


@dataclass
class MetricSums:
    """Running sums of the loss and the metrics, by name."""

    scores: dict[str, MetricSum] = field(default_factory=dict)

    @classmethod
    def of(
        cls, scores: dict[str, MetricSum], means: Container[str], on_host: Iterator[Tensor]
    ) -> "MetricSums":
        """Takes the value of each tensor in `scores` from `on_host`. The `means` become sums."""
        sums = cls()
        for name, score in scores.items():
            total, count = (float(next(on_host) if isinstance(x, Tensor) else x) for x in score)
            total = total if name not in means else total * count if count else 0.0
            sums.scores[name] = MetricSum(total, count)
        return sums

    def add(self, scores: dict[str, MetricSum]) -> None:
        for name, score in scores.items():
            before = self.scores.get(name, MetricSum(0.0, 0))
            self.scores[name] = MetricSum(
                before.total + score.total, before.targets + score.targets
            )

    @property
    def loss(self) -> MetricSum:
        return self.scores.get("loss", MetricSum(0.0, 0.0))
