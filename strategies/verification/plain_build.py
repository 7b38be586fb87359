"""Builds the reference model as a script would, so that deferred initialisation is checked too.

A deferred model seeds each draw from its tensor's name, so its random values are not the plain
constructor's. The constructor is therefore run twice. What differs between the two was drawn, and
only that is taken from the deferred model, if it has the same spread.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.model.deferred_init import materialized_copy, record_constructor
from shoal.strategies.model.pretrained import mark_pretrained, pretrained_parameters
from shoal.strategies.seeds import preserve_rng_state, reseed

_CPU = torch.device("cpu")
_ENOUGH = 256  # values, to compare their spread
_PLAIN_VALUES = (int, float, complex, str, bool)


def _is_alike(values: Tensor, drawn: Tensor) -> bool:
    if len(drawn) < _ENOUGH:
        return bool(values.isfinite().all())
    return 0.5 < (values.double().std() / drawn.double().std()).item() < 2


def _take_draws(own: Tensor, other: Tensor, deferred: Tensor) -> None:
    """Rows may be drawn or not, as in an embedding that has been given new tokens."""
    if own.layout != torch.strided or own.is_meta or torch.equal(own, other):
        return
    rows = (own != other).flatten(1).any(1) if own.dim() > 1 else None
    drawn: Any = ... if rows is None or rows.float().mean() > 0.5 else rows
    values = materialized_copy(deferred).detach()[drawn]
    if _is_alike(values.flatten(), own.detach()[drawn].flatten()):
        own.data[drawn] = values


def build_plainly(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    deferred, built = record_constructor(factory, seed), []
    for each in (seed, seed + 1):
        with preserve_rng_state(_CPU):
            reseed(each, _CPU)
            built.append(factory())
    model = built[0]
    for parts in zip(*(each.modules() for each in (*built, deferred)), strict=True):
        for name in list(vars(parts[0])):
            own, other, theirs = (compat.tree_flatten(vars(part).get(name)) for part in parts)
            if own[1] == other[1] == theirs[1]:
                for first, second, third in zip(own[0], other[0], theirs[0], strict=True):
                    if isinstance(first, Tensor):
                        _take_draws(first, second, third)
                    elif isinstance(first, _PLAIN_VALUES) and first != second:
                        vars(parts[0])[name] = vars(parts[2])[name]
    loaded = pretrained_parameters(deferred)  # by which LoRA tells a new head
    mark_pretrained(model, (name for name, p in deferred.named_parameters() if p in loaded))
    return model
