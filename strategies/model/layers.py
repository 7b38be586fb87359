"""Sees a model as a list of layers: an `nn.Sequential`'s children, or else the whole model."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError


def is_sequential(model: object) -> bool:
    """Whether calling the model's layers in turn is the same as calling the model."""
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


def positional(input: Any) -> Any:
    """Turns a dict of inputs into the tuple that an `nn.Sequential`'s first layer gets."""
    return tuple(input.values()) if isinstance(input, Mapping) else input


class _SingleLayer(nn.Module):
    """Wraps a model that is not sequential as one layer. Several inputs become its arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        parameters = list(inspect.signature(model.forward).parameters.values())
        self.unpack = len(parameters) > 1 or any(
            p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters
        )

    def forward(self, input: Any) -> Any:
        if self.unpack and isinstance(input, Mapping):
            return self.model(**input)
        if self.unpack and isinstance(input, tuple):
            return self.model(*input)
        return self.model(input)


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    named = (
        compat.child_modules(model)
        if is_sequential(model)
        else {type(model).__name__: _SingleLayer(model)}
    )
    return {name: layer for name, layer in named.items() if layer is not None}


def sequence_of(model: nn.Module) -> nn.Sequential:
    """Returns the model as an `nn.Sequential`, or raises if it cannot be split into stages."""
    if not is_sequential(model):
        raise ShoalError(
            f"{type(model).__name__} cannot be cut into stages: it is not an nn.Sequential, or has "
            "a forward of its own.\nList its layers in an nn.Sequential, each passing on a tensor "
            "or a tuple of tensors; or try strategy=single."
        )
    assert isinstance(model, nn.Sequential)
    return model
