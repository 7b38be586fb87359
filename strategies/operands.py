"""Reads a call of a torch function: its name, its tensors, and which of them it writes to."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

# Operations that read only the type or the shape of their first argument.
READS_TYPE = frozenset(
    {"dtype", "device", "layout", "is_floating_point", "is_complex", "element_size", "dim", "ndim"}
    | {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "get_device", "__hash__"}
)
READS_SHAPE = frozenset({"shape", "size", "numel", "nelement", "__len__"})
# These hand a tensor's numbers to Python.
READS_VALUES = frozenset(
    {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}
    | {"__format__", "equal", "allclose", "is_nonzero", "__contains__"}
)
_IN_PLACE_OPERATORS = re.compile(
    r"__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__"
)


def op_name(func: Any) -> str:
    """The name of a function, or of the tensor attribute that it reads."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", name) if name == "__get__" else name)


def operands(args: Iterable[Any], kwargs: Any = None) -> list[Tensor]:
    """The tensors among an operation's arguments."""
    found = []
    for item in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, tuple | list):
            found += operands(item)
        elif type(item) is slice:
            found += operands((item.start, item.stop))
    return found


def map_operands(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `function` to the tensors in an operation's arguments, in the order of `operands`."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list) or (isinstance(value, tuple | list) and operands(value)):
        return (list if isinstance(value, list) else tuple)(
            [map_operands(function, item) for item in value]
        )
    if type(value) is slice:
        return slice(*map_operands(function, (value.start, value.stop, value.step)))
    return value


def map_call(function: Callable[[Tensor], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Likewise for a whole call. A dict among its arguments, such as `deepcopy`'s, stays itself."""
    args = map_operands(function, args)
    return args, {key: map_operands(function, item) for key, item in kwargs.items()}


def call_with(func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Calls the function with other tensors in the places of its `operands`."""
    given = iter(tensors)
    args, kwargs = map_call(lambda _: next(given), args, kwargs)
    return func(*args, **kwargs)


def written_by(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an operation changes in place, as its name and arguments show."""
    is_in_place = (
        _IN_PLACE_OPERATORS.fullmatch(name)
        if name.endswith("__")
        else kwargs.get("inplace") or (name.endswith("_") and name != "requires_grad_")
    )
    if is_in_place:
        return operands(args[:1] or list(kwargs.values())[:1])  # `nn.init` passes it by name
    return operands([kwargs["out"]]) if "out" in kwargs else []
