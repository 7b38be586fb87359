"""Per-channel batch statistics, in a form that merges exactly over micro-batches and ranks.

Sums of squares would merge too, but lose the variance when the mean is large beside the spread.
Nothing here reads a value back from a device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.compat import foreach_lerp_


class Moments(NamedTuple):
    """The mean and variance of each channel, and the number of values behind them."""

    mean: Tensor
    var: Tensor  # biased
    values: Tensor  # how many went into each channel; of shape (1,), or one for each
    has_spread: bool = False  # whether the host knows them to be two or more

    @classmethod
    def of(cls, mean: Tensor, var: Tensor, values: int) -> "Moments":
        return cls(mean, var, mean.new_full((1,), values, dtype=torch.float64), values > 1)

    def packed(self) -> Tensor:
        return torch.cat(self[:3])

    @classmethod
    def merge(cls, rows: Tensor, has_spread: bool) -> "Moments":
        """Merges the parts of a batch, given one `packed` row for each. A part may be empty."""
        channels = rows.shape[1] // 2
        means, variances, counts = rows.split_with_sizes([channels, channels, 1], 1)
        values = counts.sum(0)
        fractions = counts[:, 0] / (values if has_spread else values.clamp(min=1))
        mean = fractions @ means
        offsets = means - mean
        return cls(mean, fractions @ variances.addcmul(offsets, offsets), values, has_spread)

    @classmethod
    def side_by_side(cls, layers: Sequence[Sequence["Moments"]]) -> "Moments":
        """Merges each layer's parts, as if all the layers' channels were those of one."""
        parts = [part for of_layers in zip(*layers, strict=True) for part in of_layers]
        columns = zip(*((p.mean, p.var, p.values.expand_as(p.mean)) for p in parts), strict=True)
        means, variances, counts = (torch.cat(c).view(len(layers[0]), -1) for c in columns)
        values = counts.sum(0)
        fractions = counts / values.clamp(min=1)
        offsets = means - (mean := (fractions * means).sum(0))
        return cls(mean, (fractions * (variances + offsets * offsets)).sum(0), values)

    def update(self, running: Sequence[tuple[Tensor, Tensor]], momentum: float | Tensor) -> None:
        """Updates the running mean and variance of each layer that it has channels for.

        The mean is left unchanged if there are no values, and the variance if fewer than two.
        """
        dtype, degrees = running[0][0].dtype, self.values - 1
        weights: list[Any] = [momentum] * 2
        if not self.has_spread or isinstance(momentum, Tensor):
            weights = [
                ((count > 0).double() * momentum).to(dtype) for count in (self.values, degrees)
            ]
            degrees.clamp_(min=1)
        targets = self.mean, self.var * (self.values / degrees)
        for buffers, target, weight in zip(
            zip(*running, strict=True), targets, weights, strict=True
        ):
            if len(buffers) == 1:
                buffers[0].lerp_(target.to(dtype), weight)
            else:
                sizes = [len(buffer) for buffer in buffers]
                foreach_lerp_(buffers, target.to(dtype).split(sizes), weight.split(sizes))
