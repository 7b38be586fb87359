"""Synchronised BatchNorm, with one message in each pass.

The kernels that torch's SyncBatchNorm uses exist only for CUDA. These are the fused kernels of
ordinary BatchNorm, which exist for both devices, called with the communication in between.
"""

from typing import Any

import torch
from torch import Tensor

from shoal.strategies.batchnorm.exchange import Exchange
from shoal.strategies.batchnorm.moments import Moments
from shoal.strategies.errors import ShoalError

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_OFF_CENTRE = 100  # above this ratio of squared mean to variance, float32 sums are too inexact


def _format_of(x: Tensor) -> torch.memory_format:
    last = _CHANNELS_LAST.get(x.dim())
    return last if last and not x.is_contiguous() and x.stride(1) == 1 else torch.contiguous_format


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *(1,) * (like.dim() - 2))


def _local_moments(x: Tensor, like: Tensor) -> Moments:
    # For a bfloat16 input, the type of the running statistics sets the type of the results.
    scratch = [None if x.dtype == like.dtype else torch.zeros_like(like) for _ in range(2)]
    mean, var = torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)
    if x.is_cpu and (mean.square() > _OFF_CENTRE * var).any():  # CUDA's kernel stays accurate
        rest, var = torch.batch_norm_update_stats(x - _per_channel(mean, x), None, None, 0.0)
        mean = mean.double() + rest
    return Moments.of(mean, var, x.numel() // x.shape[1])


def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    return torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        moments: Moments,
        exchange: Exchange,
        is_dummy: bool,
    ) -> Tensor:
        mean, var = moments.mean.to(weight.dtype), moments.var.to(weight.dtype)
        ctx.save_for_backward(x, weight, mean, var, moments.values)
        ctx.eps, ctx.exchange, ctx.is_dummy = eps, exchange, is_dummy
        return torch.zeros_like(x) if is_dummy else _normalize(x, weight, bias, mean, var, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ShoalError(
                "Synchronised BatchNorm has no second derivative.\nLeave out create_graph=True."
            )
        x, weight, mean, var, values = ctx.saved_tensors
        if ctx.is_dummy:
            zeros = torch.zeros_like(weight)
            if ctx.needs_input_grad[0]:
                ctx.exchange.sums(zeros, zeros)
            return torch.zeros_like(x), zeros, zeros.clone(), None, None, None, None

        grad = grad.contiguous(memory_format=_format_of(x))  # or the kernel is ten times slower
        invstd = (var + ctx.eps).rsqrt_()
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, invstd, True, ctx.eps, [False, True, True]
        )
        grad_x = None
        if ctx.needs_input_grad[0]:
            # scale * (grad - mean(grad) - normalised x * mean(grad * normalised x)), in which the
            # last two terms are a BatchNorm of x.
            scale = weight * invstd
            slope, offset = ctx.exchange.sums(grad_weight, grad_bias).mul(scale / -values).to(scale)
            grad_x = _normalize(x, slope, offset, mean, var, ctx.eps)
            grad_x.addcmul_(grad, _per_channel(scale, x))
        return grad_x, grad_weight, grad_bias, None, None, None, None


class SyncKernel:
    """A BatchNorm `Kernel` that normalises with the statistics of all the ranks of `exchange`.

    While `is_dummy` is set, this rank joins the collectives but its input does not count.
    """

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.is_dummy = False

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Moments]:
        x = x.contiguous(memory_format=_format_of(x))
        is_dummy = self.is_dummy or not x.numel()
        if is_dummy:
            own = Moments.of(torch.zeros_like(weight), torch.zeros_like(weight), 0)
        else:
            own = _local_moments(x.detach(), weight)
        moments = self.exchange.moments(own)
        return _Function.apply(x, weight, bias, eps, moments, self.exchange, is_dummy), moments
