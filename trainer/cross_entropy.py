"""Cross-entropy that needs one tensor of the logits' size, where torch's makes three.

With a large vocabulary those tensors are much of a language model's memory, and on a CPU writing
them is a tenth of its time. torch fills one with zeros only to put one number in each row. Here the
saved log-probabilities are turned into the gradient where they lie.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # a target that does not count, as in torch


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        log_probabilities = logits.log_softmax(1, dtype=dtype)
        ctx.save_for_backward(log_probabilities, target)
        return F.nll_loss(log_probabilities, target, reduction="sum")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        log_probabilities, target = ctx.saved_tensors
        weights = ((target != IGNORED) * grad)[:, None]
        result = log_probabilities.exp_().mul_(weights)
        return result.scatter_add_(1, target.clamp(min=0)[:, None], -weights), None


def summed_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Of logits (N, classes) and labels (N). It can be differentiated once."""
    return _Summed.apply(logits, target)
