"""Synthetic images of eight shapes in random places, sizes and colours: quick to learn.

`data=shapes` has one in each image, to classify. `data=segmentation` has several, to segment.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from shoal.trainer.config.schema import Count, Whole

# Whether the point (x, y) is inside, for a shape that spans -1 to 1.
_SHAPES = {
    "disc": lambda x, y: np.hypot(x, y) < 0.9,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.75) < 0.2,
    "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.75) < 0.15,
    "triangle": lambda x, y: (y < 0.8) & (2 * abs(x) < y + 1),
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.2) & (np.maximum(abs(x), abs(y)) < 1),
    "bar": lambda x, y: (abs(x) < 1) & (abs(y) < 0.25),
    "columns": lambda x, y: (abs(abs(x) - 0.6) < 0.2) & (abs(y) < 0.9),
    "dots": lambda x, y: np.hypot(abs(x) - 0.6, abs(y) - 0.6) < 0.3,
}


def _inside(name: str, size: int, scale: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    angle, line = rng.uniform(-0.25, 0.25), np.linspace(-1, 1, size)
    x, y = np.meshgrid(*((line - at) / scale for at in rng.uniform(scale - 1, 1 - scale, 2)))
    cos, sin = math.cos(angle), math.sin(angle)
    return _SHAPES[name](cos * x + sin * y, cos * y - sin * x)


def _with_noise(image: NDArray[np.float64], rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(image + rng.normal(0, 0.1, image.shape)).float()


class Shapes(Dataset[tuple[Tensor, Any]]):
    """Images of one shape each, labelled with its class."""

    modality = "images"
    classes = tuple(_SHAPES)
    num_classes = len(classes)

    def __init__(self, size: int, indices: range, seed: int) -> None:
        self.size, self.indices, self.seed = size, indices, seed

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        label = self.indices[index] % self.num_classes
        rng = np.random.default_rng([self.seed, self.indices[index]])
        inside = _inside(self.classes[label], self.size, rng.uniform(0.55, 0.8), rng)
        image = np.where(
            inside, rng.uniform(0.2, 1.5, (3, 1, 1)), rng.uniform(-1.5, -0.2, (3, 1, 1))
        )
        return _with_noise(image, rng), label


class Scenes(Shapes):
    """Images of three shapes each, with a label for every pixel.

    Colour does not tell the shapes apart, so a model has to use a pixel's surroundings.
    """

    classes = ("background", "disc", "frame", "cross")
    num_classes = len(classes)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        rng = np.random.default_rng([self.seed, self.indices[index]])
        labels = np.zeros((self.size, self.size), np.int64)
        image = rng.uniform(-1.5, -0.2, (3, 1, 1))
        for label in rng.integers(1, self.num_classes, 3):
            inside = _inside(self.classes[label], self.size, rng.uniform(0.25, 0.45), rng)
            image = np.where(inside, rng.uniform(0.2, 1.5, (3, 1, 1)), image)
            labels[inside] = label
        return _with_noise(image, rng), torch.from_numpy(labels)


def shapes(
    image_size: Count = 32, samples: Count = 4800, val_samples: Whole = 400, seed: int = 0
) -> tuple[Shapes, Shapes]:
    held_out = range(samples, samples + val_samples)
    return Shapes(image_size, range(samples), seed), Shapes(image_size, held_out, seed)


def scenes(
    image_size: Count = 48, samples: Count = 4800, val_samples: Whole = 200, seed: int = 0
) -> tuple[Scenes, Scenes]:
    held_out = range(samples, samples + val_samples)
    return Scenes(image_size, range(samples), seed), Scenes(image_size, held_out, seed)
