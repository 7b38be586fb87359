"""Replaces, watches and restores the Python attributes of modules."""

import functools
import inspect
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import chain
from typing import Any

import torch
from torch import nn

from shoal.strategies import compat

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_ABSENT = object()
_SETTINGS = (bool, int, float, str)


@contextmanager
def replaced_attributes(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each `(owner, name, value)` in the owner's instance dict, within the block."""
    before = []
    for owner, name, value in changes:
        before.append((vars(owner), name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value
    try:
        yield
    finally:
        for table, name, value in reversed(before):
            table.pop(name, None) if value is _ABSENT else table.update({name: value})


@contextmanager
def replaced_class_attribute(owner: type, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def everything_of(parts: Sequence[nn.Module]) -> list[Any]:
    """Their attributes, and their tables of weights, children and hooks."""
    tables = (t for part in parts for t in (*compat.tables_of(part), *compat.hook_tables(part)))
    return [*attributes_of(parts), *(table for table in tables if isinstance(table, dict))]


class _Variables(list[Any]):
    """A list that reads and writes some attributes of classes or of Python modules."""

    def __init__(self, places: list[tuple[Any, str]]) -> None:
        self.places = places

    def __iter__(self) -> Iterator[Any]:
        return (getattr(*place) for place in self.places)

    def extend(self, values: Iterable[Any]) -> None:
        for place, value in zip(self.places, values, strict=True):
            if getattr(*place) is not value:
                setattr(*place, value)


def _is_settings(value: Any) -> bool:
    """Whether it is an object such as a config, which a step may change between two calls."""
    is_foreign = type(value).__module__.startswith(("torch", "lightning", "logging", "builtins"))
    return hasattr(value, "__dict__") and not (is_foreign or callable(value))


@functools.cache
def _variables_of(kind: type) -> _Variables:
    """The numbers and flags that a class's methods read from classes and from globals."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    methods = [item for base in own for item in vars(base).values() if inspect.isfunction(item)]
    names = {name for method in methods for name in method.__code__.co_names if name[:2] != "__"}
    files = [sys.modules[base.__module__] for base in own if base.__module__ in sys.modules]
    named = [vars(file).get(name) for file in files for name in sorted(names)]
    owners = [*own, *files, *(x for x in named if isinstance(x, type) or _is_settings(x))]
    places = [(owner, name) for owner in owners for name in sorted(names & vars(owner).keys())]
    return _Variables([place for place in places if type(getattr(*place, None)) in _SETTINGS])


def attributes_of(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """The containers that hold the modules' attributes and buffers, and the settings they read."""
    for module in modules:
        yield (table := vars(module))
        yield from (table[name] for name in ("_buffers",) if type(table[name]) is dict)
        if (variables := _variables_of(type(module))).places:  # type: ignore[arg-type]
            yield variables
        for value in (table[name] for name in table if name not in MODULE_INTERNALS):
            if isinstance(value, list | dict | set | deque):
                yield value
            elif _is_settings(value) and not isinstance(value, Enum):
                yield vars(value)


class Snapshot:
    """Shallow copies of some containers, such as the instance dicts of modules."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._copies = [(c, dict(c) if isinstance(c, dict) else [*iter(c)]) for c in containers]
        self._views = [c.values() if isinstance(c, dict) else c for c, _ in self._copies]
        self._items = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        """Whether the containers hold the very objects that they held then."""
        items = list(chain.from_iterable(self._views))
        return len(items) == len(self._items) and all(map(operator.is_, items, self._items))

    def restore(self) -> None:
        for container, copy in self._copies if not self.is_current() else ():
            container.clear()
            container.update(copy) if hasattr(container, "update") else container.extend(copy)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Goes back to the snapshot within the block, and undoes whatever that changes."""
        now = Snapshot(container for container, _ in self._copies)
        self.restore()
        try:
            yield
        finally:
            now.restore()


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def replaced_items(changes: Iterable[tuple[Any, Any, Any]]) -> Iterator[None]:
    """Sets each `(table, key, value)` within the block. The keys must exist."""
    before = []
    for table, key, value in changes:
        before.append((table, key, table[key]))
        table[key] = value
    try:
        yield
    finally:
        for table, key, value in reversed(before):
            table[key] = value
