"""Clips the gradients that a rank holds, by the norm of the whole model's or by value."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn

from shoal.strategies.compat import local_tensor


def squared_norm(grads: Iterable[Any], device: torch.device) -> Tensor:
    dense = [grad.coalesce().values() if grad.is_sparse else local_tensor(grad) for grad in grads]
    return nn.utils.get_total_norm(dense).to(device, torch.float64).square()


def clip_gradients(
    parameters: list[nn.Parameter],
    whole_norm: Callable[[], Tensor],
    clip_val: float = 0.0,
    gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
) -> None:
    """The last two arguments are those of a precision plug-in's method."""
    if clip_val <= 0:
        return
    if gradient_clip_algorithm == GradClipAlgorithmType.NORM:
        norm = whole_norm()
        # With a factor of another type, torch would launch a kernel for each parameter.
        for dtype in dict.fromkeys(p.dtype for p in parameters):
            alike = [p for p in parameters if p.dtype == dtype]
            nn.utils.clip_grads_with_norm_(alike, clip_val, norm.to(dtype.to_real()))
    elif parameters:
        nn.utils.clip_grad_value_(parameters, clip_val)
