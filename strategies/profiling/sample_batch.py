"""Reads a Trainer's first batch before its loops start, without consuming it."""

import copy
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from shoal.strategies import compat
from shoal.strategies.containers import Path, walk, with_items
from shoal.strategies.data.batches import find_samples
from shoal.strategies.data.forked import in_a_fork
from shoal.strategies.data.sample_dims import Dims
from shoal.strategies.data.sharded_loader import Shard, wrap_loader


def first_loader(trainer: Trainer) -> Any:
    """The loader that the running loop will start with, or None."""
    assert trainer.state.fn is not None
    loader = compat.loader_of(getattr(trainer, f"{trainer.state.fn.value}_loop"))
    if trainer.state.fn.value == "fit" or isinstance(loader, DataLoader):
        return loader
    return next(iter(_loaders_in(loader).values()), loader)


def _loaders_in(loader: Any) -> dict[Path, Any]:
    """Those in a list, a dict or a `CombinedLoader`."""
    found = walk(getattr(loader, "iterables", loader))
    return {path: item for path, item in found if isinstance(item, DataLoader)}


def _is_one_shot(loader: Any) -> bool:
    samples = getattr(loader, "dataset", None)
    repeats_itself = isinstance(samples, IterableDataset) and iter(samples) is iter(samples)
    return repeats_itself or isinstance(loader, Iterator) or isinstance(samples, Iterator)


class FirstBatch(NamedTuple):
    batch: Any
    dims: Dims | None
    samples: int  # in a full batch; the first may be a short one


def first_batch(loader: Any) -> FirstBatch | None:
    """Returns None if there is no batch, or the loader can be read only once."""
    if not isinstance(loader, DataLoader) and (loaders := _loaders_in(loader)):
        firsts = {path: first for path, each in loaders.items() if (first := first_batch(each))}
        if len(firsts) < len(loaders):
            return None
        parts = {path: first.batch for path, first in firsts.items()}
        combined = with_items(getattr(loader, "iterables", loader), parts)
        return FirstBatch(combined, None, find_samples(combined, None).size)
    if loader is None or _is_one_shot(loader):
        return None
    return in_a_fork(partial(_read_first, loader, is_forked=True), partial(_read_first, loader))


def _read_first(loader: Any, is_forked: bool = False) -> FirstBatch | None:
    owners = (loader, getattr(loader, "sampler", None))
    generators = [g for owner in owners if (g := getattr(owner, "generator", None)) is not None]
    states = [generator.get_state() for generator in generators]
    reports: list[Shard | Dims] = [{}]
    # A copy, so that persistent workers do not outlive this call.
    own = copy.copy(loader) if isinstance(loader, DataLoader) else loader
    if is_forked and isinstance(own, DataLoader):
        own.multiprocessing_context = None
        vars(own).update(num_workers=0, prefetch_factor=None, persistent_workers=False)
        vars(own).update(timeout=0, pin_memory=False)
    try:
        batches = wrap_loader(own, lambda: (0, 1), int, reports.append)
        if (batch := next(iter(batches), None)) is None:
            return None
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
    dims = reports[-1].dims or {} if isinstance(reports[-1], Shard) else reports[-1]
    size = getattr(loader, "batch_size", None) or 0
    return FirstBatch(batch, dims, max(size, find_samples(batch, dims).size))


def loading_seconds(loader: Any) -> float:
    """Measures the time to load one batch, leaving out the start of the epoch.

    With workers it is 0, as they are assumed to keep ahead of training.
    """
    if getattr(loader, "num_workers", 0):
        return 0.0
    marks = [time.perf_counter() for _ in zip(range(4), loader, strict=False)]
    return (marks[-1] - marks[0]) / max(1, len(marks) - 1)
