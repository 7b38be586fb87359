"""Lets hooks, and calls of the model outside a step, use the weights of all the stages.

Every rank runs the same hook, and knows of each tensor which ranks hold it. An operation runs on
the ranks that hold all its operands, so an average of the weights costs no message. An operand is
broadcast if no rank has them all, as when a teacher follows a student on another stage; if Python
reads it; or if it meets the activations of a call of the model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import CannotPickle
from shoal.strategies.messages.meeting import meet_for_weight
from shoal.strategies.messages.objects import broadcast_all
from shoal.strategies.operands import READS_VALUES, call_with, op_name, operands, written_by
from shoal.strategies.parallel.gathered import without_gradient
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.stages.absent import Absent, Origin

_ORIGIN = "_shoal_origin"  # of a storage that only some ranks have
_READS_FIRST = frozenset({"type_as", "to", "expand_as", "view_as", "reshape_as"})
_VIEWS = frozenset({"__getitem__", "select", "narrow"})


def _has_memory(tensor: Tensor) -> bool:
    return not isinstance(tensor, Absent) and tensor.layout == torch.strided


class Sharing(TorchFunctionMode):
    """`origins` lists the module's parameters and buffers, by their ids."""

    def __init__(self, origins: Callable[[], Mapping[int, Origin]], mesh: Mesh) -> None:
        super().__init__()
        self._origins, self._mesh = origins, mesh
        self._all = frozenset(range(mesh.size("stage")))
        self._known: Mapping[int, Origin] | None = None
        self._made = WeakIdKeyDictionary()  # the origins of results, which may share a storage
        self._calls: list[ExitStack] = []  # of the modules that are running

    @contextmanager
    def in_hook(self) -> Iterator[None]:
        if self in compat.function_modes():
            yield
            return
        owner, name = compat.TRUNCATED_NORMAL
        fill, self._known = getattr(owner, name), None

        def truncated_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            """It draws until the values are in range, so every rank needs some."""
            values = fill(tensor.new_empty(tensor.shape), *args, **kwargs)
            return torch.no_grad()(tensor.copy_)(values)

        with self, replaced_attributes([(owner, name, truncated_normal)]):
            yield

    def watch_calls_of(self, module: nn.Module) -> None:
        if any(type(hook) is _OutsideSteps for hook in compat.hook_tables(module)[0].values()):
            return
        module.register_forward_pre_hook(_OutsideSteps(self._begin_call), prepend=True)
        module.register_forward_hook(_OutsideSteps(self._end_call), always_call=True)

    def _begin_call(self) -> None:
        self._calls.append(ExitStack())
        self._calls[-1].enter_context(self.in_hook())

    def _end_call(self) -> None:
        self._calls.pop().close()

    def _origin(self, tensor: Tensor) -> Origin | None:
        """None for a tensor that every rank has made for itself, and for a gradient."""
        if isinstance(tensor, Absent):
            return None if tensor.origin.is_gradient else tensor.origin
        self._known = self._origins() if self._known is None else self._known
        marked = _has_memory(tensor) and getattr(tensor.untyped_storage(), _ORIGIN, None)
        return self._known.get(id(tensor)) or self._made.get(tensor) or marked or None

    def _mark(self, result: Tensor, origin: Origin, given: list[Tensor]) -> None:
        if isinstance(result, Absent):
            if not any(result is each for each in given):
                result.origin = replace(origin)
        elif _has_memory(result):
            bases = (x for x in given if compat.storage_id(x) == compat.storage_id(result))
            own = origin if (base := next(bases, None)) is None else self._origin(base)
            setattr(result.untyped_storage(), _ORIGIN, own)
            if not isinstance(result, nn.Parameter):
                self._made[result] = own

    def _on_all(self, tensor: Tensor, origin: Origin, name: str) -> Tensor:
        """A copy on every rank. A rank that holds the tensor may also use it by itself."""
        mesh, is_absent, source = self._mesh, isinstance(tensor, Absent), min(origin.holders)
        place = f"{origin.name} in {name.strip('_')}, of shape {list(tensor.shape)}"
        if not meet_for_weight(mesh.host, place, is_optional=not is_absent):
            return tensor
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=mesh.device)
        if mesh.index("stage") == source:
            copy.copy_(tensor.detach())
        broadcast_all([copy], mesh.neighbour("stage", source), mesh.group("stage"))
        if name in READS_VALUES and not is_absent:  # NumPy may go on to write to it
            return tensor
        return without_gradient(copy.to(tensor.device).data, tensor, origin.name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(func), kwargs or {}
        given = [] if name.startswith("new") or name == "grad" else operands(args, kwargs)
        origins = [self._origin(each) for each in given[: 1 if name in _READS_FIRST else None]]
        split = [own for own in origins if own is not None and own.holders != self._all]
        if not split:
            return func(*args, **kwargs)
        if name.startswith("_foreach") and len(args[0]) > 1:  # each has its own holders
            rows = (
                [[each[i]] if isinstance(each, list | tuple) else each for each in args]
                for i in range(len(args[0]))
            )
            return operands([self.__torch_function__(func, types, row, kwargs) for row in rows])
        sets_data = name == "__set__" and func.__self__.__name__ == "data"
        holders = frozenset.intersection(*(own.holders for own in split))
        if written := given[:1] if sets_data else written_by(name, args, kwargs):
            holders = own.holders if (own := self._origin(written[0])) else self._all
        elif not holders or name in READS_VALUES or (self._calls and len(split) < len(origins)):
            holders = self._all
        used = [
            self._on_all(each, own, name) if own and not holders <= own.holders else each
            for each, own in zip(given, origins + [None] * len(given), strict=False)
        ]
        if sets_data and isinstance(used[0], Absent) and not isinstance(used[1], Absent):
            return None
        if sets_data and isinstance(used[1], Absent) and not isinstance(used[0], Absent):
            used[1].refuse()
        result = call_with(func, args, kwargs, used)
        for each, copy in zip(given, used, strict=True):  # BatchNorm's statistics, for one
            if each is not copy and (compat.version_counter(copy) or name == "batch_norm"):
                each.data.copy_(copy.detach())
        if holders == self._all or written:
            return result
        origin = Origin(split[0].name, holders)
        for each in operands([result]):
            self._mark(each, origin, given)
        is_number = isinstance(result, Tensor) and result.numel() == 1 < given[0].numel()
        return self._on_all(result, origin, name) if is_number and name not in _VIEWS else result


class _OutsideSteps:
    """A module's hook. A step ignores it, and a copy of the module shares it."""

    only_outside_steps = True

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def __call__(self, *_: Any) -> None:
        if not Absent.in_step:
            self._call()

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise CannotPickle

    def __deepcopy__(self, memo: Any) -> "_OutsideSteps":
        return self
