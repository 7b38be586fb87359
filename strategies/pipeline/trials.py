"""Trials: layers that can be timed on their own, of which repeats are timed once."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import MODULE_INTERNALS
from shoal.strategies.data.batches import shapes_of
from shoal.strategies.model.deferred_init import named_tensors
from shoal.strategies.model.tape import Tape


@dataclass
class Trial:
    """A layer as a function that can be timed: a tape of its block's call and the glue after it."""

    block: nn.Module
    tape: Tape = field(init=False)
    inputs: dict[int, Tensor] = field(default_factory=dict)  # copies, and the weights themselves
    overwritten: set[int] = field(default_factory=set)  # among the inputs
    outputs: list[int] = field(default_factory=list)  # what later layers use, or the loss
    weights: set[Tensor] = field(default_factory=set)


def _attribute_key(name: str, value: Any) -> Hashable:
    """A hashable key for a module's attribute. Functions and other objects compare by identity."""
    if isinstance(value, Tensor):
        return shapes_of(value)
    if name in ("layer_idx", compat.CALL_OVERRIDE, "forward"):
        return None
    is_plain = isinstance(value, bool | int | float | str | tuple | list | dict | None)
    return repr(value) if is_plain else id(value)


def signature_of(block: nn.Module, arguments: list[Tensor]) -> Hashable:
    """A key that is equal for repeats of a block, so that they are timed once and cost the same."""
    settings = [
        (
            type(part),
            compat.has_forward_hooks(part),
            *(
                (k, _attribute_key(k, v))
                for k, v in vars(part).items()
                if k not in MODULE_INTERNALS
            ),
        )
        for part in block.modules()
    ]
    tensors = [tensor for _, tensor in named_tensors(block)] + arguments
    return tuple(settings), shapes_of(tensors), tuple(t.requires_grad for t in tensors)
