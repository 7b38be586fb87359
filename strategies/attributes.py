"""Replaces, watches and restores the Python attributes of modules."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from shoal.strategies import compat

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_ABSENT = object()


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


def everything_of(parts: Sequence[nn.Module]) -> list[Any]:
    """Their attributes, and their tables of weights, children and hooks."""
    tables = (t for part in parts for t in (*compat.tables_of(part), *compat.hook_tables(part)))
    return [*attributes_of(parts), *(table for table in tables if isinstance(table, dict))]


def attributes_of(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """The modules' instance dicts and buffers, and the lists, dicts and sets among the former."""
    for module in modules:
        yield (table := vars(module))
        yield from (table[name] for name in ("_buffers",) if type(table[name]) is dict)
        for name, value in table.items():
            if name not in MODULE_INTERNALS and isinstance(value, list | dict | set | deque):
                yield value


class Snapshot:
    """Shallow copies of some containers, such as the instance dicts of modules."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._copies = [(c, dict(c) if isinstance(c, dict) else list(c)) for c in containers]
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
