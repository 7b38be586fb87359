"""Makes an epoch's batches depend only on the seed and the epoch, so a run can resume mid-epoch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from shoal.strategies import seeds
from shoal.strategies.data.sharded_loader import LoaderWrapper, ShardedLoader
from shoal.trainer import compat
from shoal.trainer.protocol.checkpoint import Position
from shoal.trainer.system import signals
from shoal.trainer.worker import streams

_CPU = torch.device("cpu")
_END = object()


class EpochLoader(LoaderWrapper):
    """A training loader with its own RNG state, which nothing else draws from.

    In the epoch of `start`, it skips the batches that are already done. A map-style loader skips
    them without loading them; any other has to read them again.
    """

    def __init__(self, loader: Any, seed: int, epoch: Callable[[], int], start: Position) -> None:
        super().__init__(loader)
        self._seed, self._epoch, self._start = seed, epoch, start

    def _batches(self, epoch: int) -> Iterator[Any]:
        loader, skip = self._wrapped, self._start.batch if epoch == self._start.epoch else 0
        seeds.reseed(seed := seeds.derive_seed(self._seed, "epoch", epoch), _CPU)
        compat.set_sampler_epoch(loader, epoch)
        for owner in (loader, getattr(loader, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        if isinstance(loader, ShardedLoader):
            yield from loader.iter_from(skip)
        else:
            yield from itertools.islice(loader, skip, None)

    def __iter__(self) -> Iterator[Any]:
        batches, state = self._batches(self._epoch()), seeds.host_state()
        while True:
            with seeds.preserve_rng_state(_CPU):
                seeds.set_host_state(state)
                batch, state = next(batches, _END), seeds.host_state()
            if batch is _END:
                return
            yield batch


def wrap_loaders(trainer: Trainer, seed: int, start: Position) -> None:
    """Patches the strategy's `process_dataloader` to wrap training loaders in `EpochLoader`.

    It also sets up the workers of every `DataLoader`, for signals and for streams.
    """
    process = trainer.strategy.process_dataloader

    def prepare(loader: Any) -> Any:
        if isinstance(loader, DataLoader):
            own = partial(streams.init_worker, loader.worker_init_fn)
            loader.worker_init_fn = partial(signals.init_loader_worker, own)
        loader = process(loader)
        if not trainer.training:
            return loader
        return EpochLoader(loader, seed, lambda: trainer.current_epoch, start)

    vars(trainer.strategy)["process_dataloader"] = prepare
