"""A U-Net, as a flat sequence of layers.

Each layer takes and passes on a tuple: the features, and then the skip connections that are still
open, the oldest first. So a skip can cross any stage boundary. Activations are channels-last.
"""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.models.sequence import NamedSequence

State = tuple[Tensor, ...]


class Convolve(nn.Module):
    """A 3x3 convolution, GroupNorm and ReLU. Skip connections pass through unchanged.

    GroupNorm sees one sample at a time, so that no split of a batch changes the result.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.GroupNorm(math.gcd(outputs, 4), outputs)

    def features(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(x.contiguous(memory_format=torch.channels_last))))

    def forward(self, state: Tensor | State) -> State:
        x, *skips = (state,) if isinstance(state, Tensor) else state
        return self.features(x), *skips


class Down(Convolve):
    """Saves its input as a skip connection, halves the resolution, and convolves."""

    def forward(self, state: Tensor | State) -> State:
        x, *skips = state
        return self.features(F.max_pool2d(x, 2, ceil_mode=True)), *skips, x


class Up(Convolve):
    """Upsamples to the size of the newest skip connection, concatenates that, and convolves."""

    def forward(self, state: Tensor | State) -> State:
        x, *skips, skip = state
        return self.features(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1)), *skips


class Head(nn.Module):
    """A 1x1 convolution to each pixel's logits."""

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.out = nn.Conv2d(channels, num_classes, 1)

    def forward(self, state: State) -> Tensor:
        return self.out(state[0])


class UNet(NamedSequence):
    """Maps images (B, C, H, W) of any size to logits (B, classes, H, W).

    The image is halved `depth` times, and the `width` of the features doubles each time. Each size
    has `convs` convolutions on the way down, and as many on the way up.
    """

    modality = "images"

    def __init__(
        self, num_classes: int, width: int = 16, depth: int = 3, convs: int = 2, channels: int = 3
    ) -> None:
        sizes = {"num_classes": num_classes, "width": width, "depth": depth, "convs": convs}
        for name, size in (sizes | {"channels": channels}).items():
            if size < 1:
                raise ValueError(f"model.{name}={size} is too small. It must be 1 or more.")
        layers: OrderedDict[str, nn.Module] = OrderedDict()

        def add_level(name: str, first: type[Convolve], inputs: int, outputs: int) -> None:
            layers[f"{name}_0"] = first(inputs, outputs)
            layers.update((f"{name}_{i}", Convolve(outputs, outputs)) for i in range(1, convs))

        add_level("down0", Convolve, channels, width)
        for level in range(1, depth + 1):
            add_level(f"down{level}", Down, width << level - 1, width << level)
        for level in reversed(range(depth)):
            add_level(f"up{level}", Up, 3 * (width << level), width << level)
        layers["head"] = Head(width, num_classes)
        super().__init__(layers)
