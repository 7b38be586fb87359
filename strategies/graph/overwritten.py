"""Gives a backward pass the values that a step has written behind autograd's back, as torch does.

autograd saves no copies. After `weight.data.clamp_(...)`, it differentiates an earlier forward
pass with the new values. A recorded node runs later, on a copy of the old ones, so what it saves
of that copy is exchanged for the tensor that the copy *follows*.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.parallel.split.tensor import innermost

_FOLLOWS = "_shoal_follows"  # of a storage


def follow(copy: Tensor, tensor: Tensor) -> None:
    own = innermost(copy)
    setattr(own.untyped_storage(), _FOLLOWS, (innermost(tensor).detach(), own.stride()))


def _followed(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    has_memory = tensor.layout == torch.strided and compat.has_values(tensor)
    return getattr(tensor.untyped_storage(), _FOLLOWS, None) if has_memory else None


def as_before(now: Tensor, before: Tensor) -> Tensor:
    """A weight's earlier values, with a gradient that still goes to the weight."""
    follows = _followed(before) is not None
    is_new = now.requires_grad or (follows and now.is_floating_point())
    result = before + (now - now.detach()) if is_new else before
    if follows:
        follow(result, now)
    return result


def saving_new_values() -> AbstractContextManager[None]:
    pack, unpack = compat.saved_tensors_hooks() or (Tensor.detach, lambda tensor: tensor)

    def exchange(saved: Tensor) -> Any:
        if (found := _followed(saved)) is not None:
            new = found[0].new_empty_strided(found[0].shape, found[1]).copy_(found[0])
            saved = new.as_strided(saved.shape, saved.stride(), saved.storage_offset())
        return pack(saved)

    return torch.autograd.graph.saved_tensors_hooks(exchange, unpack)
