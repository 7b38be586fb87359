"""Shuffles samples into an order that depends only on the seed and the epoch.

`torch.randperm` would keep eight bytes for each sample in every rank, which a corpus larger than
memory cannot afford. A Feistel network gives any part of a permutation without the rest.
"""

import itertools
from collections.abc import Iterator, Sequence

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


def permute(positions: range | NDArray[np.int64], size: int, seed: int) -> list[int]:
    """Returns the entries at `positions` of the permutation of `range(size)` for `seed`."""
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, number)) for number in range(_ROUNDS)]
    values = np.array(positions, dtype=np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():  # the network permutes a power of four; go on until back in range
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[pending] = left << half | right
        pending = values >= size
    return values.tolist()


class ShuffleSampler(Sampler[int]):
    """A sampler that shuffles anew in each epoch, in constant memory.

    `sources` has the size of each source of a mixture, and how many of its samples an epoch takes.
    Each goes on where the epoch before has left it, so none repeats before all have been seen.
    """

    def __init__(self, size: int, seed: int, sources: Sequence[tuple[int, int]] = ()) -> None:
        self.size, self.seed, self.epoch, self._sources = size, seed, 0, sources

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        seed = derive_seed(self.seed, "order", self.epoch)
        for start in range(0, self.size, _BLOCK):
            places = permute(range(start, min(start + _BLOCK, self.size)), self.size, seed)
            yield from self._from_sources(np.array(places)) if self._sources else places

    def _from_sources(self, places: NDArray[np.int64]) -> list[int]:
        """The first source has the first places of an epoch, and so on."""
        samples, first_place, first_sample = places.copy(), 0, 0
        for number, (size, count) in enumerate(self._sources):
            is_own = (places >= first_place) & (places < first_place + count)
            turns = (self.epoch * count + places[is_own] - first_place) % size
            order = permute(turns, size, derive_seed(self.seed, "source", number))
            samples[is_own] = first_sample + np.array(order, np.int64)
            first_place, first_sample = first_place + count, first_sample + size
        return samples.tolist()


class LengthGroupedSampler(ShuffleSampler):
    """Shuffles, and then sorts 50 batches at a time by length, so that each needs little padding.

    Those batches come in random order, but the longest first: too little memory then shows at once.
    """

    def __init__(
        self,
        lengths: NDArray[np.int64],
        batch_size: int,
        seed: int,
        sources: Sequence[tuple[int, int]] = (),
    ) -> None:
        super().__init__(len(lengths), seed, sources)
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
