"""Deferred initialisation: builds a model without weights, and makes each where it is needed.

The usual method (build on the meta device, then call `reset_parameters`) silently drops whatever
else the constructor did to its weights. Here the constructor's tensor operations are recorded
instead, and those that lead to one tensor are replayed on demand. Every random operation is seeded
from the name of the tensor that it fills, so the values do not depend on what else is built.
"""

import gc
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.model.imports import around_imports
from shoal.strategies.model.init_recorder import (
    LOADS_WEIGHTS,
    CannotReplay,
    OpRecorder,
    dtype_in_files,
)
from shoal.strategies.model.pretrained import mark_pretrained, watching_loads
from shoal.strategies.seeds import preserve_rng_state, reseed

_CPU = torch.device("cpu")
_INIT_ATTR, _READ_ATTR = "_shoal_recipe", "_shoal_reader"


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's parameters and buffers, without its children's, under each of their names."""
    own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**own), *module.named_buffers(**own)]


def _record(factory: Callable[[], nn.Module], recorder: OpRecorder) -> nn.Module:
    try:
        with (
            around_imports(lambda _: compat.without_modes()),
            watching_loads(recorder),
            recorder.watching_threads(),
            recorder.with_truncated_normals(),
            recorder.recording(),
        ):
            model = factory()
    except ShoalError:
        raise
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise recorder.give_up(f"fails on the meta device ({reason})") from error
    recorder.check_generator()
    if recorder.failure:
        raise recorder.give_up(recorder.failure)
    tensors = {name: tensor for name, tensor in named_tensors(model) if tensor.is_meta}
    owners: dict[int, str] = {}
    for name, tensor in tensors.items():
        if (first := owners.setdefault(recorder.describe(tensor).storage, name)) != name:
            raise recorder.give_up(f"makes {name} a view of {first}")
        setattr(tensor, _INIT_ATTR, recorder.recipe(tensor, name))
    _materialize_others(recorder, owners)
    return model


def _materialize_others(recorder: OpRecorder, owners: dict[int, str]) -> None:
    """Computes the tensors that the model keeps outside its parameters and buffers."""
    hider = recorder.hider
    if any(not hasattr(tensor, _INIT_ATTR) for tensor in hider.survivors()):
        gc.collect()
    others = [tensor for tensor in hider.survivors() if not hasattr(tensor, _INIT_ATTR)]
    for number, tensor in enumerate(others):
        storage, name = recorder.describe(tensor).storage, f"plain tensor {number}"
        if (first := owners.setdefault(storage, name)) != name or tensor.grad_fn is not None:
            what = (
                "a tensor that is computed from a weight" if first == name else f"a view of {first}"
            )
            raise recorder.give_up(f"keeps {what}, outside its parameters and buffers")
    _fill(recorder, others)


def _fill(recorder: OpRecorder, tensors: list[Tensor]) -> None:
    recorder.hider.forget()  # `swap_tensors` refuses a tensor that is weakly referenced
    for number, tensor in enumerate(tensors):
        values = recorder.recipe(tensor, f"plain tensor {number}")()
        replace_contents(tensor, like(tensor, values.requires_grad_(tensor.requires_grad)))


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
            setattr(tensor, _READ_ATTR, read) if tensor.is_meta else tensor.copy_(read())


def use_pretrained_weights(module: nn.Module) -> None:
    """Takes the initial weights from `pretrained_weights()`, of the module or else of its parts."""
    if not inspect.isroutine(method := getattr(module, "pretrained_weights", None)):
        for child in module.children():
            use_pretrained_weights(child)
        return
    readers = method()
    if unknown := sorted(readers.keys() - module.state_dict().keys()):
        raise ShoalError(
            f"{type(module).__name__}.pretrained_weights() names {unknown[0]}, which the model "
            "does not have.\nUse the keys of the model's own state_dict()."
        )
    set_initial_weights(module, readers)
    mark_pretrained(module, readers)


def build_deferred(factory: Callable[[], nn.Module], seed: int = 0) -> nn.Module:
    """Returns `factory()` with weights that take no memory until a Shoal strategy needs them.

    Those that a method `pretrained_weights()` names are then read through it.
    """
    use_pretrained_weights(model := record_constructor(factory, seed))
    return model


def record_constructor(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    """Returns `factory()`, with each tensor deferred to what the constructor would make of it.

    A model that cannot be recorded is built eagerly instead, from the same seed, with a warning
    that gives the cause.
    """
    with preserve_rng_state(_CPU):
        reseed(seed, _CPU)
        recorder = OpRecorder(seed)
        try:
            model = _record(factory, recorder)
        except ShoalError:
            raise
        except Exception as error:  # a real fault in the constructor is raised again below
            recorder.give_up(str(error))
        if recorder.failure:
            gc.collect()  # what is left is in a cache or a global, for the next call to find
            with suppress(CannotReplay, RuntimeError):
                _fill(recorder, recorder.hider.survivors())
            reseed(seed, _CPU)
            with watching_loads(None):
                model = factory()
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    sizes = [(p.numel(), p.is_meta) for p in parameters if not nn.parameter.is_lazy(p)]
    if 2 * sum(size for size, is_meta in sizes if not is_meta) > sum(size for size, _ in sizes):
        warnings.warn(
            f"{type(model).__name__} is built whole on every rank, as its constructor "
            f"{recorder.failure or LOADS_WEIGHTS}.",
            ShoalWarning,
            stacklevel=1,
        )
    return model


def stored_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type of the files' values that a deferred tensor is a mere copy of, if it is one."""
    if not is_deferred(tensor) or _READ_ATTR in vars(tensor):
        return None
    return dtype_in_files(vars(tensor)[_INIT_ATTR].args[0])


def materialized_copy(tensor: Tensor) -> Tensor:
    """Returns a new parameter or buffer with `tensor`'s values, which are computed if deferred."""
    make = vars(tensor).get(_READ_ATTR) or vars(tensor).get(_INIT_ATTR)
    if not tensor.is_meta:
        values = tensor.detach().clone()
    elif make is None:
        raise ShoalError(
            "The model has tensors on the meta device, whose values are unknown.\n"
            "Build it on the CPU, or with shoal.strategies.build_deferred(lambda: MyModel())."
        )
    else:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            values = make().to(tensor.dtype)
    return like(tensor, values)


def dtype_of(precision: Precision) -> torch.dtype | None:
    """The type that the precision gives to floating-point weights, if it changes them."""
    probe = nn.Linear(1, 1, device="meta", dtype=torch.float16)
    converted = precision.convert_module(probe).get_parameter("weight").dtype
    return None if converted == torch.float16 else converted


def like(tensor: Tensor, values: Tensor) -> Tensor:
    """Wraps `values` in a parameter if `tensor` is one, with the same `requires_grad`."""
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """What others have set on the tensor, such as a mark for an optimizer's groups."""
    return {key: item for key, item in vars(tensor).items() if key not in (_INIT_ATTR, _READ_ATTR)}


def replace_contents(tensor: Tensor, other: Tensor) -> None:
    """Gives a meta tensor the contents of `other`, so that ties and references stay valid."""
    vars(other).update(own_attributes(tensor))
    torch.utils.swap_tensors(tensor, other)


def is_deferred(tensor: Tensor) -> bool:
    return _INIT_ATTR in vars(tensor)


def materialize_tensor(tensor: Tensor) -> None:
    replace_contents(tensor, materialized_copy(tensor))


def materialize(module: nn.Module) -> nn.Module:
    """Allocates and initialises, in place, the tensors that `build_deferred` left out."""
    for _, tensor in named_tensors(module):
        if tensor.is_meta:
            materialize_tensor(tensor)
    return module
