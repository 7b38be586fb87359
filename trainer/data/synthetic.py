"""Random tokens and images, for benchmarks."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from shoal.trainer.config.schema import Count, Whole


class RandomTokens(Dataset[tuple[Tensor, Tensor]]):
    """Uniformly random token sequences, each determined by the seed and its index."""

    modality = "tokens"

    def __init__(self, vocab_size: int, seq_len: int, indices: range, seed: int) -> None:
        self.vocab_size = vocab_size
        self.max_len = seq_len
        self.indices = indices
        self.seed = seed

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = np.random.default_rng([self.seed, self.indices[index]])
        tokens = torch.from_numpy(generator.integers(self.vocab_size, size=self.max_len + 1))
        return tokens[:-1], tokens[1:]


def synthetic_tokens(
    vocab_size: Count = 10_000,
    seq_len: Count = 128,
    samples: Count = 100_000,
    val_samples: Whole = 64,
    seed: int = 0,
) -> tuple[RandomTokens, RandomTokens]:
    return (
        RandomTokens(vocab_size, seq_len, range(samples), seed),
        RandomTokens(vocab_size, seq_len, range(samples, samples + val_samples), seed),
    )


class RandomImages(Dataset[tuple[Tensor, int]]):
    """Images of uniform noise with random labels, each determined by the seed and its index."""

    modality = "images"

    def __init__(self, num_classes: int, size: int, indices: range, seed: int) -> None:
        self.num_classes = num_classes
        self.size = size
        self.indices = indices
        self.seed = seed

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator = np.random.default_rng([self.seed, self.indices[index]])
        image = generator.random((3, self.size, self.size), np.float32) - 0.5
        return torch.from_numpy(image), int(generator.integers(self.num_classes))


def synthetic_images(
    num_classes: Count = 1000,
    image_size: Count = 224,
    samples: Count = 100_000,
    val_samples: Whole = 64,
    seed: int = 0,
) -> tuple[RandomImages, RandomImages]:
    return (
        RandomImages(num_classes, image_size, range(samples), seed),
        RandomImages(num_classes, image_size, range(samples, samples + val_samples), seed),
    )
