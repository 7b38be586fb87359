"""Under autocast, linear layers that get the same input share one 16-bit copy of it.

torch makes a copy for each, such as for the query, the key and the value, and keeps them all for
the backward pass. Each layer still has a cast of its own in autograd's graph, so the gradients
are summed in float32 as before.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from shoal.strategies import compat

# By the input: its state then, and the memory of its copy, for as long as autograd keeps that.
_copies: Any = WeakTensorKeyDictionary()


class _Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, storage: Any, dtype: torch.dtype) -> Tensor:
        return input.new_empty(0, dtype=dtype).set_(storage, 0, input.shape, input.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None


def as_autocast(input: Tensor) -> Tensor:
    """The input of a linear layer, as autocast would cast it. An unusual one stays as it is."""
    if torch.compiler.is_compiling() or type(input) is not Tensor or input.dtype != torch.float32:
        return input
    kind = input.device.type
    is_usual = not (input.is_nested or input.is_sparse or compat.in_functorch_transform())
    if not (is_usual and torch.is_autocast_enabled(kind) and input.is_contiguous()):
        return input
    dtype = torch.get_autocast_dtype(kind)
    state = dtype, compat.version_counter(input), compat.storage_id(input)
    before, reference = _copies.get(input, (None, None))
    if before == state and (storage := reference()) is not None:
        return _Again.apply(input, storage, dtype)
    copy = input.to(dtype)
    if torch.is_grad_enabled():
        _copies[input] = state, weakref.ref(copy.untyped_storage())
    return copy


def linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return nn.Linear.forward(layer, as_autocast(input))
