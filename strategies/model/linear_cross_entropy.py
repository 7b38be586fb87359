"""A linear layer and the cross-entropy of its output, a tile of rows at a time.

A tile's logits are made, scored, turned into their gradient in place, and used up. So that no
product is computed twice, all of that happens in one pass. In training it is the backward pass,
which knows the loss's scale and may add straight to `weight.grad`. `F.linear_cross_entropy` takes
the forward pass, and so holds a gradient of the weight's size for each micro-batch in flight.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.data.batches import IGNORED, even_ranges

_SMALLEST_TILE = 1 << 23  # logits


@dataclass(frozen=True, eq=False)
class Options:
    dtype: torch.dtype  # of the products
    label_smoothing: float = 0.0
    # Gives the number of targets that count, if the host knows it. The other rows are then skipped.
    counted: Callable[[], int | None] = lambda: None
    # With this, the forward pass gives 0. The backward pass writes the loss there, and calls it.
    on_loss: Callable[[], None] | None = None


def _tiles(rows: int, weight: Tensor) -> list[slice]:
    """A tile has half as many values as the weight, so that reading the weight takes little of
    its time."""
    most = math.ceil(max(_SMALLEST_TILE, weight.numel() / 2) / len(weight))
    parts = even_ranges(range(rows), max(1, math.ceil(rows / most)))
    return [slice(part.start, part.stop) for part in parts]


class _Rows:
    """The rows whose targets count, and the layer, in the type that their products take."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        options: Options,
    ) -> None:
        self.x, self.target, self.kept = hidden.flatten(0, -2), target.flatten().long(), None
        counted, dtype = options.counted(), options.dtype
        if counted is not None and counted < len(self.target):
            # `nonzero` would wait for the device.
            self.kept = (self.target == IGNORED).byte().argsort(stable=True)[:counted]
            self.x, self.target = self.x[self.kept], self.target[self.kept]
        self.counts = None if counted is not None else self.target != IGNORED
        self.x, self.weight = self.x.to(dtype), weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self._smoothing = options.label_smoothing

    def _score(self, tile: slice) -> tuple[Tensor, Tensor]:
        """The tile's summed loss, and its log-probabilities."""
        logits = F.linear(self.x[tile], self.weight, self.bias)
        if logits.element_size() < 4:
            logs = logits.log_softmax(1, dtype=torch.float32)
        else:
            logs = torch.log_softmax(logits, 1, out=logits)
        loss = F.nll_loss(logs, self.target[tile], reduction="sum")
        if self._smoothing:
            means = logs.mean(1) if self.counts is None else logs.mean(1) * self.counts[tile]
            loss = (1 - self._smoothing) * loss - self._smoothing * means.sum()
        return loss, logs

    def loss(self, tile: slice) -> Tensor:
        return self._score(tile)[0]

    def loss_and_gradient(self, tile: slice, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient is of `scale` times the loss, with respect to the tile's logits."""
        loss, logs = self._score(tile)
        grad, target = logs.exp_(), self.target[tile, None]
        if self._smoothing:
            grad.sub_(self._smoothing / len(self.weight))
        if self.counts is not None:
            target, scale = target.clamp(min=0), torch.where(self.counts[tile, None], scale, 0)
        grad.scatter_add_(1, target, grad.new_full(target.shape, self._smoothing - 1))
        if not (scale.is_cpu and not scale.dim() and scale.item() == 1):
            grad.mul_(scale)
        return loss, grad.to(self.x.dtype)


def _gradient_so_far(weight: Tensor) -> Tensor | None:
    """The weight's gradient, if this backward pass may add to it behind autograd's back."""
    if type(weight) is not nn.Parameter:
        return None
    grad = weight.grad if compat.is_whole_backward() else None
    return None if grad is None or grad.is_sparse else grad


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return left.mm(right).to(dtype)
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left.mm(right))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hidden, weight, bias, target, ctx.options, dtype = arguments
        ctx.save_for_backward(hidden, weight, bias, target)
        ctx.weight = weight  # checkpointing restores only a copy
        total = hidden.new_zeros((), dtype=dtype)
        ctx.total = total.data
        if ctx.options.on_loss is None:
            rows = _Rows(hidden, weight, bias, target, ctx.options)
            total += sum(map(rows.loss, _tiles(len(rows.x), weight)))
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        rows = _Rows(hidden, weight, bias, target, ctx.options)
        grad_weight = so_far = _gradient_so_far(ctx.weight)
        losses, of_x, of_bias = [], [], []
        for tile in _tiles(len(rows.x), weight):
            loss, grad = rows.loss_and_gradient(tile, scale)
            losses.append(loss)
            of_x += [grad.mm(rows.weight)] if needs_x else []
            of_bias += [grad.sum(0).to(bias.dtype)] if needs_bias else []
            if needs_weight:
                grad_weight = _add_product(grad_weight, grad.t(), rows.x[tile], weight.dtype)
            del grad
        if ctx.options.on_loss is not None:
            ctx.total.copy_(sum(losses[1:], losses[0]))
            ctx.options.on_loss()
        grad_x = None if not needs_x else torch.cat(of_x) if of_x[1:] else of_x[0]
        if grad_x is not None and rows.kept is not None:
            grad_x = grad_x.new_zeros(target.numel(), hidden.shape[-1]).index_copy_(
                0, rows.kept, grad_x
            )
        return (
            None if grad_x is None else grad_x.view(hidden.shape),
            grad_weight if so_far is None else None,
            sum(of_bias[1:], of_bias[0]) if needs_bias else None,
            *[None] * 3,
        )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: Options,
    dtype: torch.dtype,
) -> Tensor:
    """Sums the loss of `F.linear(hidden, weight, bias)` against `target`, as a `dtype`."""
    return _Fused.apply(hidden, weight, bias, target, options, dtype)
