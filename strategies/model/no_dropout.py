"""Turns off dropout and stochastic depth, whose masks depend on how a batch is cut."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies.attributes import replaced_attributes

_DROPS = re.compile(r"drop|stochastic_?depth", re.IGNORECASE)
_RATES = ("p", "prob", "rate")  # in a module whose class says that it drops
_FUNCTIONS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)


def _identity(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input


def _rates(module: nn.Module) -> Iterator[tuple[Any, str, float]]:
    for part in module.modules():
        drops = _DROPS.search(type(part).__name__)
        for owner in (part, vars(part).get("config")):
            for name, value in getattr(owner, "__dict__", {}).items():
                is_rate = _DROPS.search(name) or (drops and name in _RATES)
                if is_rate and isinstance(value, float) and 0 < value < 1:
                    yield owner, name, 0.0


def without_dropout(module: nn.Module) -> AbstractContextManager[None]:
    """Sets the rates that the modules and their configs hold to 0, and skips torch's functions."""
    return replaced_attributes([*_rates(module), *((F, name, _identity) for name in _FUNCTIONS)])
