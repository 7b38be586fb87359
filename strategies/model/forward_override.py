"""Replaces modules' `forward`, without changing their classes or names."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from shoal.strategies.attributes import replaced_attributes


class _Override(partial[Any]):
    """It computes what the class's `forward` does."""


class _GivesWay(_Override):
    pass


_NONE = _GivesWay(print)


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that may compute something else than its class's."""
    return not isinstance(vars(module).get("forward", _NONE), _Override)


def override_for_good(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives the module a `forward(module, ...)` that computes what its class's does."""
    vars(module)["forward"] = _Override(forward, module)


class ForwardOverride:
    """A replacement `forward(module, ...)`, which `on` installs for the length of a block.

    A module whose instance already has a `forward` keeps that, unless it is one that `gives_way`.
    """

    def __init__(self, forward: Callable[..., Any], gives_way: bool = False) -> None:
        self._forward, self._kind = forward, _GivesWay if gives_way else _Override
        self._bound: dict[nn.Module, Any] = {}  # cached: torch.compile recompiles for a new object

    def on(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        free = (m for m in modules if isinstance(vars(m).get("forward", _NONE), _GivesWay))
        return replaced_attributes((module, "forward", self._of(module)) for module in free)

    def _of(self, module: nn.Module) -> Any:
        if module not in self._bound:
            self._bound[module] = self._kind(self._forward, module)
        return self._bound[module]
