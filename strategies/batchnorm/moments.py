"""A batch's per-channel statistics, in a form in which those of its parts merge exactly.

Sums of squares would merge too, but lose the variance when the mean is large beside the spread.
Nothing here reads a value back from a device.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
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
        """Of all the parts together, from one packed row for each. A part may be empty."""
        channels = rows.shape[1] // 2
        means, variances, counts = rows.split_with_sizes([channels, channels, 1], 1)
        values = counts.sum(0)
        shares = counts[:, 0] / values.clamp(min=1)
        mean = shares @ means
        offsets = means - mean
        return cls(mean, shares @ variances.addcmul(offsets, offsets), values)

    def update(self, running_mean: Tensor, running_var: Tensor, momentum: float | Tensor) -> None:
        """No values say nothing of the mean, and one says nothing of the variance."""
        dtype, spare = running_mean.dtype, (self.values - 1).clamp_(min=0)
        unbiased = self.var * (self.values / spare.clamp(min=1))
        running_mean.lerp_(self.mean.to(dtype), (self.values.sign() * momentum).to(dtype))
        running_var.lerp_(unbiased.to(dtype), (spare.sign_() * momentum).to(dtype))
