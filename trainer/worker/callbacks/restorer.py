"""Restores a Trainer from a checkpoint. Each rank reads only the tensors that it holds.

Lightning's own restoring needs the whole state on every rank, and restarts the epoch's data.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.parallel.sharding.dtensors import shard_like
from shoal.trainer import compat
from shoal.trainer.checkpoints import extra_state, resume_config, state
from shoal.trainer.checkpoints.catalog import is_here
from shoal.trainer.checkpoints.renaming import Renaming
from shoal.trainer.checkpoints.tensor_store import Reader
from shoal.trainer.config.schema import KEYS
from shoal.trainer.protocol.run_spec import RunSpec


@dataclass
class _TensorSource:
    """Reads a checkpoint's tensors. A rank that cannot see it gets them from rank 0, one by one."""

    strategy: Any
    reader: Reader | None
    meta_tensors: dict[str, Tensor]
    stored_keys: dict[str, str]  # the checkpoint's key for each of today's

    def fetch(self, keys: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors that `keys` name, each sharded as the tensor beside its key is.

        Every rank must call it, with its own keys.
        """
        requests = self.strategy.gather_objects([] if self.reader is not None else list(keys))
        for rank, wanted in enumerate(requests if self.strategy.is_global_zero else ()):
            assert self.reader is not None
            for key in wanted:
                dist.send(self.reader[self.stored_keys[key]], rank, self.strategy.host_group)
        for key, like in keys.items():
            if self.reader is not None:
                yield key, shard_like(like, self.reader.read(self.stored_keys[key], like))
            else:
                tensor = torch.empty_like(self.meta_tensors[key], device="cpu")
                dist.recv(tensor, 0, self.strategy.host_group)
                yield key, shard_like(like, tensor)


def _forget_best_scores(trainer: Trainer) -> None:
    for scheduler in (each.scheduler for each in trainer.lr_scheduler_configs):
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.best, scheduler.num_bad_epochs = scheduler.mode_worse, 0


class Restorer(Callback):
    """Loads the training state before `fit`, or only the weights before `validate`."""

    def __init__(self, spec: RunSpec) -> None:
        assert spec.start is not None
        self._spec, self._start = spec, spec.start
        self._metadata = spec.start.checkpoint.metadata
        self._done = False

    def _load_model(self, trainer: Trainer) -> tuple[_TensorSource, dict[str, Any]]:
        checkpoint, strategy = self._start.checkpoint, strategy_of(trainer)
        reader = Reader(checkpoint.folder) if is_here(checkpoint) else None
        if reader is None and trainer.is_global_zero:
            raise ShoalError(
                f"{checkpoint.folder} has gone, as a live run's older checkpoints do.\n"
                "Try again, or name a copy of it."
            )
        on_rank0 = reader.meta_tensors if reader is not None and trainer.is_global_zero else None
        stored = strategy.gather_objects(on_rank0)[0]
        renaming = Renaming(trainer, stored)
        keys, values = (
            {renaming.key(key): key for key in stored},
            renaming.values(self._metadata.values),
        )
        source = _TensorSource(
            strategy, reader, {new: stored[old] for new, old in keys.items()}, keys
        )
        state.load_model(trainer, source.fetch, source.meta_tensors, values)
        self._done = True
        return source, values

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        source, values = self._load_model(trainer)
        current, saved = self._spec.config.model_dump(), self._metadata.config
        keys = ("optimizer", "scheduler", "param_groups", "decay_norms_and_biases")
        unchanged = all(current[key] == saved.get(key, KEYS[key].default) for key in keys)
        position = self._start.position
        # The scheduler is replayed up to this step, so that a new rate or length takes effect.
        with warnings.catch_warnings(action="ignore"):
            for schedule in trainer.lr_scheduler_configs if module.automatic_optimization else ():
                done = position.step if schedule.interval == "step" else position.epoch
                for _ in range(0 if schedule.reduce_on_plateau else done // schedule.frequency):
                    schedule.scheduler.step()  # type: ignore[call-arg]
        state.load_optimizer(trainer, source.fetch, source.meta_tensors, values, unchanged)
        limit = self._spec.config.trainer.limit_val_batches
        is_comparable = self._metadata.has_same_validation(self._spec.val_fingerprint, limit)
        if not is_comparable:  # their best scores are of another validation
            values = {
                k: v for k, v in values.items() if not k.startswith("callbacks/EarlyStopping")
            }
        extra_state.load(trainer, source.fetch, values, unchanged)
        if not is_comparable or saved.get("monitor", "val_loss") != current["monitor"]:
            _forget_best_scores(trainer)
        compat.set_progress(trainer, position.step, position.epoch, position.batches)
        compat.start_epoch_at(trainer, position.batch, self._metadata.awaits_validation)
        trainer.should_stop = resume_config.stays_stopped(self._start.checkpoint, self._spec.config)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # It has no scheduler, a callback has taken that away, or the module steps it by hand.
        if not trainer.lr_scheduler_configs or not module.automatic_optimization:
            state.load_rates(trainer, self._metadata.values)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._done:
            self._load_model(trainer)
            compat.set_global_step(trainer, self._start.position.step)
