"""Gives modules another `forward` for a while, and leaves their classes and names as they are."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


class ForwardOverride:
    """`forward` takes the module first. One that has been given a forward already keeps that."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._bound: dict[nn.Module, Any] = {}  # torch.compile starts anew for each new object

    @contextmanager
    def on(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        free = {module for module in modules if "forward" not in vars(module)}
        for module in free:
            vars(module)["forward"] = self._bound.setdefault(module, partial(self._forward, module))
        try:
            yield
        finally:
            for module in free:
                del vars(module)["forward"]
