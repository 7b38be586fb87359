"""Settings of a rank on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def set_float32_precision(precision: str) -> None:
    """Applies `matmul_precision` to convolutions too, for which cuDNN takes TF32 unless told."""
    torch.backends.cudnn.allow_tf32 = precision != "highest"
    if precision != "highest":
        torch.set_float32_matmul_precision(precision)


def with_repeated_heads(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps torch's attention, to give each query head its own keys and values in float32.

    CUDA's fused kernels for grouped heads take only 16 bits. Without one, torch holds every score,
    which takes memory that is quadratic in the length.
    """

    @functools.wraps(attention)
    def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        in_float32 = query.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
        if in_float32 and kwargs.pop("enable_gqa", False):
            key, value = (
                part.repeat_interleave(query.shape[-3] // part.shape[-3], -3)
                for part in (key, value)
            )
        return attention(query, key, value, *args, **kwargs)

    return attend


def use_fused_attention() -> None:
    if not hasattr(F.scaled_dot_product_attention, "__wrapped__"):
        vars(F)["scaled_dot_product_attention"] = with_repeated_heads(
            F.scaled_dot_product_attention
        )
