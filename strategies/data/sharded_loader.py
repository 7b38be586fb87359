"""A loader that gives each rank only its shard of every batch, with the same data in any strategy.

A DistributedSampler makes the batch grow with the world size, and pads the data with repeats. Here
the loader's own batches are the global ones. Each sample is loaded under a seed of its own, so
random augmentation does not depend on which process loads it.

A `collate_fn` or a `__getitems__` may look at the samples together, to pad or to mix them. Every
rank then loads the whole batch, unless a trial shows that it only pads.
"""

import contextlib
import copy
import functools
import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from shoal.strategies.data.padding import MoreThanPadding, PaddingTrial, Pads
from shoal.strategies.data.sample_dims import Dims, find_dims
from shoal.strategies.seeds import derive_seed, host_checksum, preserve_rng_state, reseed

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


Seeded = list[tuple[Any, int]]  # each sample's index, and its seed


class Shard(NamedTuple):
    """Describes the global batch that a rank has loaded a shard of."""

    seeded: Seeded
    rank: int
    ranks: int  # 1 if the rank has loaded all of it
    dims: Dims | None = None
    pads: Pads | None = None  # if the shard is yet to be padded as the whole batch would be
    only_pads: bool = True  # or else this shard has shown that it must be loaded whole after all
    load_whole: Callable[[], Any] | None = None

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr([index for index, _ in self.seeded]).encode())


class _ShardSampler:
    """Yields a `Shard` for each global batch. `share` gives its `rank` and `ranks`."""

    def __init__(
        self, batches: Any, share: Callable[[], tuple[int, int]], seed: Callable[[], int]
    ) -> None:
        self._batches, self._share, self._seed = batches, share, seed
        self.skip = 0  # how many batches to skip

    def __iter__(self) -> Iterator[Shard]:
        seed, share, done = self._seed(), self._share(), 0
        for number, batch in enumerate(self._batches):
            indices = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            done += len(indices)
            if number >= self.skip:
                positions = enumerate(indices, done - len(indices))
                yield Shard([(index, derive_seed(seed, at)) for at, index in positions], *share)


class _ShardDataset(Dataset[Any]):
    """Loads and collates one shard, seeding each sample.

    It forwards attributes to the real data set, so that a `worker_init_fn` can treat it as that.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], finds_dims: bool) -> None:
        may_be_random = type(unwrap_subsets(dataset)) is not TensorDataset
        vars(self).update(_source=dataset, _collate=collate, _may_be_random=may_be_random)
        looks = _looks_at_batch(dataset, collate)
        vars(self)["_dims"] = None if finds_dims and looks else {}
        vars(self)["_trial"] = PaddingTrial(collate is default_collate) if looks else None

    def __getattr__(self, name: str) -> Any:
        if "_source" not in vars(self):  # it is being unpickled
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    def __getitem__(self, shard: Any) -> tuple[Any, Shard]:
        seeded, trial = shard.seeded, self._trial
        with preserve_rng_state(_CPU):
            if self._dims is None:
                load = self._load if _loads_batches(self._source) else list
                dims = find_dims(
                    lambda own: self._spare_collate(load(own)), self._for_trial(seeded)
                )
                vars(self)["_dims"] = dims
            if trial is not None and shard.ranks > 1 and trial.pads is None:
                if trial.is_open:
                    trial.try_on(self._collate_for_trial, self._for_trial(seeded))
                shard = shard._replace(rank=0, ranks=1)
            # A rank with an empty shard loads one dummy sample, as an empty batch has no shape.
            own = seeded[shard.rank :: shard.ranks] or seeded[:1]
            samples = self._load(own)
            if trial is not None and shard.ranks > 1:
                given = own if _loads_batches(self._source) else samples
                only_pads = self._collate is default_collate
                only_pads = only_pads or trial.still_holds(self._collate_for_trial, given)
                shard = shard._replace(pads=trial.pads, only_pads=only_pads)
            return self._collate(samples), shard._replace(dims=self._dims)

    def _for_trial(self, seeded: Seeded) -> Any:
        """A `__getitems__` is a part of what is tried."""
        return seeded if _loads_batches(self._source) else self._load(seeded)

    def _collate_for_trial(self, samples: list[Any]) -> Any:
        with preserve_rng_state(_CPU):
            is_seeded = _loads_batches(self._source)
            reseed(samples[0][1] if is_seeded else 0, _CPU)
            before = host_checksum()
            batch = self._spare_collate(
                self._load(samples) if is_seeded else copy.deepcopy(samples)
            )
            if host_checksum() != before:
                raise MoreThanPadding
            return batch

    @functools.cached_property
    def _spare_collate(self) -> Any:
        """For a trial, which must not move on a counter or a generator that it has."""
        source = self._source
        shared = {id(each): each for each in (source, unwrap_subsets(source))}
        with contextlib.suppress(Exception):
            if not inspect.isroutine(self._collate):
                return copy.deepcopy(self._collate, shared)
        return self._collate

    def _load(self, seeded: Seeded) -> Any:
        if _loads_batches(self._source):
            reseed(seeded[0][1], _CPU)
            return self._source.__getitems__([index for index, _ in seeded])
        samples: list[Any] = []
        for index, seed in seeded:
            if self._may_be_random or not samples:  # seeding is slower than indexing a tensor
                reseed(seed, _CPU)
            samples.append(self._source[index])
        return samples


def _loads_batches(dataset: Any) -> bool:
    return callable(getattr(unwrap_subsets(dataset), "__getitems__", None))


def _looks_at_batch(dataset: Any, collate: Any) -> bool:
    """Whether a sample's part of a batch may depend on the other samples."""
    per_sample = collate is default_collate or getattr(collate, "per_sample", False)
    return _loads_batches(dataset) or not per_sample


def _identity(item: Any) -> Any:
    return item


def _can_shard(loader: Any) -> bool:
    """Whether `loader` is a plain map-style DataLoader, which `ShardedLoader` can wrap."""
    return (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, IterableDataset)
        and getattr(type(loader.dataset), "__getitem__", Dataset.__getitem__)
        is not Dataset.__getitem__
        and isinstance(loader.batch_sampler, Sized)
        and isinstance(loader.sampler, Sized)
    )


class ShardedLoader(LoaderWrapper):
    """Yields the samples `rank`, `rank + ranks`, ... of each of `loader`'s batches.

    `share` gives those two numbers, and `seed` the current epoch's seed. `on_batch` is called as
    each batch is yielded. If the batches `are_cut`, it finds where they have their samples.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        share: Callable[[], tuple[int, int]],
        seed: Callable[[], int],
        on_batch: Callable[[Shard], None],
        are_cut: bool = True,
    ) -> None:
        super().__init__(loader)
        self._on_batch = on_batch
        self._shard_sampler = _ShardSampler(loader.batch_sampler, share, seed)
        self._loader = DataLoader(
            _ShardDataset(loader.dataset, loader.collate_fn, are_cut),
            batch_size=None,
            sampler=self._shard_sampler,
            collate_fn=_identity,
            **{option: getattr(loader, option) for option in _KEPT_OPTIONS},
        )

    def _unpack(self, item: tuple[Any, Shard]) -> Any:
        batch, shard = item
        whole = shard._replace(rank=0, ranks=1)
        self._on_batch(shard._replace(load_whole=lambda: self._loader.dataset[whole][0]))
        return batch

    def __iter__(self) -> Iterator[Any]:
        return map(self._unpack, self._loader)

    def iter_from(self, batches: int) -> Iterator[Any]:
        """Iterates over the rest of an epoch, skipping its first `batches` without loading them."""
        self._shard_sampler.skip = batches
        # Starting workers draws a random number, and persistent workers start only once. A separate
        # generator keeps that draw from affecting any sampler.
        self._loader.generator = torch.Generator()
        return iter(self)


def have_equal_shards(loaders: Sequence[Any]) -> bool:
    """Whether the loaders' batches always have the same size, and each sample is its own."""
    if not all(type(each) is ShardedLoader and each.batch_size for each in loaders):
        return False
    sizes = {(each.batch_size, len(each.sampler), each.drop_last) for each in loaders}
    return len(sizes) == 1 and not any(_looks_at_batch(x.dataset, x.collate_fn) for x in loaders)


class _DimsFinder:
    """A `collate_fn` that also says where its batches have their samples."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self._dims: Dims | None = None

    def __call__(self, samples: list[Any]) -> tuple[Any, Dims]:
        if self._dims is None:
            with preserve_rng_state(_CPU):
                self._dims = find_dims(self._collate, samples)
        return self._collate(samples), self._dims


class _CollatedStream(LoaderWrapper):
    """Yields the whole batches of a loader that cannot be sharded, and reports their `Dims`."""

    def __init__(self, loader: DataLoader[Any], on_batch: Callable[[Shard | Dims], None]) -> None:
        super().__init__(loader)
        self._loader, self._on_batch = copy.copy(loader), on_batch
        self._loader.collate_fn = _DimsFinder(loader.collate_fn)

    def __iter__(self) -> Iterator[Any]:
        for batch, dims in self._loader:
            self._on_batch(dims)
            yield batch


def wrap_loader(
    loader: Any,
    share: Callable[[], tuple[int, int]],
    seed: Callable[[], int],
    on_batch: Callable[[Shard | Dims], None],
    are_cut: bool = True,
) -> Any:
    """Returns a `ShardedLoader` if it can. Any other loader gives every rank the whole batch."""
    if _can_shard(loader):
        return ShardedLoader(loader, share, seed, on_batch, are_cut)
    collates = type(loader) is DataLoader and loader.batch_sampler is not None
    if are_cut and collates and _looks_at_batch(None, loader.collate_fn):
        return _CollatedStream(loader, on_batch)
    return loader
