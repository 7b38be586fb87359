"""A few words that are the same for two copies of the data if, as far as can be told, they are."""

import zlib
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from shoal.strategies import batches
from shoal.strategies.seeds import isolated, reseed

_CPU = torch.device("cpu")


def _checksum(samples: Any, collate: Any, most: int) -> int:
    source = samples
    while type(source) is Subset:
        source = source.dataset
    if callable(getattr(source, "fingerprint", None)):
        return zlib.crc32(str(source.fingerprint()).encode())
    checksum = 0
    with isolated(_CPU):
        reseed(0, _CPU)
        for index in range(0, len(samples), len(samples) // most + 1):
            checksum = zlib.crc32(
                batches.fingerprint(collate([samples[index]])).to_bytes(4), checksum
            )
    return checksum


def describe(loader: Any, most: int = 256) -> str:
    """A stream is not read, as that might use it up. The ranks compare its batches as they come."""
    samples = getattr(loader, "dataset", None)
    by_index = getattr(loader, "batch_sampler", None) is not None and isinstance(samples, Sized)
    if not by_index or isinstance(samples, IterableDataset):
        return "none" if loader is None else "a stream"
    assert isinstance(samples, Sized)
    checksum = _checksum(samples, loader.collate_fn, most)
    return f"{len(samples):,} samples with the checksum {checksum:08x}"
