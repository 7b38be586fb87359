"""EfficientNet and MobileNetV2, as flat sequences of inverted residual blocks.

Activations are channels-last, which halves a step on a CPU. Shapes are noted as B (batch),
C (channels), H and W.
"""

import math
from collections import OrderedDict
from typing import Literal

import torch
from torch import Tensor, nn

from shoal.models.sequence import NamedSequence

Variant = Literal["b0", "b1", "b2", "b3", "b4", "b5", "b6", "b7"]

# Factor on the width, factor on the depth, and the head's dropout.
_VARIANTS = {
    "b0": (1.0, 1.0, 0.2),
    "b1": (1.0, 1.1, 0.2),
    "b2": (1.1, 1.2, 0.3),
    "b3": (1.2, 1.4, 0.3),
    "b4": (1.4, 1.8, 0.4),
    "b5": (1.6, 2.2, 0.4),
    "b6": (1.8, 2.6, 0.5),
    "b7": (2.0, 3.1, 0.5),
}
# Expansion, kernel, stride, channels and repeats of each stage.
_EFFICIENTNET = (
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
)
_MOBILENET_V2 = (
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 3, 2, 32, 3),
    (6, 3, 2, 64, 4),
    (6, 3, 1, 96, 3),
    (6, 3, 2, 160, 3),
    (6, 3, 1, 320, 1),
)


def _conv(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, bias: bool = False
) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias)
    nn.init.normal_(conv.weight, std=math.sqrt(2 * groups / (kernel * kernel * outputs)))
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


class ConvNorm(nn.Module):
    """A convolution, BatchNorm and an activation, in channels-last layout."""

    def __init__(self, conv: nn.Conv2d, activation: type[nn.Module] = nn.Identity) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(
            self.norm(self.conv(x.contiguous(memory_format=torch.channels_last)))
        )


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate that is computed from all the channels' means."""

    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.squeeze = _conv(channels, squeezed, bias=True)
        self.excite = _conv(squeezed, channels, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        means = nn.functional.adaptive_avg_pool2d(x, 1)  # B, C, 1, 1
        return x * self.excite(nn.functional.silu(self.squeeze(means))).sigmoid()


class Block(nn.Module):
    """An inverted residual block: 1x1 expansion, depthwise convolution and 1x1 projection.

    `excites` adds squeeze-and-excitation. `drop_path` is the rate of stochastic depth.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        expansion: int,
        kernel: int,
        stride: int,
        activation: type[nn.Module],
        excites: bool,
        drop_path: float,
    ) -> None:
        super().__init__()
        wide = inputs * expansion
        self.expand = ConvNorm(_conv(inputs, wide), activation) if expansion > 1 else nn.Identity()
        self.depthwise = ConvNorm(_conv(wide, wide, kernel, stride, groups=wide), activation)
        self.attend = SqueezeExcitation(wide, max(1, inputs // 4)) if excites else nn.Identity()
        self.project = ConvNorm(_conv(wide, outputs))
        self.is_residual = stride == 1 and inputs == outputs
        self.drop_path = drop_path

    def forward(self, x: Tensor) -> Tensor:
        branch = self.project(self.attend(self.depthwise(self.expand(x))))
        if not self.is_residual:
            return branch
        if self.training and self.drop_path:
            kept = branch.new_empty(len(x), 1, 1, 1).bernoulli_(1 - self.drop_path)
            branch = branch * (kept / (1 - self.drop_path))
        return x + branch


class Head(nn.Module):
    """Global average pooling, dropout and a linear classifier."""

    def __init__(self, channels: int, num_classes: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(channels, num_classes)
        nn.init.normal_(self.out.weight, std=0.01)
        nn.init.zeros_(self.out.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.dropout(x.mean((2, 3))))  # B, classes


def _scaled(channels: int, width: float) -> int:
    """Scales a channel count by `width`, to the nearest multiple of 8 that is at most 10% under."""
    nearest = max(8, int(channels * width + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels * width)


def _layers(
    stages: tuple[tuple[int, ...], ...],
    width: float,
    depth: float,
    activation: type[nn.Module],
    excites: bool,
    num_classes: int,
    dropout: float,
    drop_path: float,
) -> OrderedDict[str, nn.Module]:
    if num_classes < 1:
        raise ValueError(f"model.num_classes={num_classes} is too small. It must be 1 or more.")
    for name, rate in (("dropout", dropout), ("drop_path", drop_path)):
        if not 0 <= rate < 1:
            raise ValueError(f"model.{name}={rate} is not from 0 up to 1. Try model.{name}=0.2.")
    shapes = [
        (_scaled(channels, width), expansion, kernel, 1 if repeat else stride)
        for expansion, kernel, stride, channels, repeats in stages
        for repeat in range(math.ceil(repeats * depth))
    ]
    inputs = _scaled(32, width)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["stem"] = ConvNorm(_conv(3, inputs, 3, 2), activation)
    for i, shape in enumerate(shapes):
        layers[f"block{i}"] = Block(
            inputs, *shape, activation, excites, drop_path * i / len(shapes)
        )
        inputs = shape[0]
    layers["top"] = ConvNorm(_conv(inputs, 4 * inputs), activation)
    layers["head"] = Head(4 * inputs, num_classes, dropout)
    return layers


class EfficientNet(NamedSequence):
    """Maps images (B, 3, H, W) of any size to logits (B, classes).

    `dropout` defaults to the variant's own. The rate of stochastic depth rises linearly over the
    blocks, from 0 towards `drop_path`.
    """

    modality = "images"

    def __init__(
        self,
        num_classes: int,
        variant: Variant = "b0",
        dropout: float | None = None,
        drop_path: float = 0.2,
    ) -> None:
        width, depth, usual = _VARIANTS[variant]
        rates = (usual if dropout is None else dropout, drop_path)
        super().__init__(_layers(_EFFICIENTNET, width, depth, nn.SiLU, True, num_classes, *rates))


class MobileNetV2(NamedSequence):
    """Maps images (B, 3, H, W) of any size to logits (B, classes)."""

    modality = "images"

    def __init__(self, num_classes: int, dropout: float = 0.2, drop_path: float = 0.0) -> None:
        rates = (dropout, drop_path)
        super().__init__(_layers(_MOBILENET_V2, 1, 1, nn.ReLU6, False, num_classes, *rates))
