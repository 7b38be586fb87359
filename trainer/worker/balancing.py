"""Keeps padding out of the balancing loss of transformers' mixtures of experts.

That loss goes by the attention mask. Attention itself needs none, since the padding is on the
right, and with one it would no longer keep packed conversations apart.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from shoal.strategies.data.batches import IGNORED

# Where their configs have the weight of `aux_loss`.
_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")
_MASK = "attention_mask"


def _setting(model: nn.Module, *names: str) -> Any:
    config = getattr(model, "config", None)
    configs = (config, getattr(config, "text_config", None))
    found = (getattr(each, name, None) for each in configs for name in names)
    return next((value for value in found if value is not None), None)


def weight_of(model: nn.Module) -> float | None:
    weight: float | None = _setting(model, *_WEIGHTS)
    return weight


def has_balancing_loss(model: nn.Module) -> bool:
    return bool(_setting(model, "output_router_logits")) and hasattr(model, "base_model")


def _without_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {_MASK: None}


def hide_mask_from_attention(model: Any) -> None:
    model.base_model.register_forward_pre_hook(_without_mask, with_kwargs=True)


def with_mask(input: Tensor | Mapping[str, Tensor], target: Tensor) -> dict[str, Tensor]:
    """Adds the mask. In Shoal's own data, what follows a row's last target is padding."""
    mask = (target != IGNORED).flip(1).cumsum(1).flip(1) > 0
    return {**(input if isinstance(input, Mapping) else {"input_ids": input}), _MASK: mask.long()}
