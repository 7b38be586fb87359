"""Reads a Trainer's first batch before its loops start, without consuming it."""

import copy
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from shoal.strategies import compat
from shoal.strategies.step.batches import tensors_in


def first_loader(trainer: Trainer) -> Any:
    """The loader that the running loop will start with, or None."""
    assert trainer.state.fn is not None
    loader = compat.loader_of(getattr(trainer, f"{trainer.state.fn.value}_loop"))
    several = isinstance(loader, list | tuple) and loader and isinstance(loader[0], DataLoader)
    return loader[0] if several else loader


def _is_one_shot(loader: Any) -> bool:
    samples = getattr(loader, "dataset", None)
    repeats_itself = isinstance(samples, IterableDataset) and iter(samples) is iter(samples)
    return repeats_itself or isinstance(loader, Iterator) or isinstance(samples, Iterator)


def first_batch(loader: Any) -> Any:
    """Returns the first batch, or None if there is none or the loader can be read only once."""
    if loader is None or _is_one_shot(loader):
        return None
    owners = (loader, getattr(loader, "sampler", None))
    generators = [g for owner in owners if (g := getattr(owner, "generator", None)) is not None]
    states = [generator.get_state() for generator in generators]
    try:
        # A copy, so that persistent workers do not outlive this call.
        return next(iter(copy.copy(loader) if isinstance(loader, DataLoader) else loader), None)
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def samples_in(loader: Any, batch: Any) -> int:
    """Returns the number of samples in a full batch. `batch`, the first, may be a short one."""
    size = getattr(loader, "batch_size", None) or 0
    rows = Counter(len(tensor) for tensor in tensors_in(batch) if tensor.dim())
    return (
        max(size, next(iter(rows)))
        if len(rows) == 1
        else size or max(rows, key=rows.__getitem__, default=1)
    )


def loading_seconds(loader: Any) -> float:
    """Measures the time to load one batch, leaving out the start of the epoch.

    With workers it is 0, as they are assumed to keep ahead of training.
    """
    if getattr(loader, "num_workers", 0):
        return 0.0
    marks = [time.perf_counter() for _ in zip(range(4), loader, strict=False)]
    return (marks[-1] - marks[0]) / max(1, len(marks) - 1)
