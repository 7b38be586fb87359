"""A model whose layers all cost the same, and data for it."""

import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

_FEATURES, _ROWS = 128, 512


def _spin_until(end: float) -> None:
    while time.perf_counter() < end:
        pass


class Block(nn.Sequential):
    """The norm's weights make the first block, too, work out a gradient of its input."""

    def __init__(self, width: int, seconds: float) -> None:
        parts = (nn.Linear(_FEATURES, width), nn.ReLU(), nn.Linear(width, _FEATURES))
        super().__init__(nn.LayerNorm(_FEATURES), *parts)
        self.seconds = seconds

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        end, ends = time.perf_counter() + self.seconds, []
        inner = self[0](x)
        output = self[3](self[2](self[1](inner)))
        if output.requires_grad:
            output.register_hook(lambda _: ends.append(time.perf_counter() + self.seconds))
            inner.register_hook(lambda _: _spin_until(ends.pop()))
        _spin_until(end)
        return output


def layers(width: int = 1024, seconds: float = 0.0) -> nn.Sequential:
    """Each pass through a layer is drawn out to `seconds`, however fast its core is just then."""
    return nn.Sequential(*(Block(width, seconds) for _ in range(8)))


def samples() -> TensorDataset:
    values = torch.randn(256, _ROWS, _FEATURES)
    return TensorDataset(values, values)
