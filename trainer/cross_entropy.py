"""Cross-entropy that needs one tensor of the logits' size, where torch's makes three.

With a large vocabulary those tensors are much of a language model's memory, and on a CPU writing
them is a tenth of its time. torch fills one with zeros only to put one number in each row. Here the
saved probabilities are turned into the gradient where they lie.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # a target that does not count, as in torch


def _surely(conditions: Tensor) -> bool:
    """Whether all hold. A GPU is not asked, since that would wait for it."""
    return conditions.is_cpu and bool(conditions.all())


def _losses(logits: Tensor, probabilities: Tensor, target: Tensor) -> Tensor:
    """Of each row. A target's probability can underflow, and the greatest one cannot."""
    ignored = target == IGNORED
    own = -F.nll_loss(probabilities, target, reduction="none")
    if _surely(ignored | (own > torch.finfo(own.dtype).tiny)):
        return -own.log().masked_fill(ignored, 0)
    below_greatest = logits.amax(1).to(own.dtype) + F.nll_loss(logits, target, reduction="none")
    return (below_greatest - probabilities.amax(1).log()).masked_fill(ignored, 0)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        probabilities = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        ctx.save_for_backward(probabilities, target)
        return _losses(logits, probabilities, target).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        result, target = ctx.saved_tensors
        weights = ((target != IGNORED) * grad)[:, None]
        if not _surely(weights == 1):
            result.mul_(weights)
        return result.scatter_add_(1, target.clamp(min=0)[:, None], -weights), None


def summed_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Of logits (N, classes) and labels (N). It can be differentiated once."""
    with torch.autocast(logits.device.type, enabled=False):  # or nll_loss would copy the logits
        return _Summed.apply(logits, target)
