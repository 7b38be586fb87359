"""SyncBatchNorm's statistics and gradients on the kernels that torch has for it, on CUDA only.

torch's own layer waits for the device to drop the empty ranks, and counts in its input's type or
its buffers', which may have 16 bits. These functions do neither. The kernels' source is in
aten/src/ATen/native/cuda/Normalization.cu and .cuh.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shoal.strategies.parallel.batchnorm.exchange import Exchange
from shoal.strategies.parallel.batchnorm.moments import Moments, Running

# Ranks share 1 / sqrt(variance + eps), which cannot stand for a variance of 0 without an eps.
_MIN_EPS = 1e-20


class Statistics(NamedTuple):
    """The statistics of all the ranks, as the kernels take them."""

    mean: Tensor
    invstd: Tensor
    counts: Tensor  # each rank's values in a channel


def applies(x: Tensor, eps: float) -> bool:
    """Whether the kernels exist and are exact. All ranks get the same answer."""
    return x.is_cuda and eps >= _MIN_EPS


def statistics(
    x: Tensor, dtype: torch.dtype, eps: float, running: Running | None, exchange: Exchange
) -> tuple[Statistics, Moments | None]:
    """Merges the ranks' statistics. Returns their `Moments` too, or else updates `running`."""
    channels = x.shape[1]
    own = x.numel() // channels
    if own:
        mean, invstd = torch.batch_norm_stats(x, eps)
    else:
        mean, invstd = x.new_zeros(channels, dtype=dtype), x.new_ones(channels, dtype=dtype)
    # The merge divides by the count so far. So an empty rank counts too little to matter, not 0.
    count = mean.new_full((1,), own or torch.finfo(dtype).tiny)
    rows = exchange.gather(torch.cat([mean, invstd, count]))
    means, invstds, counts = rows[:, :channels], rows[:, channels:-1], rows[:, -1]

    def merge(new_mean: Tensor, new_var: Tensor, momentum: float) -> Statistics:
        # The first argument is never read. Its size makes the kernel count in 64 bits.
        merged = torch.batch_norm_gather_stats_with_counts(
            count.expand(2**31), means, invstds, new_mean, new_var, momentum, eps, counts
        )
        return Statistics(*merged, counts)

    if (
        running is None
        or isinstance(running.momentum, Tensor)
        or not running.mean.dtype == running.var.dtype == dtype
    ):
        # With a momentum of 1, two tensors that are no longer needed get the mean and variance.
        stats, values = merge(mean, invstd, 1.0), counts.sum(0, keepdim=True)
        var = invstd if own > 1 else invstd.where(values >= 2, 0)
        return stats, Moments(mean, var, values, own > 1, is_unbiased=True)
    if own > 1:
        return merge(running.mean, running.var, running.momentum), None
    # There may be too few values for an update. If there are enough, it has the other ranks' bits.
    mean, var = running.mean.clone(), running.var.clone()
    stats, values = merge(mean, var, running.momentum), counts.sum()
    torch.where(values >= 1, mean, running.mean, out=running.mean)
    torch.where(values >= 2, var, running.var, out=running.var)
    return stats, None


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stats: Statistics, exchange: Exchange | None
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients by input, weight and bias. Without an `exchange`, it leaves out the first."""
    given = grad, x, stats.mean, stats.invstd, weight
    *own, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*given, True, True, True)
    if exchange is None:
        return None, grad_weight, grad_bias
    sums, products = exchange.sums(*own)
    counts = stats.counts.to(torch.int32, memory_format=torch.contiguous_format)
    return torch.batch_norm_backward_elemt(*given, sums, products, counts), grad_weight, grad_bias
