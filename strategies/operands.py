"""Tools to watch the glue: the code of a step outside the model's blocks, such as masks and loss.

A torch function mode sees every tensor operation, at a few microseconds each. The modes here are
suspended while a block runs, so they see only the glue.
"""

import functools
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat

T = TypeVar("T")

# Operations that read only the type or the shape of their first argument.
READS_TYPE = frozenset(
    {"dtype", "device", "layout", "is_floating_point", "is_complex", "element_size", "dim", "ndim"}
    | {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "get_device", "__hash__"}
)
READS_SHAPE = frozenset({"shape", "size", "numel", "nelement", "__len__"})
_IN_PLACE_OPERATORS = re.compile(r"__(setitem|i(add|sub|mul|truediv|floordiv|pow|and|or|xor))__")
_RANDOM = re.compile(
    r"dropout|^rand|^normal|bernoulli|multinomial|poisson|binomial|gumbel|rrelu|attention"
    r"|^(uniform|exponential|geometric|cauchy|log_normal)_|_standard_gamma|_sample_dirichlet"
)


class GlueMode(TorchFunctionMode):
    """A function mode that `outside_glue` suspends. Subclasses write `on_op`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on_op(op_name(func), func, args, kwargs or {})

    def on_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class outside_glue:
    """Suspends the function modes of that type. It is a class, as a generator would be slower."""

    __slots__ = ("_modes", "_suspended")

    def __init__(self, suspended: type = GlueMode) -> None:
        self._suspended = suspended

    def __enter__(self) -> None:
        self._modes = modes = compat.take_function_modes()
        compat.push_function_modes([m for m in modes if not isinstance(m, self._suspended)])

    def __exit__(self, *_: object) -> None:
        compat.take_function_modes()
        compat.push_function_modes(self._modes)


def op_name(func: Any) -> str:
    """The name of a function, or of the tensor attribute that it reads."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", name) if name == "__get__" else name)


@functools.cache
def is_random(name: str) -> bool:
    return _RANDOM.search(name) is not None


def operands(args: Iterable[Any], kwargs: Any = None) -> list[Tensor]:
    """The tensors among an operation's arguments."""
    found = []
    for item in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, tuple | list):
            found += operands(item)
        elif isinstance(item, slice):
            found += operands((item.start, item.stop))
    return found


def map_operands(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `function` to the tensors in an operation's `args` or `kwargs`."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_operands(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_operands(function, item) for item in value)
    return value


def written_by(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an operation changes in place."""
    is_in_place = (
        _IN_PLACE_OPERATORS.fullmatch(name)
        if name.endswith("__")
        else kwargs.get("inplace") or (name.endswith("_") and name != "requires_grad_")
    )
    return operands(args[:1] if is_in_place else [kwargs.get("out")])


class TensorMap(Generic[T]):
    """Maps tensors, by identity, to values. It does not keep the tensors alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), value

    def get(self, tensor: object) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def discard(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def items(self) -> list[tuple[Tensor, T]]:
        """The entries whose tensors are still alive."""
        entries = list(self._entries.values())
        return [(tensor, value) for ref, value in entries if (tensor := ref()) is not None]
