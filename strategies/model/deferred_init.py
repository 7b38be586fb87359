"""Deferred initialisation: builds a model without weights, and makes each where it is needed.

The usual method (build on the meta device, then call `reset_parameters`) silently drops whatever
else the constructor did to its weights. Here the constructor's tensor operations are recorded
instead, and those that lead to one tensor are replayed on demand. Every random operation is seeded
from the name of the tensor that it fills, so the values do not depend on what else is built.
"""

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.compat import TorchDispatchMode, tree_leaves, tree_map
from shoal.strategies.errors import ShoalError
from shoal.strategies.step.seeds import derive_seed, preserve_rng_state, reseed

_CPU = torch.device("cpu")
_INIT_ATTR = "_shoal_recipe"
_LARGEST_CONSTANT = 1 << 16  # elements; anything larger is likely a pretrained weight


class _CannotReplay(Exception):
    """The constructor did something that cannot be recorded, so the model must be built eagerly."""


@dataclass(frozen=True)
class _View:
    """Describes a meta tensor by its storage and layout, which is all that links it to its views.

    That includes `.data`, whose use is not otherwise recorded.
    """

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def open(self, storages: dict[int, torch.UntypedStorage]) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=_CPU)
        return tensor.set_(storages[self.storage], self.offset, self.shape, self.stride)


@dataclass
class _RecordedOp:
    """One ATen operation of the constructor, with the ids of the storages it reads and writes."""

    op: Any
    arguments: tuple[Any, Any]
    made: dict[int, tuple[_View, int]]  # by index among the results: view, bytes of its storage
    inputs: set[int]
    outputs: set[int]
    seed: int | None = None

    def replay(self, storages: dict[int, torch.UntypedStorage]) -> None:
        def restore(item: Any) -> Any:
            if isinstance(item, _View):
                return item.open(storages)
            return _CPU if isinstance(item, torch.device) else item

        args, kwargs = tree_map(restore, self.arguments)
        if self.seed is not None:
            torch.default_generator.manual_seed(self.seed)
        results = tree_leaves(self.op(*args, **kwargs))
        for position, (view, nbytes) in self.made.items():
            result = results[position]
            if (result.stride(), result.storage_offset()) == (view.stride, view.offset):
                storages[view.storage] = result.untyped_storage()
            else:  # the CPU kernel chose another layout than the meta kernel
                storages[view.storage] = torch.UntypedStorage(nbytes)
                view.open(storages).copy_(result)


class _OpRecorder(TorchDispatchMode):
    """Records every operation that creates or changes a meta tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_RecordedOp] = []
        self.storages: dict[int, torch.UntypedStorage] = {}  # held, so that no id is reused
        self.failed = False  # remembered, in case the constructor swallows the exception

    def give_up(self) -> _CannotReplay:
        self.failed = True
        return _CannotReplay()

    def describe(self, item: Any) -> Any:
        if isinstance(item, Tensor) and item.is_meta:
            storage = id(item.untyped_storage())
            if storage not in self.storages:
                raise self.give_up()
            offset = int(item.storage_offset())
            return _View(storage, item.dtype, tuple(item.shape), item.stride(), offset)
        if isinstance(item, torch.Generator):
            raise self.give_up()
        if isinstance(item, Tensor):
            if item.numel() > _LARGEST_CONSTANT:
                raise self.give_up()
            return item.clone()
        return item

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs))
        if not any(_is_meta(item) for item in given):
            return op(*args, **kwargs)
        if op.overloadpacket in (torch.ops.aten.set_, torch.ops.aten.resize_):
            raise self.give_up()
        arguments = tree_map(self.describe, (args, kwargs))
        declared = compat.op_arguments(op)
        named = dict(zip((item.name for item in declared), args, strict=False)) | kwargs
        written = tree_leaves([named.get(item.name) for item in declared if item.is_write])
        if any(isinstance(item, Tensor) and not item.is_meta for item in written):
            raise self.give_up()
        try:
            result = op(*args, **kwargs)
        except Exception as error:  # it needs values, as `.item()` does
            raise self.give_up() from error

        made = {}
        for position, item in enumerate(tree_leaves(result)):
            if _is_meta(item) and id(storage := item.untyped_storage()) not in self.storages:
                self.storages[id(storage)] = storage
                made[position] = (self.describe(item), storage.nbytes())
        inputs = {item.storage for item in tree_leaves(arguments) if isinstance(item, _View)}
        outputs = {view.storage for view, _ in made.values()}
        outputs |= {id(item.untyped_storage()) for item in written if item is not None}
        if outputs:
            self.steps.append(_RecordedOp(op, arguments, made, inputs, outputs))
        return result

    def steps_for(self, view: _View) -> list[_RecordedOp]:
        """The recorded operations that `view`'s values depend on, in order."""
        needed, steps = {view.storage}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed |= step.inputs
                steps.append(step)
        return steps[::-1]


class _HideMetaDevice(TorchFunctionMode):
    """Hides the meta device from the constructor, and tracks the meta tensors that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__self__", None) is Tensor.is_meta:
            return False  # some of `nn.init` does nothing to a meta tensor
        from_data = func in (torch.tensor, torch.as_tensor, torch.asarray)
        if from_data and kwargs.get("device") is None and not any(map(_is_meta, args)):
            kwargs["device"] = _CPU  # on the meta device the given values would be lost
        result = func(*args, **kwargs)
        if isinstance(result, torch.device) and _is_meta(result):  # the model might store it
            raise _CannotReplay
        self.seen += [weakref.ref(item) for item in tree_leaves(result) if _is_meta(item)]
        return result


def _is_meta(item: Any) -> bool:
    return isinstance(item, Tensor | torch.device) and getattr(item, "device", item).type == "meta"


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def _record(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    recorder, hider = _OpRecorder(), _HideMetaDevice()
    untouched = torch.get_rng_state()
    with recorder, torch.device("meta"), hider:
        model = factory()
    if recorder.failed or not torch.equal(untouched, torch.get_rng_state()):
        raise _CannotReplay
    tensors = {name: tensor for name, tensor in named_tensors(model) if tensor.is_meta}
    views = {name: recorder.describe(tensor) for name, tensor in tensors.items()}
    known = {id(tensor) for tensor in tensors.values()}

    def has_unregistered_tensors() -> bool:
        # Tensors that are neither parameters nor buffers would never be materialised.
        return any((t := ref()) is not None and id(t) not in known for ref in hider.seen)

    if has_unregistered_tensors():
        gc.collect()
    if has_unregistered_tensors() or len({view.storage for view in views.values()}) < len(views):
        raise _CannotReplay
    for name, tensor in tensors.items():
        steps = recorder.steps_for(views[name])
        for number, step in enumerate(steps):
            if step.seed is None:
                step.seed = derive_seed(seed, name, number)
        setattr(tensor, _INIT_ATTR, partial(_replay, steps, views[name]))
    return model


def _replay(steps: list[_RecordedOp], view: _View) -> Tensor:
    storages: dict[int, torch.UntypedStorage] = {}
    with torch.random.fork_rng(devices=[]):
        for step in steps:
            step.replay(storages)
    return view.open(storages)


def _read_as(name: str, template: Tensor, read: Callable[[], Tensor]) -> Tensor:
    if (values := read()).shape != template.shape:
        raise ShoalError(
            f"{name} has the shape {list(template.shape)}, and its saved weight "
            f"{list(values.shape)}.\nUse weights that were saved from this model."
        )
    return torch.empty_like(template, dtype=values.dtype, device=_CPU).copy_(values)


@torch.no_grad()
def set_initial_weights(model: nn.Module, readers: Mapping[str, Callable[[], Tensor]]) -> None:
    """Sets the initial values of state-dict entries, each from its function in `readers`.

    For a deferred tensor, the function is called only if the tensor is materialised.
    """
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in readers:
            read = partial(_read_as, name, torch.empty_like(tensor, device="meta"), readers[name])
            setattr(tensor, _INIT_ATTR, read) if tensor.is_meta else tensor.copy_(read())


def build_deferred(factory: Callable[[], nn.Module], seed: int = 0) -> nn.Module:
    """Returns `factory()` with weights that take no memory until a Shoal strategy needs them.

    A model that cannot be recorded (it loads pretrained weights, reads its own values, or keeps
    tensors outside its parameters and buffers) is built eagerly instead, from the same seed.
    """
    with preserve_rng_state(_CPU):
        try:
            reseed(seed, _CPU)
            return _record(factory, seed)
        except Exception:  # a real fault in the constructor is raised again below
            pass
        reseed(seed, _CPU)
        return factory()


def materialized_copy(tensor: Tensor) -> Tensor:
    """Returns a new parameter or buffer with `tensor`'s values, which are computed if deferred."""
    if not tensor.is_meta:
        values = tensor.detach().clone()
    elif not hasattr(tensor, _INIT_ATTR):
        raise ShoalError(
            "The model has tensors on the meta device, whose values are unknown.\n"
            "Build it on the CPU, or with shoal.strategies.build_deferred(lambda: MyModel())."
        )
    else:
        with torch.no_grad():
            values = getattr(tensor, _INIT_ATTR)().to(tensor.dtype)
    return like(tensor, values)


def like(tensor: Tensor, values: Tensor) -> Tensor:
    """Wraps `values` in a parameter if `tensor` is one, with the same `requires_grad`."""
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


def replace_contents(tensor: Tensor, other: Tensor) -> None:
    """Gives `tensor` the contents of `other` in place, so that ties and references stay valid."""
    if tensor.is_meta:
        vars(other).update({key: item for key, item in vars(tensor).items() if key != _INIT_ATTR})
        torch.utils.swap_tensors(tensor, other)
    else:
        tensor.data = other.data


def materialize(module: nn.Module) -> nn.Module:
    """Allocates and initialises, in place, the tensors that `build_deferred` left out."""
    for _, tensor in named_tensors(module):
        if tensor.is_meta:
            replace_contents(tensor, materialized_copy(tensor))
    return module
