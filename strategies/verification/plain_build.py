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
from shoal.strategies.step.seeds import preserve_rng_state, reseed

_CPU = torch.device("cpu")
_ENOUGH = 256  # values, to compare their spread
_PLAIN_VALUES = (int, float, complex, str, bool)


def _is_alike(values: Tensor, drawn: Tensor) -> bool:
    if len(drawn) < _ENOUGH:
        return bool(values.isfinite().all())
    return 0.5 < (values.double().std() / drawn.double().std()).item() < 2


def _with_draws(own: Any, other: Any, deferred: Any) -> Any:
    if isinstance(own, _PLAIN_VALUES):
        return own if own == other else deferred
    if isinstance(own, Tensor) and own.layout == torch.strided and not own.is_meta:
        is_drawn = own != other
        if is_drawn.any():
            values = materialized_copy(deferred).detach()
            is_drawn |= is_drawn.float().mean() > 0.25  # two draws may be equal by chance
            if _is_alike(values[is_drawn], own.detach()[is_drawn]):
                own.data[is_drawn] = values[is_drawn]
    return own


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
                leaves = list(map(_with_draws, own[0], other[0], theirs[0]))
                if any(new is not old for new, old in zip(leaves, own[0], strict=True)):
                    vars(parts[0])[name] = compat.tree_unflatten(leaves, own[1])
    loaded = pretrained_parameters(deferred)  # by which LoRA tells a new head
    mark_pretrained(model, (name for name, p in deferred.named_parameters() if p in loaded))
    return model
