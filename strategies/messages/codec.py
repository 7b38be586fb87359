"""Turns Python values into bytes for another rank, and back. Unlike a pickle, they run no code.

A message is the length of a JSON text, that text, and then the raw memory of its tensors. JSON's
own scalars stand for themselves, and any other value is a list that starts with a tag.

`loads` imports nothing, and calls no constructor or `__setstate__` that a message names. An object
comes back as an empty instance of a class that is loaded already, with its items and attributes
put in. A message cannot refer to a function.
"""

import functools
import json
import struct
import sys
import sysconfig
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path, PosixPath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError

_LENGTH = struct.Struct("<Q")
_SCALARS = frozenset({type(None), bool, int, float, str})
# The types that are made again from their text.
_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    **{kind: kind for kind in (complex, Decimal, torch.device)},
    **{kind: kind.fromisoformat for kind in (date, datetime)},
    PosixPath: Path,
}
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS: dict[str, Any] = {
    str(each): each
    for each in (
        *(value for value in vars(torch).values() if type(value) in _CONSTANT_TYPES),
        *(..., bool, int, float, list, dict, set),
    )
}
_TEXT_TYPES = {kind.__name__: kind for kind in _FROM_TEXT}
_IMMUTABLE = (tuple, frozenset, str, int, float)
_MAPPINGS = (OrderedDict, defaultdict, dict)
_SEQUENCES: dict[type, Any] = {list: list.extend, deque: deque.extend, set: set.update}
_ERRORS = (MemoryError, Exception)
_BASES = (*_IMMUTABLE, *_MAPPINGS, *_SEQUENCES, *_ERRORS, SimpleNamespace, object)


class Unsendable(ShoalError):
    """A value has a part that is more than data."""

    def __init__(self, what: str) -> None:
        self.what = what
        super().__init__(
            f"{what} cannot be sent to another rank, since ranks exchange only data.\n"
            "Use tensors, arrays, numbers and texts, in containers or dataclasses."
        )


def _is_only_data(kind: type) -> bool:
    """Whether an instance with forged attributes is harmless.

    A finalizer or a call could act on them. So could a library's container that is no record, as
    a `shelve.Shelf` unpickles what it is asked for.
    """
    if any({"__del__", "__call__"} & vars(base).keys() for base in kind.__mro__):
        return False
    if is_dataclass(kind) or issubclass(kind, (*_IMMUTABLE, *_MAPPINGS, *_SEQUENCES, UserDict)):
        return True
    file = vars(sys.modules[kind.__module__]).get("__file__") or ""
    is_library = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    lookups = {"__getattr__", "__getitem__", "__iter__"}
    return not (is_library and any(lookups & vars(base).keys() for base in kind.__mro__))


@functools.cache
def _class_named(name: str) -> tuple[Any, Any]:
    """Finds "module:qualname" without importing. Returns the class, and the base that makes it."""
    module, _, path = name.partition(":")
    kind: Any = sys.modules.get(module)
    for part in path.split("."):
        kind = None if kind is None else vars(kind).get(part)
    if not isinstance(kind, type):
        raise Unsendable(f"{path}, which is not defined at the top of a module that is imported,")
    if issubclass(kind, Enum):
        return kind, Enum
    if kind is torch.Size or module == "torch.return_types":
        return kind, torch.Size
    base: Any = next(each for each in kind.__mro__ if each in _BASES)
    if not _is_only_data(kind):
        raise Unsendable(f"A {path}")
    try:
        base.__new__(kind)
    except TypeError:  # it has state in C
        raise Unsendable(f"A {path}") from None
    return kind, base


@functools.cache
def _name_of(kind: type) -> tuple[str, Any]:
    found, base = _class_named(name := f"{kind.__module__}:{kind.__qualname__}")
    if found is not kind:
        raise Unsendable(f"{kind.__qualname__}, whose name has been given to another class,")
    return name, base


def _memory_of(tensor: Tensor) -> Any:
    """A contiguous tensor's bytes, as an array that shares them."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # it holds them, so that no id is used again

    def nodes(self, values: Iterable[Any]) -> list[Any]:
        return [each if type(each) in _SCALARS else self.node(each) for each in values]

    def node(self, value: Any) -> Any:
        if (kind := type(value)) is tuple:
            return ["tuple", *self.nodes(value)]
        if kind in _CONSTANT_TYPES or value is ...:
            return ["constant", str(value)]
        if (seen := self._seen.get(id(value))) is not None:
            return ["again", seen[0]]
        self._seen[id(value)] = len(self._seen), value
        if kind is list:
            return ["list", *self.nodes(value)]
        if kind is dict:
            return ["dict", self.nodes(value), self.nodes(value.values())]
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if kind in _FROM_TEXT:
            return ["text", kind.__name__, str(value)]
        if kind in (bytes, bytearray):
            return ["bytes", self._add(value)]
        if kind in (slice, range):
            return [kind.__name__, *self.nodes((value.start, value.stop, value.step))]
        return self._callable(value) if callable(value) else self._object(value)

    def _add(self, memory: Any) -> int:
        self.buffers.append(memory)
        return len(memory)

    def _callable(self, value: Any) -> list[Any]:
        if isinstance(value, type) and _CONSTANTS.get(str(value)) is value:
            return ["type", str(value)]
        raise Unsendable(f"The callable {getattr(value, '__name__', type(value).__name__)}")

    def _tensor(self, tensor: Tensor) -> list[Any]:
        if tensor.layout == torch.sparse_coo:
            whole = tensor.detach().coalesce()
            return ["sparse", *self.nodes((whole.indices(), whole.values())), list(whole.shape)]
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unsendable("A nested, quantized or compressed sparse tensor")
        order, values = list(range(tensor.dim())), tensor.detach()
        if not tensor.is_contiguous():  # channels-last stays channels-last
            order.sort(key=lambda dim: -tensor.stride()[dim])
            values = values.permute(order).contiguous()
        try:
            memory = (
                b"" if tensor.is_meta else _memory_of(values.resolve_conj().resolve_neg().cpu())
            )
        except RuntimeError as error:  # a subclass that has no memory of its own
            raise Unsendable(f"A {type(tensor).__name__} tensor") from error
        size = self._add(memory)
        return ["tensor", str(tensor.dtype), list(tensor.shape), order, tensor.device.type, size]

    def _array(self, array: Any) -> list[Any]:
        if array.dtype.names:
            raise Unsendable("A structured array")
        if array.dtype.hasobject:
            return ["objects", self.nodes(array.flat), list(array.shape)]
        shape = list(array.shape) if isinstance(array, np.ndarray) else None
        return ["array", array.dtype.str, shape, self._add(array.tobytes())]

    def _object(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        name, base = _name_of(kind)
        if base is Enum:
            return ["object", name, self.nodes([value.value]), {}]
        items: Any = ()
        if base in (str, int, float):
            items = base.__getnewargs__(value)
        elif base in _MAPPINGS:
            items = [part for pair in base.items(value) for part in pair]
            items += [value.default_factory] if base is defaultdict else []
        elif base in _ERRORS:
            items = value.args
        elif base not in (object, SimpleNamespace):
            items = base.__iter__(value)
        # A class's own `__getstate__` may need its `__setstate__`, which is never called.
        owner: Any = object if hasattr(kind, "__setstate__") else kind
        state = owner.__getstate__(value)
        state = (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}
        items = self.nodes(items)
        return ["object", name, items, dict(zip(state, self.nodes(state.values()), strict=True))]


class _Reader:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._seen: list[Any] = []

    def values(self, nodes: Iterable[Any]) -> list[Any]:
        return [self.value(each) if type(each) is list else each for each in nodes]

    def value(self, node: list[Any]) -> Any:
        tag, *rest = node
        if tag == "constant":
            return _CONSTANTS[rest[0]]
        if tag == "again":
            return self._seen[rest[0]]
        if tag == "tuple":
            return tuple(self.values(rest))
        self._seen.append(None)
        index = len(self._seen) - 1
        if tag == "object":
            return self._object(index, *rest)
        if tag == "list":  # it is known before its items, which may refer to it
            self._seen[index] = []
            self._seen[index] += self.values(rest)
        elif tag == "dict":
            self._seen[index] = {}
            self._seen[index].update(zip(*map(self.values, rest), strict=True))
        else:
            self._seen[index] = self._leaf(node)
        return self._seen[index]

    def _take(self, size: int) -> memoryview:
        taken, self._memory = self._memory[:size], self._memory[size:]
        return taken

    def _leaf(self, node: list[Any]) -> Any:
        match node:
            case ["tensor", dtype, shape, order, device, size]:
                place = "meta" if device == "meta" else "cpu"
                tensor = torch.empty_permuted(shape, order, dtype=_CONSTANTS[dtype], device=place)
                if device != "meta":
                    _memory_of(tensor).data[:] = self._take(size)
                return tensor if device == place else tensor.to(device)
            case ["bytes", size]:
                return bytes(self._take(size))
            case ["type", name]:
                return _CONSTANTS[name]
            case ["text", name, text]:
                return _FROM_TEXT[_TEXT_TYPES[name]](text)
            case ["slice" | "range" as kind, *limits]:
                return (slice if kind == "slice" else range)(*self.values(limits))
            case ["array", dtype, shape, size]:  # numpy reads no objects from a buffer
                array = np.frombuffer(self._take(size), dtype).copy()
                return array[0] if shape is None else array.reshape(shape)
            case ["objects", items, shape]:
                return np.fromiter(self.values(items), object).reshape(shape)
            case ["sparse", indices, values, shape]:
                indices, values = self.values((indices, values))
                return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        raise ValueError(f"it has the tag {node[0]!r}")

    def _object(self, index: int, name: str, items: list[Any], state: dict[str, Any]) -> Any:
        kind, base = _class_named(name)
        if base in (Enum, torch.Size, *_IMMUTABLE):
            parts = self.values(items)
            given = parts[0] if base in (Enum, str, int, float) else parts
            made = base.__new__(kind, given) if base in _IMMUTABLE else kind(given)
            self._seen[index] = made
        else:
            made = self._seen[index] = base.__new__(kind)
            parts = self.values(items)
            if base is defaultdict:
                made.default_factory = parts.pop()
            if base in _MAPPINGS:
                for key, item in zip(parts[::2], parts[1::2], strict=True):
                    base.__setitem__(made, key, item)
            elif base in _SEQUENCES:
                _SEQUENCES[base](made, parts)
            elif base in _ERRORS:
                made.args = parts
        for key, item in zip(state, self.values(state.values()), strict=True):
            if isinstance(slot := getattr(kind, key, None), MemberDescriptorType):
                slot.__set__(made, item)
            else:
                vars(made)[key] = item
        return made


_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dumps(value: Any) -> bytes:
    """Raises `Unsendable`.

    A tensor arrives without its gradient, on the receiver's current device of the same type.
    """
    writer = _Writer()
    text = _to_json(writer.nodes([value])).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *writer.buffers])


def loads(data: Any) -> Any:
    """Reads what `dumps` gave."""
    memory = memoryview(data)
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(memory)[0]
        nodes = json.loads(str(memory[_LENGTH.size : end], "ascii"))
        return _Reader(memory[end:]).values(nodes)[0]
    except ShoalError:
        raise
    except (ValueError, LookupError, TypeError, struct.error) as error:
        raise ShoalError(
            f"A message from another rank cannot be read: {error}.\n"
            "Check that all ranks run the same Shoal, and that nothing else uses their ports."
        ) from error
