"""Has each rank load only its share of every batch, and the same samples under any strategy.

A DistributedSampler makes the batch grow with the ranks, and pads the data with repeats. Here the
loader's own batches are the global ones. Each sample is loaded under a seed of its own, so random
augmentation does not depend on which process loads it.
"""

import zlib
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from shoal.strategies.step.seeds import derive_seed, isolated, reseed

_CPU = torch.device("cpu")
_KEPT_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def unwrap_subsets(dataset: Any) -> Any:
    """The data set under any plain `Subset`s. A subclass may change its samples, so it stays."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


class LoaderWrapper:
    """Base of the wrappers that change how a loader iterates, but not its length or attributes."""

    def __init__(self, loader: Any) -> None:
        self._wrapped = loader

    def __getattr__(self, name: str) -> Any:
        if "_wrapped" not in vars(self):  # it is being unpickled
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __len__(self) -> int:
        return len(self._wrapped)


class Shard(NamedTuple):
    """What a rank knows of the batch that it has a part of."""

    samples: int
    checksum: int  # of their indices


class _Requests:
    def __init__(self, batches: Any, rank: int, ranks: int, seed: Callable[[], int]) -> None:
        self._batches, self._rank, self._ranks, self._seed = batches, rank, ranks, seed
        self.skip = 0  # batches

    def __iter__(self) -> Iterator[tuple[list[tuple[Any, int]], Shard]]:
        seed, done = self._seed(), 0
        for number, batch in enumerate(self._batches):
            indices = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            done += len(indices)
            if number < self.skip:
                continue
            places = enumerate(indices, done - len(indices))
            seeded = [(index, derive_seed(seed, place)) for place, index in places]
            # A rank that has no share still loads one sample, as an empty batch has no shape.
            own = seeded[self._rank :: self._ranks] or seeded[:1]
            yield own, Shard(len(indices), zlib.crc32(repr(indices).encode()))


class _Fetcher(Dataset[Any]):
    """Passes for the data set itself to a `worker_init_fn`."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        draws = type(unwrap_subsets(dataset)) is not TensorDataset
        vars(self).update(_source=dataset, _collate=collate, _draws=draws)

    def __getattr__(self, name: str) -> Any:
        if "_source" not in vars(self):  # it is being unpickled
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    def __getitem__(self, request: Any) -> tuple[Any, Shard]:
        seeded, shard = request
        samples: list[Any] = []
        with isolated(_CPU):
            for index, seed in seeded:
                if self._draws or not samples:  # seeding takes longer than a tensor's row
                    reseed(seed, _CPU)
                samples.append(self._source[index])
            return self._collate(samples), shard


def _as_it_is(item: Any) -> Any:
    return item


def can_shard(loader: Any) -> bool:
    return (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, IterableDataset)
        and hasattr(type(loader.dataset), "__getitem__")
        and getattr(type(loader.dataset), "__getitem__", None) is not Dataset.__getitem__
        and isinstance(loader.batch_sampler, Sized)
        and isinstance(loader.sampler, Sized)
    )


class ShardedLoader(LoaderWrapper):
    """Yields the samples `rank`, `rank + ranks`, ... of each of `loader`'s batches.

    `seed` gives the current epoch's seed. `on_batch` hears of each batch as it is handed out.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        rank: int,
        ranks: int,
        seed: Callable[[], int],
        on_batch: Callable[[Shard], None],
    ) -> None:
        super().__init__(loader)
        self._on_batch = on_batch
        self._requests = _Requests(loader.batch_sampler, rank, ranks, seed)
        self._loader = DataLoader(
            _Fetcher(loader.dataset, loader.collate_fn),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_as_it_is,
            **{option: getattr(loader, option) for option in _KEPT_OPTIONS},
        )

    def _hand_out(self, item: tuple[Any, Shard]) -> Any:
        self._on_batch(item[1])
        return item[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self._hand_out, self._loader)

    def after(self, batches: int) -> Iterator[Any]:
        """The rest of an epoch. Its first `batches` are not loaded."""
        self._requests.skip = batches
        # Starting workers takes a draw, and persistent ones start only once. No sampler may notice.
        self._loader.generator = torch.Generator()
        return iter(self)
