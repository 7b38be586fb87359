"""Replaces, watches and restores the Python attributes of modules."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn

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


def containers_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the lists and dicts among the module's own attributes, with their names."""
    table = vars(module)
    for name in table.keys() - MODULE_INTERNALS:
        if isinstance(table[name], list | dict):
            yield name, table[name]


def is_unchanged(container: Any, copy: Any) -> bool:
    now, then = (each if isinstance(each, list) else each.values() for each in (container, copy))
    return len(now) == len(then) and all(map(operator.is_, now, then))


class Snapshot:
    """Shallow copies of some lists and dicts, such as the instance dicts of modules."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self.copies = [
            (each, each[:] if isinstance(each, list) else dict(each)) for each in containers
        ]

    @classmethod
    def of_modules(cls, modules: Iterable[nn.Module]) -> Self:
        """Of the modules' attributes, and of the contents of those that are lists or dicts."""
        return cls(
            each for m in modules for each in (vars(m), *(own for _, own in containers_of(m)))
        )

    def only(self, container: Any) -> "Snapshot":
        part = Snapshot(())
        part.copies = [entry for entry in self.copies if entry[0] is container]
        return part

    def restore(self) -> None:
        for container, copy in self.copies:
            if not is_unchanged(container, copy):
                container.clear()
                container.update(copy) if isinstance(copy, dict) else container.extend(copy)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Goes back to the snapshot within the block, and undoes whatever that changes."""
        now = Snapshot(container for container, _ in self.copies)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Contents:
    """Tells quickly whether some lists and dicts all still hold the objects that they hold now."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._views = [each if isinstance(each, list) else each.values() for each in containers]
        self._sizes = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

    def are_unchanged(self) -> bool:
        return list(map(len, self._views)) == self._sizes and all(
            map(operator.is_, chain.from_iterable(self._views), self._items)
        )


class AttributeWatch:
    """Finds what passes keep on their module. On leaving, it takes back what was appended."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._contents: Contents | None = None

    def _lists(self) -> dict[tuple[Any, ...], list[Any]]:
        """The lists that are attributes, or items of a dict that is one."""
        found: dict[tuple[Any, ...], Any] = {}
        for name, container in containers_of(self._module):
            items = container.items() if isinstance(container, dict) else ()
            found |= {(name,): container} | {(name, key): item for key, item in items}
        return {path: each for path, each in found.items() if isinstance(each, list)}

    def __enter__(self) -> Self:
        if not self.is_quiet():
            self._values, lists = self._public(), self._lists()
            self._ends = {path: (own, len(own), own[-1:]) for path, own in lists.items()}
            own = [container for _, container in containers_of(self._module)]
            self._contents = Contents([vars(self._module), *own, *lists.values()])
        return self

    def is_quiet(self) -> bool:
        """Whether nothing has been appended or assigned."""
        return self._contents is not None and self._contents.are_unchanged()

    def appended(self) -> dict[tuple[Any, ...], list[Any]]:
        found = {}
        for path, now in self._lists().items():
            then, length, last = self._ends.get(path, (now if path[1:] else None, 0, []))
            if now is then and now[length:] and is_unchanged(now[:length][-1:], last):
                found[path] = now[length:]
        return found

    def _public(self) -> dict[str, Any]:
        """The public attributes, and the items of those that are dicts."""
        found: dict[str, Any] = {}
        for name, value in vars(self._module).items():
            if not name.startswith("_"):
                items = value.items() if isinstance(value, dict) else ()
                found |= {name: value} | {f"{name}[{key!r}]": item for key, item in items}
        return found

    def assigned(self) -> list[str]:
        """The attributes that hold another number than before."""
        return [
            name
            for name, now in self._public().items()
            if now is not self._values.get(name, None if name.endswith("]") else now)
            and (isinstance(now, int | float) or (isinstance(now, Tensor) and not now.dim()))
        ]

    def __exit__(self, *_: object) -> None:
        if not self.is_quiet():
            lists = self._lists()
            for path, items in self.appended().items():
                del lists[path][-len(items) :]

    def extend(self, path: tuple[Any, ...], items: list[Any]) -> None:
        container = getattr(self._module, path[0])
        (container.setdefault(path[1], []) if path[1:] else container).extend(items)
