"""Shuffles samples into an order that depends only on the seed and the epoch.

`torch.randperm` would keep eight bytes for each sample in every rank, which a corpus larger than
memory cannot afford. A Feistel network gives any part of a permutation without the rest.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from shoal.strategies.seeds import derive_seed

_ROUNDS = 8
_BLOCK = 4096
_GROUPED_BATCHES = 50


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return x ^ (x >> np.uint64(32))


def permute(positions: range, size: int, seed: int) -> list[int]:
    """Returns the entries at `positions` of the permutation of `range(size)` for `seed`."""
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, number)) for number in range(_ROUNDS)]
    values = np.arange(positions.start, positions.stop, dtype=np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():  # the network permutes a power of four; go on until back in range
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[pending] = left << half | right
        pending = values >= size
    return values.tolist()


class ShuffleSampler(Sampler[int]):
    """A sampler that shuffles anew in each epoch, in constant memory."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        seed = derive_seed(self.seed, "order", self.epoch)
        for start in range(0, self.size, _BLOCK):
            yield from permute(range(start, min(start + _BLOCK, self.size)), self.size, seed)


class LengthGroupedSampler(ShuffleSampler):
    """Shuffles, and then sorts 50 batches at a time by length, so that each needs little padding.

    Those batches come in random order, but the longest first: too little memory then shows at once.
    """

    def __init__(self, lengths: NDArray[np.int64], batch_size: int, seed: int) -> None:
        super().__init__(len(lengths), seed)
        self._lengths, self._batch_size = lengths, batch_size

    def __iter__(self) -> Iterator[int]:
        order, size = super().__iter__(), self._batch_size
        while group := list(itertools.islice(order, size * _GROUPED_BATCHES)):
            group.sort(key=lambda index: -self._lengths[index])
            others = max(0, len(group) // size - 1)  # a short batch stays last
            seed = derive_seed(self.seed, "batches", self.epoch, group[0])
            for batch in (0, *(1 + n for n in permute(range(others), others, seed))):
                yield from group[batch * size : (batch + 1) * size]
            yield from group[(others + 1) * size :]
