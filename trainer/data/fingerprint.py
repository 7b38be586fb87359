"""Fingerprints: short descriptions of a data set, to tell whether two copies of it differ."""

import zlib
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shoal.strategies.data import batches
from shoal.strategies.data.sharded_loader import unwrap_subsets
from shoal.strategies.seeds import preserve_rng_state, reseed

_CPU = torch.device("cpu")


def _sampled_checksum(samples: Any, collate: Any, max_samples: int) -> int:
    checksum = 0
    with preserve_rng_state(_CPU):
        reseed(0, _CPU)
        for index in range(0, len(samples), len(samples) // max_samples + 1):
            checksum = zlib.crc32(
                batches.fingerprint(collate([samples[index]])).to_bytes(4), checksum
            )
    return checksum


class Fingerprint:
    """Describes a loader's data. A data set's own `fingerprint()` is used, and called only once."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._own: int | None = None

    def describe(self, max_samples: int) -> str:
        """Returns the data's length and a checksum of up to `max_samples` spread over it.

        An iterable data set is not read, as that might exhaust it. The ranks compare its batches
        during training instead.
        """
        loaders = self._loader.values() if isinstance(self._loader, dict) else ()
        if loaders and all(hasattr(getattr(each, "dataset", None), "kind") for each in loaders):
            return "; ".join(Fingerprint(each).describe(max_samples) for each in loaders)
        loader, samples = self._loader, getattr(self._loader, "dataset", None)
        by_index = getattr(loader, "batch_sampler", None) is not None
        if not by_index or not isinstance(samples, Sized) or isinstance(samples, IterableDataset):
            return "none" if loader is None else "a stream"
        if self._own is None and callable(
            own := getattr(unwrap_subsets(samples), "fingerprint", None)
        ):
            self._own = zlib.crc32(str(own()).encode())
        checksum = self._own
        if checksum is None:
            checksum = _sampled_checksum(samples, loader.collate_fn, max_samples)
        return f"{len(samples):,} samples with the checksum {checksum:08x}"
