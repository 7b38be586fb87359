"""Lazy tensors: they have the shape of the whole batch, and no values until those are needed."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.nodes import Value
from shoal.strategies.rules.placements import Rows


class NeedsValues(ShoalError):
    """An operator cannot be recorded. The recorder forces `values`, or else all the operands."""

    def __init__(self, operation: object, values: Sequence[Value] = ()) -> None:
        self.values = values
        super().__init__(
            f"{operation} needs a tensor's values in code that Shoal cannot see, such as "
            "TorchScript or another thread.\nMake that code a module with weights, or plain Python."
        )


class Aliases:
    """The lazy tensors that share memory: `root`, and the views that were made of it."""

    # One's values, which NumPy has and could write to unseen, and a copy of them.
    in_numpy: tuple[Tensor, Tensor] | None = None

    def __init__(self, root: Value) -> None:
        self.root = root
        self._members: list[weakref.ref[Lazy]] = []

    def add(self, lazy: "Lazy") -> None:
        self._members.append(weakref.ref(lazy))

    def alive(self) -> list["Lazy"]:
        found = (member() for member in self._members)
        return [lazy for lazy in found if type(lazy) is Lazy and lazy.aliases is self]


class Lazy(Tensor):
    """Stands for `value`. A write to it binds it to another value."""

    value: Value
    aliases: Aliases
    # Records an ATen operator. It is set while a step's glue runs.
    record: ClassVar[Callable[[Any, Any, Any], Any] | None] = None
    made: ClassVar[list["weakref.ref[Lazy]"]] = []  # in the present step
    __torch_function__ = compat.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, value: Value, view_of: "Lazy | None" = None) -> Any:
        lazy = compat.wrapper_of(cls, *value.spec)
        lazy.bind(value, None if view_of is None else view_of.aliases)
        cls.made.append(weakref.ref(lazy))
        return lazy

    def __init__(self, *_: Any) -> None:
        pass

    def bind(self, value: Value, aliases: Aliases | None = None) -> None:
        self.value, self.aliases, value.lazy = value, aliases or Aliases(value), weakref.ref(self)
        self.aliases.add(self)

    @property
    def resolved(self) -> Tensor | None:
        """The real tensor that the step goes on with, once this one has been forced.

        Rows of the batch stay lazy, so that what is made of them is made for each micro-batch.
        """
        value = self.value
        return None if value.is_data and type(value.placement) is Rows else value.real

    def become(self, real: Tensor) -> None:
        """Turns into a plain tensor, wherever the step's code has put it."""
        vars(self).pop("value"), vars(self).pop("aliases")
        compat.swap_contents(self, real.detach())
        self.__class__ = Tensor  # type: ignore[assignment]
        if real.retains_grad or real.is_leaf:
            self.grad = real.grad

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if Lazy.record is None:
            raise NeedsValues(op)
        return Lazy.record(op, args, kwargs or {})
