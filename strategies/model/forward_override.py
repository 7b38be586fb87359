"""Replaces modules' `forward`, without changing their classes or names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


class _Override(partial[Any]):
    """It computes what the class's `forward` does."""


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that may compute something else than its class's."""
    return not isinstance(vars(module).get("forward", _Override(print)), _Override)


def override_for_good(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives the module a `forward(module, ...)` that computes what its class's does."""
    vars(module)["forward"] = _Override(forward, module)


class ForwardOverride:
    """A replacement `forward(module, ...)`, which `on` installs for the length of a block.

    A module whose instance already has a `forward` of its own keeps that.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._bound: dict[nn.Module, Any] = {}  # cached: torch.compile recompiles for a new object

    @contextmanager
    def on(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        free = {module for module in modules if "forward" not in vars(module)}
        for module in free:
            vars(module)["forward"] = self._bound.setdefault(
                module, _Override(self._forward, module)
            )
        try:
            yield
        finally:
            for module in free:
                del vars(module)["forward"]
