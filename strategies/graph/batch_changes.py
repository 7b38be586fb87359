"""Hands what a step has done to its lazy batch on to the real one, which later hooks are given."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from shoal.strategies import compat
from shoal.strategies.containers import fields_of, walk
from shoal.strategies.graph.lazy import Lazy


@contextmanager
def handing_on_changes(batch: Any, lazy_batch: Any) -> Iterator[None]:
    """Wraps a step, at whose end the lazy tensors become real ones."""
    pairs = [(a, b) for (_, a), (_, b) in zip(walk(batch), walk(lazy_batch), strict=True)]
    tensors = [(own, lazy) for own, lazy in pairs if type(lazy) is Lazy]
    yield
    for own, changed in (pair for pair in pairs if pair[0] is not pair[1]):
        if isinstance(own, list):
            own[:] = changed
        elif isinstance(own, MutableMapping):
            own.clear()
            own.update(changed)
        elif fields_of(own) is not None and hasattr(own, "__dict__"):
            vars(own).update(vars(changed))
    for own, changed in tensors:
        if compat.storage_id(own) != compat.storage_id(changed):  # it was written to in place
            own.data = changed
