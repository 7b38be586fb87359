"""Synchronised BatchNorm, with one message in each pass.

On CUDA it runs the kernels of `fused.py`. Elsewhere it runs those of ordinary BatchNorm, which
every device has, with the communication in between.
"""

from typing import Any

import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.parallel.batchnorm import fused
from shoal.strategies.parallel.batchnorm.exchange import Exchange
from shoal.strategies.parallel.batchnorm.moments import Moments, Running

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_OFF_CENTRE = 100  # above this ratio of squared mean to variance, float32 sums are too inexact


def _format_of(x: Tensor) -> torch.memory_format:
    last = _CHANNELS_LAST.get(x.dim())
    return last if last and not x.is_contiguous() and x.stride(1) == 1 else torch.contiguous_format


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *(1,) * (like.dim() - 2))


def _local_moments(x: Tensor, like: Tensor) -> Moments:
    # For a bfloat16 input, the type of the running statistics sets the type of the results.
    scratch = [None if x.dtype == like.dtype else torch.empty_like(like) for _ in range(2)]
    mean, var = torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)
    if x.is_cpu and (mean.square() > _OFF_CENTRE * var).any():  # CUDA's kernel stays accurate
        rest, var = torch.batch_norm_update_stats(x - _per_channel(mean, x), None, None, 0.0)
        mean = mean.double() + rest
    return Moments.of(mean, var, x.numel() // x.shape[1])


def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    return torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]


def _normalize_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, var: Tensor, eps: float, mask: list[bool]
) -> Any:
    """The gradients of `_normalize` by input, weight and bias, of which `mask` picks some."""
    unsaved = mean.new_empty(0)  # CUDA's kernel does not take None
    return torch.ops.aten.native_batch_norm_backward.default(
        grad, x, weight, mean, var, unsaved, unsaved, False, eps, mask
    )


def _gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mean: Tensor,
    var: Tensor,
    eps: float,
    exchange: Exchange | None,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients by input, weight and bias. Without an `exchange`, it leaves out the first."""
    saved = weight, mean, var, eps
    _, grad_weight, grad_bias = _normalize_backward(grad, x, *saved, [False, True, True])
    if exchange is None:
        return None, grad_weight, grad_bias
    # scale * (grad - mean(grad) - normalised x * mean(grad * normalised x)), in which the last two
    # terms are a BatchNorm of x. Dividing by the negative count gives both means their sign, and a
    # row of ones. One kernel then multiplies all three by scale, which is weight / deviation.
    sums = exchange.sums(grad_weight, grad_bias, torch.full_like(mean, -(x.numel() // len(mean))))
    terms = sums / sums[2]
    slope, offset, scale = _normalize_backward(terms, terms, *saved, [True, False, False])[0]
    grad_x = _normalize(x, slope, offset, mean, var, eps)
    return grad_x.addcmul_(grad, _per_channel(scale, x)), grad_weight, grad_bias


class _Function(torch.autograd.Function):
    """Normalises with given statistics, and differentiates them as those of all ranks' inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        stats: Moments | fused.Statistics,
        exchange: Exchange,
        is_dummy: bool,
    ) -> Tensor:
        ctx.eps, ctx.exchange, ctx.is_dummy = eps, exchange, is_dummy
        ctx.is_fused = isinstance(stats, fused.Statistics)
        ctx.save_for_backward(x, weight, *(stats if ctx.is_fused else stats[:2]))
        if is_dummy:
            return torch.zeros_like(x)
        normalize = torch.batch_norm_elemt if ctx.is_fused else _normalize
        return normalize(x, weight, bias, stats[0], stats[1], eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ShoalError(
                "Synchronised BatchNorm has no second derivative.\nLeave out create_graph=True."
            )
        x, weight, *stats = ctx.saved_tensors
        exchange = ctx.exchange if ctx.needs_input_grad[0] else None
        if ctx.is_dummy:
            zeros = torch.zeros_like(weight)
            if exchange is not None:
                exchange.sums(*[zeros] * (2 if ctx.is_fused else 3))
            return torch.zeros_like(x), zeros, zeros.clone(), None, None, None, None

        grad = grad.contiguous(memory_format=_format_of(x))  # or the kernel is ten times slower
        if ctx.is_fused:
            grads = fused.gradients(grad, x, weight, fused.Statistics(*stats), exchange)
        else:
            grads = _gradients(grad, x, weight, stats[0], stats[1], ctx.eps, exchange)
        return *grads, None, None, None, None


class SyncKernel:
    """A BatchNorm `Kernel` that normalises with the statistics of all the ranks of `exchange`.

    While `is_dummy` is set, this rank joins the collectives but its input does not count.
    """

    def __init__(self, exchange: Exchange, may_fuse: bool = True) -> None:
        self.exchange = exchange
        self.is_dummy = False
        self._may_fuse = may_fuse

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, running: Running | None
    ) -> tuple[Tensor, Moments | None]:
        x, weight = x.contiguous(memory_format=_format_of(x)), weight.contiguous()
        is_dummy = self.is_dummy or not x.numel()
        stats: Moments | fused.Statistics
        if self._may_fuse and fused.applies(x, eps):
            counted = x.detach()[:0] if is_dummy else x.detach()
            stats, moments = fused.statistics(counted, weight.dtype, eps, running, self.exchange)
        else:
            if is_dummy:
                own = Moments.of(torch.zeros_like(weight), torch.zeros_like(weight), 0)
            else:
                own = _local_moments(x.detach(), weight)
            stats = moments = self.exchange.moments(own, weight.dtype)
        return _Function.apply(x, weight, bias, eps, stats, self.exchange, is_dummy), moments
