"""A loss for each row of logits, by any function, without ever holding all the logits.

`linear_cross_entropy` serves a sum of cross-entropies. A preference loss needs each token's own,
and distillation compares the logits of two heads. Here a tile of rows at a time goes through the
heads and the function, and autograd differentiates that tile. Ignored rows are skipped.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import handle_torch_function, has_torch_function

from shoal.strategies.data.batches import IGNORED, even_ranges
from shoal.strategies.model.linear_cross_entropy import add_product, counted_rows, gradient_so_far

_SMALLEST_TILE = 1 << 22  # logits

RowFunction = Callable[..., Tensor]  # from labels (N) and some logits (N, classes) to losses (N)


def row_losses(function: RowFunction, target: Tensor, *logits: Tensor) -> Tensor:
    """Returns `function(target, *logits)`, with 0 where the target is ignored.

    The function must treat the rows apart, and gets logits of at least 32 bits. In a step, logits
    that come straight from a language model's head are never made whole.
    """
    if has_torch_function(tensors := (target, *logits)):  # so that a step records it as one node
        return handle_torch_function(row_losses, tensors, function, *tensors)
    return plain_row_losses(function, target, *logits)


def plain_row_losses(function: RowFunction, target: Tensor, *logits: Tensor) -> Tensor:
    wide = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in logits)
    return function(target, *wide).masked_fill(target == IGNORED, 0)


class Head(NamedTuple):
    """The logits are `F.linear(hidden, weight, bias)`, or without a weight `hidden` itself."""

    hidden: Any
    weight: Any = None
    bias: Any = None


@dataclass(frozen=True, eq=False)
class Options:
    function: RowFunction
    dtypes: Sequence[torch.dtype]  # of each head's products
    dtype: torch.dtype  # of the losses
    counted: Callable[[], int | None]  # this and the next are those of `linear_cross_entropy`
    on_loss: Callable[[], None] | None


class _Tiles:
    """The rows whose targets count, and the heads, in the types that their products take."""

    def __init__(self, options: Options, target: Tensor, tensors: Sequence[Any]) -> None:
        self._function, self.kept = options.function, counted_rows(target, options.counted())
        self._target, self.heads = self.of(target), []
        for at, dtype in zip(range(0, len(tensors), 3), options.dtypes, strict=True):
            parts = self.of(tensors[at]), *tensors[at + 1 : at + 3]
            self.heads.append(Head(*(x if x is None else x.detach().to(dtype) for x in parts)))

    def of(self, rows: Tensor) -> Tensor:
        return rows if self.kept is None else rows[self.kept]

    def spread(self, parts: list[Tensor], rows: int) -> Tensor:
        """Joins the tiles' results, with zeros for the rows that were skipped."""
        joined = torch.cat(parts)
        if self.kept is None:
            return joined
        return joined.new_zeros(rows, *joined.shape[1:]).index_copy_(0, self.kept, joined)

    def __iter__(self) -> Iterator[slice]:
        classes, width = self.heads[0].weight.shape
        most = math.ceil(max(_SMALLEST_TILE / classes, width / 4))
        rows = range(len(self._target))
        return (slice(r.start, r.stop) for r in even_ranges(rows, math.ceil(len(rows) / most) or 1))

    def run(self, tile: slice, scale: Any, needs: Sequence[bool]) -> tuple[Tensor, list[Any]]:
        """The losses, and the gradient of `scale` times those for the logits that it `needs`."""
        logits = [
            (x[tile] if weight is None else F.linear(x[tile], weight, bias)).requires_grad_(need)
            for (x, weight, bias), need in zip(self.heads, needs, strict=True)
        ]
        # Activation checkpointing round the caller must not drop what this graph saves.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            losses = plain_row_losses(self._function, self._target[tile], *logits)
        if not any(needs):
            return losses, [None] * len(needs)
        seed = torch.ones_like(losses) if scale is None else scale[tile].to(losses.dtype)
        wanted = [each for each in logits if each.requires_grad]
        grads = iter(torch.autograd.grad(losses, wanted, seed, materialize_grads=True))
        return losses.detach(), [next(grads) if need else None for need in needs]


def _passes(ctx: Any, tensors: Sequence[Any], scale: Any, needs: Sequence[bool]) -> list[Any]:
    """Returns the losses, and then the gradient of each of the heads' tensors that `needs` one."""
    target, *given = tensors
    tiles, starts = _Tiles(ctx.options, target, given), range(0, len(given), 3)
    scale, losses = None if scale is None else tiles.of(scale), []
    so_far = [gradient_so_far(x) if need else None for x, need in zip(ctx.weights, needs[1::3])]  # noqa: B905
    of_x, of_weight, of_bias = [list[Tensor]() for _ in starts], [*so_far], [0 for _ in starts]
    for tile in tiles:
        own, grads = tiles.run(tile, scale, [any(needs[at : at + 3]) for at in starts])
        losses.append(own.to(ctx.options.dtype))
        for i, ((x, weight, _), grad) in enumerate(zip(tiles.heads, grads, strict=True)):
            if needs[3 * i]:
                of_x[i].append(grad if weight is None else grad.mm(weight))
            if needs[3 * i + 1]:
                of_weight[i] = add_product(of_weight[i], grad.t(), x[tile], given[3 * i + 1].dtype)
            if needs[3 * i + 2]:
                of_bias[i] = of_bias[i] + grad.sum(0).to(given[3 * i + 2].dtype)
        del grads, grad
    found: list[Any] = [tiles.spread(losses, len(target))]
    for i, at in enumerate(starts):
        found.append(tiles.spread(of_x[i], len(target)) if needs[at] else None)
        found.append(of_weight[i] if so_far[i] is None else None)
        found.append(of_bias[i] if needs[at + 2] else None)
    return found


class _Fused(torch.autograd.Function):
    """A row's gradient for its own hidden state only needs scaling, so a frozen head's is found in
    the forward pass. A weight's depends on every row's scale, and makes the logits again."""

    @staticmethod
    def forward(ctx: Any, options: Options, has_grad: bool, *tensors: Any) -> Tensor:
        ctx.options, ctx.weights = options, tensors[2::3]  # checkpointing restores only copies
        needs = [need and has_grad for need in ctx.needs_input_grad[3:]]
        ctx.is_done = options.on_loss is None and not any(needs[1::3] + needs[2::3])
        if options.on_loss is not None:
            losses = tensors[1].new_zeros(len(tensors[0]), dtype=options.dtype)
            ctx.losses = losses.data
        else:
            losses, *ctx.grads = _passes(ctx, tensors, None, [ctx.is_done and n for n in needs])
        ctx.save_for_backward(*tensors)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_done:
            return None, None, None, *(x if x is None else x * scale[:, None] for x in ctx.grads)
        losses, *grads = _passes(ctx, ctx.saved_tensors, scale, ctx.needs_input_grad[3:])
        if ctx.options.on_loss is not None:
            ctx.losses.copy_(losses)
            ctx.options.on_loss()
        return None, None, None, *grads


def fused_row_losses(options: Options, target: Tensor, heads: Sequence[Head]) -> Tensor:
    """`row_losses` of the heads' logits. Their hidden states are (N, width)."""
    tensors = (tensor for head in heads for tensor in head)
    with torch.autocast(target.device.type, enabled=False):
        return _Fused.apply(options, torch.is_grad_enabled(), target, *tensors)
