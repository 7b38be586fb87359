"""Walks the containers that batches and outputs come in: sequences, mappings, dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]  # the keys and indices that lead to an item
_LEAVES = frozenset({Tensor, int, float, bool, str, type(None)})  # the usual ones, found quickly


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The items of a mapping or a dataclass, and None for anything else."""
    if type(value) in _LEAVES:
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def items_of(value: Any) -> Iterable[Any]:
    return value if isinstance(value, tuple | list) else (fields_of(value) or {}).values()


def rebuilt(like: Any, items: Any) -> Any:
    """A container of the type of `like`, with a list of other items, or a dict of other fields."""
    if isinstance(like, tuple | list):
        return getattr(like, "_make", type(like))(items)
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return items
    result = copy.copy(like)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def is_container(value: Any) -> bool:
    return isinstance(value, tuple | list) or fields_of(value) is not None


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each item of a container. Anything else is returned as it is."""
    if isinstance(value, tuple | list):
        return rebuilt(value, [function(item) for item in value])
    if (fields := fields_of(value)) is None:
        return value
    return rebuilt(value, {key: function(item) for key, item in fields.items()})


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to everything in `value` that is not a container."""
    if isinstance(value, Tensor) or not is_container(value):
        return function(value)
    return map_items(lambda item: map_leaves(function, item), value)


def leaves_of(value: Any) -> list[Any]:
    if type(value) in _LEAVES or not is_container(value):
        return [value]
    return [leaf for item in items_of(value) for leaf in leaves_of(item)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda item: function(item) if isinstance(item, Tensor) else item, value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in items_of(value) for tensor in tensors_in(item)]


def children_of(value: Any) -> dict[Any, Any]:
    return dict(enumerate(value)) if isinstance(value, tuple | list) else fields_of(value) or {}


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields `value` and everything in it, with their paths."""
    yield path, value
    for key, child in children_of(value).items():
        yield from walk(child, (*path, key))


def with_items(value: Any, items: Mapping[Path, Any]) -> Any:
    """Returns `value` with other items at those paths. It copies only the containers on the way."""
    if not items or () in items:
        return items.get((), value)
    within: dict[Any, dict[Path, Any]] = {}
    for path, item in items.items():
        within.setdefault(path[0], {})[path[1:]] = item
    new = {key: with_items(child, within.get(key, {})) for key, child in children_of(value).items()}
    return rebuilt(value, list(new.values()) if isinstance(value, tuple | list) else new)
