"""Puts a Trainer where a checkpoint left off. Each rank reads only the tensors that it holds.

Lightning's own restoring needs the whole state on every rank, and starts the epoch's data anew.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.trainer import resuming
from shoal.trainer.checkpoints import catalog, state
from shoal.trainer.checkpoints.catalog import Checkpoint, Position
from shoal.trainer.checkpoints.tensors import Reader
from shoal.trainer.meters import strategy_of
from shoal.trainer.plan import Plan


def is_here(checkpoint: Checkpoint) -> bool:
    try:
        return catalog.read(checkpoint.folder).facts.files == checkpoint.facts.files
    except ShoalError:
        return False


@dataclass
class _Source:
    """Ranks that cannot see the checkpoint get their tensors from rank 0, one at a time."""

    strategy: Any
    reader: Reader | None
    outlines: dict[str, Tensor]

    def fetch(self, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Every rank calls it."""
        requests = self.strategy.gather_objects([] if self.reader is not None else keys)
        for rank, wanted in enumerate(requests if self.strategy.is_global_zero else ()):
            assert self.reader is not None
            for key in wanted:
                dist.send(self.reader[key], rank, self.strategy.host_group)
        for key in keys:
            if self.reader is not None:
                yield key, self.reader[key]
            else:
                tensor = torch.empty_like(self.outlines[key], device="cpu")
                dist.recv(tensor, 0, self.strategy.host_group)
                yield key, tensor


def _set_counts(tracker: Any, count: int) -> None:
    for name in vars(tracker):
        setattr(tracker, name, count)


def _move_loops(trainer: Trainer, position: Position, validates_first: bool) -> None:
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    _set_counts(fit.epoch_progress.total, position.epoch)
    _set_counts(fit.epoch_progress.current, position.epoch)
    _set_counts(epoch.batch_progress.total, position.batches)
    _set_counts(epoch.automatic_optimization.optim_progress.optimizer.step.total, position.step)
    epoch._batches_that_stepped = position.step

    def reset_once(reset: Any) -> None:
        reset()
        _set_counts(epoch.batch_progress.current, position.batch)
        del vars(epoch)["reset"]
        if validates_first and trainer.enable_validation:
            trainer.validating = True
            epoch.val_loop.run()
            trainer.training = True

    vars(epoch)["reset"] = partial(reset_once, epoch.reset)


class Restorer(Callback):
    def __init__(self, plan: Plan) -> None:
        assert plan.start is not None
        self._plan, self._start = plan, plan.start
        self._facts = plan.start.checkpoint.facts
        self._done = False

    def _load_model(self, trainer: Trainer) -> _Source:
        checkpoint, strategy = self._start.checkpoint, strategy_of(trainer)
        reader = Reader(checkpoint.folder) if is_here(checkpoint) else None
        if reader is None and trainer.is_global_zero:
            raise ShoalError(
                f"{checkpoint.folder} has gone, as a live run's older checkpoints do.\n"
                "Try again, or name a copy of it."
            )
        own = reader.outlines if reader is not None and trainer.is_global_zero else None
        source = _Source(strategy, reader, strategy.gather_objects(own)[0])
        state.load_model(trainer, source.fetch, self._facts.values)
        self._done = True
        return source

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        source, values = self._load_model(trainer), self._facts.values
        now, then = self._plan.config.model_dump(), self._facts.config
        unchanged = all(now[group] == then.get(group) for group in ("optimizer", "scheduler"))
        # The schedule is run again up to this step, so that a new rate or length takes effect.
        with warnings.catch_warnings(action="ignore"):
            for schedule in trainer.lr_scheduler_configs:
                for _ in range(self._start.position.step):
                    schedule.scheduler.step()  # type: ignore[call-arg]
        state.load_optimizer(trainer, source.fetch, source.outlines, values, unchanged)
        state.load_callbacks(trainer, values)
        _move_loops(trainer, self._start.position, self._facts.awaits_validation)
        trainer.should_stop = resuming.stays_stopped(self._start.checkpoint, self._plan.config)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._done:
            self._load_model(trainer)
            progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
            _set_counts(progress.optimizer.step.total, self._start.position.step)
