"""The part of every strategy that lets any Trainer take it, and then another.

A package such as darts keeps the Trainer's arguments, makes a new Trainer from them to predict,
and pickles them with its model.
"""

from functools import partial
from typing import Any, Self

from lightning.pytorch.strategies import Strategy

from shoal.strategies import packages


class _FromTrainer:
    """A plug-in that a Trainer has set. The next Trainer would refuse it as set twice."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, strategy: Any, owner: type | None = None) -> Any:
        if strategy is None:
            return self
        return vars(strategy).get(self._name) or getattr(Strategy, self._name).fget(strategy)

    def __set__(self, strategy: Any, plugin: Any) -> None:
        vars(strategy)[self._name] = plugin
        if self._name == "accelerator":  # it is set first, and shows the Trainer's package
            packages.adopted(strategy, packages.package_of(plugin))


class AttachedStrategy(Strategy):
    accelerator: Any = _FromTrainer()
    precision_plugin: Any = _FromTrainer()
    checkpoint_io: Any = _FromTrainer()
    anew: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        (strategy := super().__new__(cls)).anew = partial(cls, *args, **kwargs)
        packages.offer_to_old_trainer(strategy)
        return strategy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Once it has run, a copy is a new strategy with the same arguments."""
        return (self.anew, ()) if hasattr(self, "engine") else super().__reduce_ex__(protocol)
