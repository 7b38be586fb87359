"""Attributes with which transformers' models do less work in a step, for the same result."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

# GPT-2's and T5's activation, written as eight operations that save four tensors.
_NEW_GELU = ("transformers.activations", "NewGELUActivation")
_tanh_gelu = partial(F.gelu, approximate="tanh")


def tuned_attributes(model: nn.Module) -> list[tuple[Any, str, Any]]:
    """Turns off the key-value caches, which only generation needs, and runs GELU as one kernel."""
    configs = {id(c): c for part in model.modules() if (c := vars(part).get("config")) is not None}
    cached = (c for c in configs.values() if getattr(c, "__dict__", {}).get("use_cache") is True)
    gelus = (m for m in model.modules() if (type(m).__module__, type(m).__name__) == _NEW_GELU)
    return [
        *((config, "use_cache", False) for config in cached),
        *((gelu, "forward", _tanh_gelu) for gelu in gelus if "forward" not in vars(gelu)),
    ]
