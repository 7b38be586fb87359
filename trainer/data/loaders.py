"""Turns whatever `data._target_` gives into a training and a validation loader."""

import math
from collections.abc import Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from shoal.strategies.data.sharded_loader import unwrap_subsets
from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.seeds import derive_seed, reseed
from shoal.trainer.config.components import factory, optional_method, wrap_build_errors
from shoal.trainer.config.schema import Config, Node
from shoal.trainer.data.mixture import Mixture
from shoal.trainer.data.sampler import LengthGroupedSampler, ShuffleSampler, permute
from shoal.trainer.system import hub

MODEL_ARGUMENTS = ("vocab_size", "num_classes", "max_len")  # that a data set's attributes can fill


@dataclass
class Data:
    """The training and validation loaders, and what the model needs to know of the data."""

    train: Any
    val: Any  # None if there is nothing to validate on
    model_arguments: dict[str, int]  # those of MODEL_ARGUMENTS that it has
    classes: list[str] | None = None  # the labels' names
    module: Any = None  # the user's data module, whose hooks Lightning must call
    source: Any = None  # that module or the training set, which may have optional methods

    @property
    def val_names(self) -> list[str]:
        """Of a mixture's sources, each of which has a validation loader."""
        return list(self.val) if self.module is None and isinstance(self.val, dict) else []

    def datasets(self) -> list[Any]:
        """Of the training loader, and of each validation loader."""
        loaders = self.val.values() if self.val_names else [self.val]
        return [
            getattr(each, "dataset", None) for each in (self.train, *loaders) if each is not None
        ]


def _model_arguments(*owners: Any) -> dict[str, int]:
    found = {
        name: getattr(owner, name, None)
        for owner in owners
        for name in MODEL_ARGUMENTS
        if hasattr(owner, name)
    }
    return {name: int(value) for name, value in found.items() if hasattr(value, "__index__")}  # type: ignore[arg-type]


def _hold_out(whole: Any, config: Config) -> tuple[Any, Any]:
    """Splits off a random `data.val_fraction` of a map-style data set, for validation."""
    if isinstance(whole, IterableDataset) or len(whole) < 2 or not config.data.val_fraction:
        return whole, None
    count, fraction, seed = (
        len(whole),
        config.data.val_fraction,
        derive_seed(config.seed, "hold out"),
    )
    if config.data.hold_out_by == "position":
        order, held = permute(range(count), count, seed), max(1, round(count * fraction))
        return Subset(whole, order[min(held, count - 1) :]), Subset(
            whole, order[: min(held, count - 1)]
        )
    # One of each run of 1 / fraction samples, so that appending some moves none into validation.
    draws = np.random.default_rng(seed).random(math.ceil(count * fraction))
    places = np.unique(((np.arange(len(draws)) + draws) / fraction).astype(np.int64))
    val = places[(places > 0) & (places < count)].tolist() or [count - 1]
    return Subset(whole, np.setdiff1d(np.arange(count), val).tolist()), Subset(whole, val)


def _sampler(samples: Any, config: Config, training: bool) -> Any:
    """Samples that give their lengths are grouped by them, in validation always in one order."""
    sources = (
        [*zip(samples.sizes, samples.counts, strict=True)] if isinstance(samples, Mixture) else []
    )
    if sources and not config.data.shuffle:
        raise ShoalError("data.weights draws from its sources at random.\nTry data.shuffle=true.")
    if isinstance(samples, IterableDataset) or (training and not config.data.shuffle):
        return None
    method = optional_method(unwrap_subsets(samples), "sample_lengths")
    if method is None or (lengths := method()) is None:
        return ShuffleSampler(len(samples), config.seed, sources) if training else None
    lengths = np.asarray(lengths)[samples.indices if isinstance(samples, Subset) else slice(None)]
    size = (not training and config.data.val_batch_size) or config.data.batch_size
    sampler = LengthGroupedSampler(lengths, size, config.seed, sources)
    return sampler if training else list(sampler)


def _loader(samples: Any, config: Config, training: bool, pinned: bool) -> Any:
    settings = config.data
    by_index = training and not isinstance(samples, IterableDataset)
    return DataLoader(
        samples,
        settings.batch_size if training else settings.val_batch_size or settings.batch_size,
        sampler=_sampler(samples, config, training),
        num_workers=settings.num_workers,
        collate_fn=getattr(unwrap_subsets(samples), "collate_fn", None),
        pin_memory=pinned,
        drop_last=training and settings.drop_last,
        # An iterable data set's workers would carry their RNG state into the next epoch.
        persistent_workers=by_index and settings.num_workers > 0,
    )


def _from_module(module: Any, prepare: bool) -> Data:
    from lightning.pytorch import LightningDataModule

    from shoal.strategies.packages import adopted

    module = adopted(module)
    if prepare:
        module.prepare_data()
    module.setup("fit")
    validates = type(module).val_dataloader is not LightningDataModule.val_dataloader
    validates |= "val_dataloader" in vars(module)
    train, val = module.train_dataloader(), module.val_dataloader() if validates else None
    return Data(
        train,
        val,
        _model_arguments(getattr(train, "dataset", None), module),
        module=module,
        source=module,
    )


def _check_samples(samples: Any, name: str) -> None:
    indexed = isinstance(samples, Sized) and hasattr(samples, "__getitem__")
    if not indexed and not isinstance(samples, IterableDataset):
        raise ShoalError(
            f"{name} gave a {type(samples).__name__}, which is not data.\nReturn a Dataset with a "
            "length, an IterableDataset, a (training, validation) pair of them, or a "
            "LightningDataModule."
        )


def open_data(
    config: Config, prepare: bool = False, pinned: bool = False, replaced: Node | None = None
) -> Data:
    """Builds the data that the config names, with any `replaced` arguments, and its loaders.

    `prepare` calls a data module's `prepare_data`. Only the preflight check sets it.
    """
    node, name = config.data.node | (replaced or {}), config.data.node["_target_"]
    reseed(config.seed, torch.device("cpu"))  # so that random data is the same on every rank
    with wrap_build_errors("data", node), hub.pinned(config.revisions):
        made = factory(node, "data")()
        if hasattr(made, "train_dataloader"):
            return _from_module(made, prepare)
        train, val = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        _check_samples(train, name)
        model_arguments, names = _model_arguments(train), getattr(train, "classes", None)
        classes = list(map(str, names)) if isinstance(names, list | tuple) else None
        if classes:  # as torchvision's data sets have it
            model_arguments.setdefault("num_classes", len(classes))
        if config.data.val is not None:
            val = factory(config.data.val, "data.val")()
        elif train is made and config.trainer.limit_val_batches != 0:
            train, val = _hold_out(train, config)
        if val is not None:
            _check_samples(val, name)
        load = partial(_loader, config=config, training=False, pinned=pinned)
        each = val if isinstance(train, Mixture) and isinstance(val, dict) else {}

        least = config.data.batch_size if config.data.drop_last else 1
        if isinstance(train, Sized) and len(train) < least:
            raise ShoalError(
                f"{name} has {plural(len(train), 'training sample')}, which makes no batch.\n"
                + ("Try data.drop_last=false." if len(train) else "Check its data.* settings.")
            )
        validates = val is not None and (not isinstance(val, Sized) or len(val) > 0)
        return Data(
            _loader(train, config, True, pinned),
            {key: load(own) for key, own in each.items()} or (load(val) if validates else None),
            model_arguments,
            classes,
            source=unwrap_subsets(train),
        )
