"""What a trial needs to compare two runs of a block, whose rounding differs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.strategies.graph.examples import random_like

_TOLERANCES = {8: 1e-5, 4: 2e-3, 2: 6e-2}  # by the bytes of the coarsest floating-point type
_CLOSED_GATE = 1e-3


def open_gate(weight: Tensor) -> Tensor:
    """Random values in the place of a weight that is so small that it hides what it multiplies."""
    is_gate = weight.is_floating_point() and weight.numel()
    if is_gate and torch.linalg.vector_norm(weight, math.inf) < _CLOSED_GATE:
        return 0.1 * random_like(weight.shape, weight.dtype, weight.device)
    return weight


def norm_of(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().nan_to_num(0, 0, 0).to(_wide(tensor))))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def tolerance_for(tensors: Sequence[Tensor], is_cast: bool) -> float:
    sizes = [each.element_size() for each in tensors if each.is_floating_point()]
    return _TOLERANCES[2 if is_cast else max(2, min(sizes, default=8))]


def is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if first.shape != second.shape or not (first.is_floating_point() or first.is_complex()):
        return first.shape == second.shape and torch.equal(first, second)
    is_mask = ~(first.abs() < 1e4) & ((first == second) | first.isnan() & second.isnan())
    first, second = first.masked_fill(is_mask, 0), second.masked_fill(is_mask, 0)
    return norm_of(gap := first - second) <= tolerance * norm_of(first) and bool(
        gap.isfinite().all()
    )
