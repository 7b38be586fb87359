"""Hands what a step has done to its lazy batch on to the real one, which later hooks are given."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

from shoal.strategies import compat
from shoal.strategies.containers import children_of, walk
from shoal.strategies.graph.lazy import Lazy


def _members(container: Any) -> list[tuple[Any, int]]:
    items = vars(container) if _has_attributes(container) else children_of(container)
    return [(key, id(item)) for key, item in items.items()]


def _has_attributes(container: Any) -> bool:
    return is_dataclass(container) and hasattr(container, "__dict__")


@contextmanager
def handing_on_changes(batch: Any, lazy_batch: Any) -> Iterator[None]:
    """Wraps a step, at whose end the lazy tensors become real ones."""
    pairs = [(a, b) for (_, a), (_, b) in zip(walk(batch), walk(lazy_batch), strict=True)]
    tensors = [(own, lazy) for own, lazy in pairs if type(lazy) is Lazy]
    copies = [(own, lazy, _members(lazy)) for own, lazy in pairs if own is not lazy]
    yield
    for own, changed in (each[:2] for each in copies if _members(each[1]) != each[2]):
        if isinstance(own, list):
            own[:] = changed
        elif isinstance(own, MutableMapping):
            own.clear()
            own.update(changed)
        elif _has_attributes(own):
            vars(own).update(vars(changed))
    for own, changed in tensors:
        if compat.storage_id(own) != compat.storage_id(changed):  # it was written to in place
            own.data = changed
