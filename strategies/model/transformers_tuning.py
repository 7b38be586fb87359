"""Has transformers' models do less work in a step, for the same result."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.model.transformers_attention import TransformersAttention, registered

# GPT-2's and T5's activation, written as eight operations that save four tensors.
_NEW_GELU = ("transformers.activations", "NewGELUActivation")
_tanh_gelu = partial(F.gelu, approximate="tanh")
_ALIGNMENT = 8  # values of 16 bits, to which the grouped product wants each row aligned


def _tuned_attributes(model: nn.Module) -> list[tuple[Any, str, Any]]:
    """Turns off the key-value caches, which only generation needs, and runs GELU as one kernel."""
    configs = {id(c): c for part in model.modules() if (c := vars(part).get("config")) is not None}
    cached = (c for c in configs.values() if getattr(c, "__dict__", {}).get("use_cache") is True)
    gelus = (m for m in model.modules() if (type(m).__module__, type(m).__name__) == _NEW_GELU)
    return [
        *((config, "use_cache", False) for config in cached),
        *((gelu, "forward", _tanh_gelu) for gelu in gelus if "forward" not in vars(gelu)),
    ]


class _CastExperts:
    """Stands for a module of experts, with its stacks of matrices in another type."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self._experts = experts
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
            setattr(self, name, getattr(experts, name).to(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


def _autocast_experts(usual: Any, experts: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Autocast does not cover the grouped product, which takes the type of the weights."""
    kind, shape = hidden.device.type, experts.down_proj.shape
    is_aligned = not (shape[-1] % _ALIGNMENT or shape[-2] % _ALIGNMENT)
    if is_aligned and torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64:
        experts = _CastExperts(experts, torch.get_autocast_dtype(kind))
    return usual(experts, hidden, *args, **kwargs)


class TransformersTuning:
    """It changes nothing of torch, and transformers only within `in_use`."""

    def __init__(self, model: nn.Module, takes_lengths: bool) -> None:
        self.attention = TransformersAttention(model, takes_lengths)
        self._attributes = _tuned_attributes(model)
        moe = sys.modules.get("transformers.integrations.moe")
        self._experts: Any = getattr(moe, "ALL_EXPERTS_FUNCTIONS", {})
        names = [name for name in ("auto", "grouped_mm", "batched_mm") if name in self._experts]
        self._casting = {name: partial(_autocast_experts, self._experts[name]) for name in names}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with replaced_attributes(self._attributes), self.attention.in_use(), ExitStack() as stack:
            for name, function in self._casting.items():
                stack.enter_context(registered(self._experts, name, function))
            yield
