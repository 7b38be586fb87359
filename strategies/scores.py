"""Losses and metrics as sums with counts, so that any split of a batch gives the same mean.

Averaging the chunks' means would be wrong as soon as chunks differ in size or in padding.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.batches import Chunk
from shoal.strategies.errors import ShoalError


class Score(NamedTuple):
    """A sum over some targets, and how many they are."""

    total: Any
    targets: Any

    @property
    def mean(self) -> float:
        return float(self.total) / float(self.targets) if self.targets else 0.0


def as_score(value: Any, samples: int, name: str = "loss") -> Score:
    """Reads `(sum, count)`, or a plain scalar as the mean over `samples` samples."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    for part in value if is_pair else [value]:
        is_tensor = isinstance(part, Tensor)
        if not (part.numel() == 1 if is_tensor else isinstance(part, int | float)):
            found = f"tensor of shape {tuple(part.shape)}" if is_tensor else type(part).__name__
            raise ShoalError(
                f"The {name} is a {found}, not one number.\n"
                "Return (sum, count of targets), or a scalar that is the mean over the samples."
            )
    return Score(*value) if is_pair else Score(value * samples, samples)


@dataclass
class Tally:
    """Scores by name, summed in float64 and left on their device."""

    scores: dict[str, Score] = field(default_factory=dict)
    loss_is_mean: bool = False

    def add(self, scores: dict[str, Score]) -> None:
        for name, score in scores.items():
            total, targets = (
                part.detach().reshape(()).to(torch.float64) if isinstance(part, Tensor) else part
                for part in score
            )
            before = self.scores.get(name, Score(0.0, 0))
            self.scores[name] = Score(before.total + total, before.targets + targets)

    @property
    def loss(self) -> Score:
        return self.scores.get("loss", Score(0.0, 0.0))

    def on_host(self) -> "Tally":
        scores = {name: Score(*map(float, score)) for name, score in self.scores.items()}
        return Tally(scores, self.loss_is_mean)

    @classmethod
    def merge(cls, tallies: Iterable["Tally"]) -> "Tally":
        merged = cls()
        for tally in tallies:
            merged.add(tally.scores)
            merged.loss_is_mean |= tally.loss_is_mean
        return merged


class Objective:
    """Scores the chunks of one batch with a module's `loss` and, in evaluation, its `metrics`."""

    def __init__(self, module: Any, training: bool, samples: int) -> None:
        self.module = module
        self.training = training
        self.samples = samples
        self.tally = Tally()

    def score(self, output: Any, chunk: Chunk) -> dict[str, Score]:
        """Adds nothing to the tally, since a recomputation calls it a second time."""
        loss = self.module.loss(output, chunk.target)
        self.tally.loss_is_mean = not isinstance(loss, tuple | list)
        scores = {"loss": as_score(loss, chunk.samples)}
        if not self.training and callable(getattr(self.module, "metrics", None)):
            for name, value in self.module.metrics(output, chunk.target).items():
                scores[name] = as_score(value, chunk.samples, f"metric {name}")
        return scores

    def record(self, scores: dict[str, Score]) -> Tensor:
        """Counts a chunk, and returns the tensor to differentiate.

        That is the plain sum, as the step's count of targets is not known until its last batch.
        A loss given as a mean is weighted by its share of this batch, as stock Lightning would.
        """
        self.tally.add(scores)
        total = torch.as_tensor(scores["loss"].total).reshape(())
        return total / self.samples if self.tally.loss_is_mean else total
