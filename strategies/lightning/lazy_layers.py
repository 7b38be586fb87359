"""Gives lazy layers their sizes at set-up, where a strategy needs them, from the first batch.

Their weights are drawn again at their first call, which is where one process draws them.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from shoal.strategies.containers import map_tensors
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import materialize, own_tensors


class _AllSized(Exception):
    pass


class _DrawOnce:
    """A hook before a layer's first call. Loading a state takes it off."""

    draws_weights = True

    def __init__(self, layer: nn.Module) -> None:
        self._handle = layer.register_forward_pre_hook(self)
        layer.register_load_state_dict_pre_hook(partial(_cancel, self._handle))

    def __call__(self, layer: Any, _: Any) -> None:
        self._handle.remove()
        layer.reset_parameters()


def _cancel(handle: Any, layer: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    if any(key.startswith(prefix) for key in state):
        handle.remove()


def _is_lazy(layer: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(tensor) for _, tensor in own_tensors(layer))


@torch.no_grad()
def size_lazy_layers(module: LightningModule, run_step: Callable[[LightningModule], Any]) -> None:
    """`run_step` gets a copy of the module. Each lazy layer is called as its copy is."""
    lazy = {name: layer for name, layer in module.named_modules() if _is_lazy(layer)}
    if not lazy:
        return
    dtypes = {layer: own_tensors(layer)[0][1].dtype for layer in lazy.values()}

    def call(layer: nn.Module, _: nn.Module, *arguments: Any) -> None:
        args, kwargs = map_tensors(
            lambda x: x.to(dtypes[layer]) if x.is_floating_point() else x, arguments
        )
        layer(*args, **kwargs) if _is_lazy(layer) else None
        if not any(map(_is_lazy, dtypes)):
            raise _AllSized

    cause = None
    try:
        twin = copy.deepcopy(module)
        for name, layer in lazy.items():
            hook = partial(call, layer)
            twin.get_submodule(name).register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        with suppress(_AllSized):
            run_step(materialize(twin))  # type: ignore[arg-type]
    except Exception as error:
        cause = error
    for name, layer in lazy.items():
        if _is_lazy(layer):
            raise ShoalError(
                f"{name} is a lazy layer, which a trial of the step on the first batch has not "
                "reached.\nGive it its sizes, or call it once before the Trainer gets the module."
            ) from cause
        if hasattr(layer, "reset_parameters"):
            _DrawOnce(layer)
