"""Cross-entropy that allocates one tensor of the logits' size, where torch's allocates three.

With a large vocabulary those tensors are much of a language model's memory, and on a CPU writing
them takes a tenth of its time. torch fills one with zeros only to set one number in each row. Here
the backward pass turns the saved probabilities into the gradient in place.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.graph.functions import sums_cross_entropy


def _known_true(conditions: Tensor) -> bool:
    """Whether all the conditions are known to hold. False on a GPU, to avoid a host sync."""
    return conditions.is_cpu and bool(conditions.all())


def _losses(logits: Tensor, probabilities: Tensor, target: Tensor) -> Tensor:
    """Returns each row's loss.

    The target's probability can underflow. If it may have, the loss is computed from the logits and
    the row's largest probability, which cannot.
    """
    ignored = target == IGNORED
    of_target = -F.nll_loss(probabilities, target, reduction="none")
    if _known_true(ignored | (of_target > torch.finfo(of_target.dtype).tiny)):
        return -of_target.log().masked_fill(ignored, 0)
    below_greatest = logits.amax(1).to(of_target.dtype) + F.nll_loss(
        logits, target, reduction="none"
    )
    return (below_greatest - probabilities.amax(1).log()).masked_fill(ignored, 0)


class _SummedCrossEntropy(torch.autograd.Function):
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
        if not _known_true(weights == 1):
            result.mul_(weights)
        return result.scatter_add_(1, target.clamp(min=0)[:, None], -weights), None


@sums_cross_entropy
def summed_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Sums the loss of logits (N, classes) and labels (N). Allows only one backward pass."""
    if has_torch_function((logits, target)):  # so that a step records it as one node
        return handle_torch_function(summed_cross_entropy, (logits, target), logits, target)
    with torch.autocast(logits.device.type, enabled=False):  # or nll_loss would copy the logits
        return _SummedCrossEntropy.apply(logits, target)
