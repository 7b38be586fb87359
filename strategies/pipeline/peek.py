"""Looks at a Trainer's first batch before its loops start, without using the batch up."""

import copy
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader


def first_loader(trainer: Trainer) -> Any:
    """The loader that the running loop will start with, or None."""
    assert trainer.state.fn is not None
    loop = getattr(trainer, f"{trainer.state.fn.value}_loop")
    if not loop._data_source.is_defined():
        return None
    loader = loop._data_source.dataloader()
    several = isinstance(loader, list | tuple) and loader and isinstance(loader[0], DataLoader)
    return loader[0] if several else loader


def first_batch(loader: Any) -> Any:
    """None if there is no batch, or if the loader can be read only once."""
    if loader is None or any(
        isinstance(source, Iterator) for source in (loader, getattr(loader, "dataset", None))
    ):
        return None
    owners = (loader, getattr(loader, "sampler", None))
    generators = [g for owner in owners if (g := getattr(owner, "generator", None)) is not None]
    states = [generator.get_state() for generator in generators]
    try:
        # A copy, so that persistent workers do not outlive the look.
        return next(iter(copy.copy(loader) if isinstance(loader, DataLoader) else loader), None)
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
