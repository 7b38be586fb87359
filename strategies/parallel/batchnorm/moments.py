"""Per-channel batch statistics, in a form that merges exactly over micro-batches and ranks.

Sums of squares would merge too, but lose the variance when the mean is large beside the spread.
Nothing here reads a value back from a device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.strategies.compat import foreach_lerp_


class Running(NamedTuple):
    """A layer's running statistics, and how far this batch moves them."""

    mean: Tensor
    var: Tensor
    momentum: float | Tensor


class Moments(NamedTuple):
    """The mean and variance of each channel, and the number of values behind them."""

    mean: Tensor
    var: Tensor
    values: Tensor  # how many went into each channel; of shape (1,), or one for each
    has_spread: bool = False  # whether the host knows them to be two or more
    is_unbiased: bool = False  # as the kernel gave the variance, since converting takes operations

    @classmethod
    def of(cls, mean: Tensor, var: Tensor, values: int, is_unbiased: bool = False) -> "Moments":
        count = mean.new_full((1,), values, dtype=torch.float64)
        return cls(mean, var, count, values > 1, is_unbiased)

    def packed(self) -> Tensor:
        return torch.cat(self[:3])

    @classmethod
    def merge(cls, rows: Tensor, has_spread: bool, dtype: torch.dtype) -> "Moments":
        """Merges the biased parts of a batch, which may be empty. Overwrites the `packed` rows."""
        channels = rows.shape[1] // 2
        means, variances, counts = rows.split_with_sizes([channels, channels, 1], 1)
        values = counts.sum(0)
        fractions = counts[:, 0] / (values if has_spread else values.clamp(min=1))
        offsets = means - fractions @ means
        variances.addcmul_(offsets, offsets)
        mean, var, _ = (fractions @ rows).to(dtype).split_with_sizes([channels, channels, 1])
        return cls(mean, var, values, has_spread)

    @classmethod
    def side_by_side(cls, layers: Sequence[Sequence["Moments"]]) -> "Moments":
        """Merges each layer's parts, as if all the layers' channels were those of one.

        The parts must agree in `is_unbiased`.
        """
        parts = [part for of_layers in zip(*layers, strict=True) for part in of_layers]
        columns = zip(*((p.mean, p.var, p.values.expand_as(p.mean)) for p in parts), strict=True)
        means, variances, counts = (torch.cat(c).view(len(layers[0]), -1) for c in columns)
        counts = counts.double()
        values = counts.sum(0)
        offsets = means - (mean := (counts * means).sum(0) / values.clamp(min=1))
        squares = (counts - 1 if parts[0].is_unbiased else counts) * variances
        squares.addcmul_(counts * offsets, offsets)
        return cls(mean, squares.sum(0) / (values - 1), values, is_unbiased=True)

    def update(self, running: Sequence[tuple[Tensor, Tensor]], momentum: float | Tensor) -> None:
        """Updates the running mean and variance of each layer that it has channels for.

        The mean is left unchanged if there are no values, and the variance if fewer than two.
        Ranks that differ in `has_spread` do the same arithmetic, and so get the same bits.
        """
        means, variances = zip(*running, strict=True)
        dtype, var = means[0].dtype, self.var
        if not self.is_unbiased:
            var = torch.addcdiv(var, var, self.values - 1, out=torch.empty_like(var, dtype=dtype))
        mean, var = self.mean.to(dtype), var.to(dtype)
        if not self.has_spread:
            mean = mean.where(self.values >= 1, torch.cat(means))
            var = var.where(self.values >= 2, torch.cat(variances))
        buffers, targets = means + variances, [mean, var]
        if len(running) > 1:
            sizes = [len(each) for each in means]
            targets = [*mean.split(sizes), *var.split(sizes)]
        weight = [momentum.to(dtype)] * len(buffers) if isinstance(momentum, Tensor) else momentum
        foreach_lerp_(buffers, targets, weight)
