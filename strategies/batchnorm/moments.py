"""Per-channel batch statistics, in a form that merges exactly over micro-batches and ranks.

Sums of squares would merge too, but lose the variance when the mean is large beside the spread.
Nothing here reads a value back from a device.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """The mean and variance of each channel, and the number of values behind them."""

    mean: Tensor
    var: Tensor  # biased
    values: Tensor  # how many went into each channel; of shape (1,)

    @classmethod
    def of(cls, mean: Tensor, var: Tensor, values: int) -> "Moments":
        return cls(mean, var, mean.new_full((1,), values, dtype=torch.float64))

    def packed(self) -> Tensor:
        return torch.cat(self)

    @classmethod
    def merge(cls, rows: Tensor) -> "Moments":
        """Merges the parts of a batch, given one `packed` row for each. A part may be empty."""
        channels = rows.shape[1] // 2
        means, variances, counts = rows.split_with_sizes([channels, channels, 1], 1)
        values = counts.sum(0)
        fractions = counts[:, 0] / values.clamp(min=1)
        mean = fractions @ means
        offsets = means - mean
        return cls(mean, fractions @ variances.addcmul(offsets, offsets), values)

    def update(self, running_mean: Tensor, running_var: Tensor, momentum: float | Tensor) -> None:
        """Updates running statistics in place.

        The mean is left unchanged if there are no values, and the variance if fewer than two.
        """
        dtype, degrees = running_mean.dtype, (self.values - 1).clamp_(min=0)
        unbiased = self.var * (self.values / degrees.clamp(min=1))
        running_mean.lerp_(self.mean.to(dtype), (self.values.sign() * momentum).to(dtype))
        running_var.lerp_(unbiased.to(dtype), (degrees.sign_() * momentum).to(dtype))
