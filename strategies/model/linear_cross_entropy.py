"""A linear layer and the cross-entropy of its output, a tile of rows at a time.

A tile's logits are made, scored, turned into their gradient in place, and used up. So that no
product is computed twice, all of that happens in one pass. In training it is the backward pass,
which knows the loss's scale and may add straight to `weight.grad`. `F.linear_cross_entropy` takes
the forward pass, and so holds a gradient of the weight's size for each micro-batch in flight.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.data.batches import IGNORED, even_ranges

_SMALLEST_TILE = 1 << 23  # logits
_FLOAT32_PARTS = 4  # in which 16-bit logits are widened, to take less memory


class Classes(NamedTuple):
    """The classes of which this rank has the logits, where several ranks share them out."""

    own: range
    size: int  # of the vocabulary
    most: int  # on one rank
    gather: Callable[[Tensor], Tensor]  # gives each rank's column, side by side


@dataclass(frozen=True, eq=False)
class Options:
    dtype: torch.dtype  # of the products
    label_smoothing: float = 0.0
    # Gives the number of targets that count, if the host knows it. The other rows are then skipped.
    counted: Callable[[], int | None] = lambda: None
    # With this, the forward pass gives 0. The backward pass writes the loss there, and calls it.
    on_loss: Callable[[], None] | None = None
    compiled: Callable[..., Tensor] | None = None  # `differentiate`, under `torch.compile`
    classes: Classes | None = None
    # Sums a number over the ranks that have other classes or other rows.
    total: Callable[[Tensor], Tensor] = lambda term: term


def _tiles(rows: int, weight: Tensor, options: Options) -> list[slice]:
    """A tile has half as many values as the weight, so that reading the weight takes little of
    its time."""
    classes = options.classes.most if options.classes else len(weight)
    most = math.ceil(max(_SMALLEST_TILE, classes * weight.shape[1] / 2) / classes)
    parts = even_ranges(range(rows), max(1, math.ceil(rows / most)))
    return [slice(part.start, part.stop) for part in parts]


def counted_rows(target: Tensor, count: int | None) -> Tensor | None:
    """The rows whose targets count, unless all do. `nonzero` would wait for the device."""
    if count is None or count == len(target):
        return None
    return (target == IGNORED).byte().argsort(stable=True)[:count]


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
        self.x, self.target = hidden.flatten(0, -2), target.flatten().long()
        counted, dtype = options.counted(), options.dtype
        self.kept = counted_rows(self.target, counted)
        if self.kept is not None:
            self.x, self.target = self.x[self.kept], self.target[self.kept]
        self._all_count, self._compiled = counted is not None, options.compiled
        self.x, self.weight = self.x.to(dtype), weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self._smoothing, self._classes = options.label_smoothing, options.classes
        self._count = options.classes.size if options.classes else len(weight)

    def _logits(self, tile: slice) -> Tensor:
        return F.linear(self.x[tile], self.weight, self.bias)

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        some = logits.max(1, keepdim=True) if self._classes else None
        if logits.element_size() < 4:
            logs = logits.log_softmax(1, dtype=torch.float32)
        else:
            logs = torch.log_softmax(logits, 1, out=logits)
        if self._classes is None or some is None:
            return logs
        own = some.values - logs.gather(1, some.indices)  # the log of this rank's sum
        return logs.add_(own - self._classes.gather(own).logsumexp(1, keepdim=True))

    def _among_own(self, target: Tensor) -> Tensor:
        """Ignores the other ranks' classes. One that no rank has is left for torch to refuse."""
        if self._classes is None:
            return target
        own, is_class = self._classes.own, (target >= 0) & (target < self._count)
        is_other = is_class & ((target < own.start) | (target >= own.stop))
        return (target - own.start).masked_fill_(is_other | (target == IGNORED), IGNORED)

    def _score(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and the log-probabilities."""
        logs = self._log_probabilities(logits)
        loss = F.nll_loss(logs, self._among_own(target), reduction="sum")
        if self._smoothing:
            sums = logs.sum(1) if self._all_count else logs.sum(1) * (target != IGNORED)
            loss = (1 - self._smoothing) * loss - self._smoothing * sums.sum() / self._count
        return loss, logs

    def loss(self, tile: slice) -> Tensor:
        return self._score(self._logits(tile), self.target[tile])[0]

    def _differentiate(self, logits: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        loss, logs = self._score(logits, target)
        grad, own = logs.exp_(), self._among_own(target)[:, None]
        if self._smoothing:
            grad.sub_(self._smoothing / self._count)
        if not self._all_count:
            scale = torch.where(target[:, None] != IGNORED, scale, 0)
        grad.scatter_add_(1, own.clamp(min=0), (own >= 0).to(grad.dtype) * (self._smoothing - 1))
        if not (scale.is_cpu and not scale.dim() and scale.item() == 1):
            grad.mul_(scale)
        grad is logits or logits.copy_(grad)
        return loss

    def loss_and_gradient(self, tile: slice, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient is of `scale` times the loss. It takes the place of the tile's logits."""
        logits, target = self._logits(tile), self.target[tile]
        if self._compiled is not None and len(logits):
            return self._compiled(logits, target[:, None], scale, self._smoothing), logits
        parts = _FLOAT32_PARTS if logits.element_size() < 4 else 1
        pairs = zip(logits.chunk(parts), target.chunk(parts), strict=True)
        first, *others = (self._differentiate(*pair, scale) for pair in pairs)
        return sum(others, first), logits


def differentiate(logits: Tensor, target: Tensor, scale: Tensor, smoothing: float) -> Tensor:
    """As `_Rows` does it, in a form that a compiler makes one kernel of."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total, classes = wide.logsumexp(1, keepdim=True), logits.shape[1]
    is_target, counts = torch.arange(classes, device=target.device) == target, target != IGNORED
    losses = total - (1 - smoothing) * wide.gather(1, target.where(counts, 0))
    losses = losses - smoothing * wide.mean(1, keepdim=True) if smoothing else losses
    grad = (wide - total).exp() - smoothing / classes - (1 - smoothing) * is_target.to(wide.dtype)
    logits.copy_(grad * torch.where(counts, scale, 0))
    return losses.where(counts, 0).sum()


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """The weight's gradient, if this backward pass may add to it behind autograd's back."""
    if type(weight) is not nn.Parameter:
        return None
    grad = weight.grad if compat.is_whole_backward() else None
    return None if grad is None or grad.is_sparse else grad


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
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
            first, *others = map(rows.loss, _tiles(len(rows.x), weight, ctx.options))
            total += ctx.options.total(sum(others, first))
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        rows = _Rows(hidden, weight, bias, target, ctx.options)
        grad_weight = so_far = gradient_so_far(ctx.weight)
        losses, of_x, of_bias = [], [], []
        scale = ctx.options.total(scale)  # each rank has only a term of it
        for tile in _tiles(len(rows.x), weight, ctx.options):
            loss, grad = rows.loss_and_gradient(tile, scale)
            losses.append(loss)
            of_x += [grad.mm(rows.weight)] if needs_x else []
            of_bias += [grad.sum(0).to(bias.dtype)] if needs_bias else []
            if needs_weight:
                grad_weight = add_product(grad_weight, grad.t(), rows.x[tile], weight.dtype)
            del grad
        if ctx.options.on_loss is not None:
            ctx.total.copy_(ctx.options.total(sum(losses[1:], losses[0])))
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
