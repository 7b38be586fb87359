"""Holds LoRA's frozen matrices in the 16 bits of their files, under mixed precision.

In float32 they would take twice the memory for the same values, and autocast would make a 16-bit
copy of each for the backward pass besides.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.model.deferred_init import stored_dtype
from shoal.strategies.model.forward_override import override_for_good
from shoal.strategies.runtime.weight_grads import is_linear
from shoal.trainer.tuning.lora_base import base_names


def _multiply(layer: Any, input: Tensor) -> Any:
    """Without autocast, as in a hook, the layer still computes in its input's type."""
    if torch.is_autocast_enabled(input.device.type):
        return type(layer).forward(layer, input)
    input = input.float()
    with replaced_attributes([(layer, "weight", layer.weight.float())]):
        return type(layer).forward(layer, input)


def _look_up(layer: nn.Embedding, input: Tensor) -> Tensor:
    return nn.Embedding.forward(layer, input).float()


def narrow_dtypes(model: nn.Module, precision: str) -> dict[nn.Parameter, torch.dtype]:
    """The weights of linear layers, embeddings and experts that lose nothing in 16 bits."""
    names = base_names(model) if precision.endswith("-mixed") else frozenset()
    found, others = {}, set()
    for path, part in model.named_modules(remove_duplicate=False) if names else ():
        is_layer = is_linear(part) or type(part) is nn.Embedding  # Gemma's would round its scale
        dims = 2 if is_layer and "forward" not in vars(part) else 3 * hasattr(part, "has_gate")
        for name, weight in part.named_parameters(path, recurse=False):
            dtype = stored_dtype(weight) if name in names and weight.dim() == dims > 0 else None
            if dtype in (torch.bfloat16, torch.float16) and weight.dtype == torch.float32:
                found[weight] = dtype
            else:
                others.add(weight)
    return {weight: dtype for weight, dtype in found.items() if weight not in others}


def narrow(model: nn.Module, precision: str) -> None:
    """Call it before the weights are made."""
    dtypes = narrow_dtypes(model, precision)
    for weight, dtype in dtypes.items():
        weight.data = weight.data.to(dtype)
    for part in model.modules():
        if dict(part.named_parameters(recurse=False)).get("weight") in dtypes:
            override_for_good(part, _multiply if is_linear(part) else _look_up)
