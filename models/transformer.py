"""A causal transformer language model, as a flat sequence of layers.

Attention and feed-forward are separate layers, so that a stage boundary may fall inside a block.
Shapes are noted as B (batch), T (time), D (width), H (heads) and V (vocabulary).
"""

import math
from collections import OrderedDict
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.models.sequence import NamedSequence

MAX_LAYERS = 8_000


def _init_std(dim: int) -> float:
    """The standard deviation of initial weights, scaled to the width.

    It is close to GPT-2's 0.02 at its width of 768. A narrow model learns slowly from 0.02.
    """
    return math.sqrt(0.4 / dim)


def _linear(inputs: int, outputs: int, std: float | None = None) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std or _init_std(inputs))
    nn.init.zeros_(layer.bias)
    return layer


def _sinusoids(length: int, dim: int, like: Tensor) -> Tensor:
    dtype = torch.promote_types(like.dtype, torch.float32)
    times = torch.arange(length, dtype=dtype, device=like.device)
    rates = 10_000 ** -(torch.arange(0, dim, 2, dtype=dtype, device=like.device) / dim)
    angles = times[:, None] * rates  # T, D/2
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :dim].to(like.dtype)


class Embedding(nn.Module):
    """Embeds tokens and positions: learned up to `max_len`, or sinusoidal if that is None."""

    def __init__(self, vocab_size: int, dim: int, max_len: int | None, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, dim)
        nn.init.normal_(self.tokens.weight, std=_init_std(dim))
        self.positions = None
        if max_len is not None:
            self.positions = nn.Parameter(torch.randn(max_len, dim) * _init_std(dim))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)  # B, T, D
        _, length, dim = x.shape
        if self.positions is None:
            # Sinusoids have amplitude 1, and would drown the unscaled embeddings.
            return self.dropout(x * math.sqrt(dim) + _sinusoids(length, dim, x))
        if length > len(self.positions):
            raise ValueError(
                f"A sequence of {length} tokens is longer than max_len={len(self.positions)}. "
                f"Try model.max_len={length}, or model.positions=sinusoidal."
            )
        return self.dropout(x + self.positions[:length])


class _Residual(nn.Module):
    """Adds a branch to its input, with the norm before the branch or after the sum."""

    def __init__(self, dim: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def branch(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(self.branch(self.norm(x)))
        return self.norm(x + self.dropout(self.branch(x)))


class Attention(_Residual):
    """Causal multi-head self-attention, with its residual connection and norm."""

    def __init__(self, dim: int, heads: int, dropout: float, pre_norm: bool, std: float) -> None:
        super().__init__(dim, dropout, pre_norm)
        self.heads = heads
        self.qkv = _linear(dim, 3 * dim)
        self.out = _linear(dim, dim, std)

    def branch(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)  # 3 of B, T, H, D/H
        q, k, v = (part.transpose(1, 2) for part in parts)  # B, H, T, D/H
        dropout = self.dropout.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))  # B, T, D


class FeedForward(_Residual):
    """A two-layer MLP, with its residual connection and norm."""

    def __init__(
        self, dim: int, ffn: int, activation: str, dropout: float, pre_norm: bool, std: float
    ) -> None:
        super().__init__(dim, dropout, pre_norm)
        self.up = _linear(dim, ffn)
        self.activation = {"gelu": nn.GELU, "relu": nn.ReLU}[activation]()
        self.down = _linear(ffn, dim, std)

    def branch(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Head(nn.Module):
    """The final norm (pre-norm models only), and the projection to logits."""

    def __init__(self, dim: int, vocab_size: int, pre_norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim) if pre_norm else nn.Identity()
        self.out = _linear(dim, vocab_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.norm(x))  # B, T, V


class TransformerLM(NamedSequence):
    """Maps tokens (B, T) to logits (B, T, V) through `2 * layers + 2` layers.

    `ffn` defaults to four times `dim`. `max_len` matters only for learned positions.
    """

    modality = "tokens"

    def __init__(
        self,
        vocab_size: int,
        max_len: int | None = None,
        layers: int = 4,
        dim: int = 128,
        heads: int = 4,
        ffn: int | None = None,
        dropout: float = 0.0,
        tie_embeddings: bool = False,
        norm: Literal["pre", "post"] = "pre",
        activation: Literal["gelu", "relu"] = "gelu",
        positions: Literal["learned", "sinusoidal"] = "learned",
    ) -> None:
        ffn = 4 * dim if ffn is None else ffn
        sizes = {"vocab_size": vocab_size, "layers": layers, "dim": dim, "heads": heads, "ffn": ffn}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"model.{name}={size} is too small. It must be 1 or more.")
        if layers > MAX_LAYERS:
            raise ValueError(
                f"model.layers={layers} is more than the limit of {MAX_LAYERS:,}. "
                "Try model.layers=96, as in GPT-3, and grow model.dim instead."
            )
        if dim % heads:
            fits = max(n for n in range(1, heads) if dim % n == 0)
            raise ValueError(
                f"model.heads={heads} does not divide model.dim={dim}. "
                f"Try model.heads={fits}, or model.dim={math.ceil(dim / heads) * heads}."
            )
        if not 0 <= dropout < 1:
            raise ValueError(
                f"model.dropout={dropout} is not from 0 up to 1. Try model.dropout=0.1."
            )
        if positions == "learned" and max_len is None:
            raise ValueError(
                "Learned positions need the longest sequence's length. "
                "Try model.max_len=512, or model.positions=sinusoidal."
            )

        pre_norm = norm == "pre"
        std = _init_std(dim) / math.sqrt(2 * layers)  # keeps the residual sum's variance level
        embed = Embedding(vocab_size, dim, max_len if positions == "learned" else None, dropout)
        parts: OrderedDict[str, nn.Module] = OrderedDict(embed=embed)
        for i in range(layers):
            parts[f"attention{i}"] = Attention(dim, heads, dropout, pre_norm, std)
            parts[f"feedforward{i}"] = FeedForward(dim, ffn, activation, dropout, pre_norm, std)
        parts["head"] = head = Head(dim, vocab_size, pre_norm)
        if tie_embeddings:
            head.out.weight = embed.tokens.weight
        super().__init__(parts)

    def get_output_embeddings(self) -> nn.Module | None:
        """The layer that gives the logits."""
        return getattr(getattr(self, "head", None), "out", None)
