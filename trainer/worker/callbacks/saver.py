"""Decides when a run saves, and collects what goes into the checkpoint."""

import math
import os
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from shoal.strategies.compat import has_values, lazy_clone
from shoal.strategies.errors import ShoalWarning
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.parallel.sharding.dtensors import local
from shoal.trainer import compat
from shoal.trainer.checkpoints import catalog, state
from shoal.trainer.checkpoints.extra_state import ExtraState
from shoal.trainer.protocol.checkpoint import CheckpointMetadata, Position, Score
from shoal.trainer.protocol.events import Send
from shoal.trainer.protocol.planning import AXES, PLANNED_KEYS
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.worker.callbacks.meters import Meters
from shoal.trainer.worker.callbacks.monitor import Monitor
from shoal.trainer.worker.checkpoint_writer import CheckpointWriter


class Stopped(Exception):
    """Raised on all the ranks at once, after a request to stop and the save that follows it."""


def _held_weights(module: LightningModule) -> list[Tensor]:
    return list(filter(has_values, map(local, module.parameters())))


def _flush_loggers(trainer: Trainer) -> None:
    """Flushes the loggers, so that their curves reach this step even if the run then dies."""
    for logger in trainer.loggers:
        try:
            logger.save()
            getattr(getattr(logger, "experiment", None), "flush", lambda: None)()
        except Exception as error:  # which must not cost the checkpoint
            warnings.warn(f"{type(logger).__name__} cannot save: {error!r}", ShoalWarning, 1)


class Saver(Callback):
    """Saves a checkpoint periodically, at a new best `monitor` metric, on a stop and at the end.

    `folder` is the run's, or a local substitute on a machine that cannot see that.

    A step is saved before its validation, which could fail. The validation loss and the callbacks'
    updated state are added at the start of the next batch. A new best is saved only then.

    Where hooks keep weights of their own, as an average does, an epoch's last step is saved only
    then too, or in `finish`: the hooks at an epoch's end or the run's may change those weights.
    """

    def __init__(
        self,
        spec: RunSpec,
        folder: Path,
        assets: dict[str, str],
        meters: Meters,
        monitor: Monitor,
        send: Send,
    ) -> None:
        self._spec, self._folder, self._assets = spec, folder, assets
        self._meters, self._monitor, self._send = meters, monitor, send
        self._working_folder = os.getcwd()
        self._position = spec.start.position if spec.start else Position()
        self._saved_step = self._step_before = self._position.step
        self._first_step = self._position.step + 1
        self._best = spec.start.best_loss if spec.start else math.inf
        self._between_steps = True
        self._is_best = False
        self._awaits_validation = False
        self._score: Score | None = None  # of this step, once it is validated
        self._extras = ExtraState()
        self._writer: CheckpointWriter
        self._has_stepped = self._is_put_off = False
        self._at_end: list[Tensor] = []  # the weights, when the last step has to wait for `finish`

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._writer = CheckpointWriter(
                self._spec, strategy_of(trainer), self._folder, self._assets, self._send
            )
            compat.after_batch_hooks(trainer, partial(self._after_step, trainer))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._writer.check()
        if self._between_steps and (self._is_best or self._is_put_off):
            self._save(trainer, is_last=False)
        if self._between_steps and self._score is not None:
            self._update_metadata(trainer)
        self._between_steps = False

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._position.step:
            return
        ends_epoch, self._step_before = trainer.is_last_batch, self._position.step
        self._position = Position(
            step=trainer.global_step,
            epoch=trainer.current_epoch + ends_epoch,
            batch=0 if ends_epoch else batch_idx + 1,
            batches=compat.batches_done(trainer),
        )
        self._awaits_validation = compat.is_validation_due(trainer)
        self._between_steps, self._score, self._is_best = True, None, False
        self._has_stepped = True

    def _after_step(self, trainer: Trainer) -> None:
        if not self._has_stepped:
            return
        self._has_stepped, every = False, self._spec.config.save_every_n_steps
        is_last = trainer.global_step >= (self._spec.total_steps or math.inf)
        if is_last or (every and trainer.global_step // every > self._step_before // every):
            ends_epoch = is_last or not self._position.batch
            self._is_put_off = ends_epoch and self._extras.collect(trainer).keeps_weights
            if not self._is_put_off:
                self._save(trainer, is_last or strategy_of(trainer).stop_agreed)
        elif every and self._step_before == self._first_step - 1:
            self._prepare(trainer, every * (trainer.global_step // every + 1))
        self._stop_if_agreed(trainer)

    def _prepare(self, trainer: Trainer, due: int) -> None:
        """Gets ready to save step `due`. The optimizer has its state only after a first step."""
        config, total = self._spec.config, self._spec.total_steps or math.inf
        if config.save_in_background and config.keep_checkpoints and due < total:
            held = (entry for entry in state.entries(trainer, {}) if isinstance(entry[1], Tensor))
            tensors, _ = state.encode(held)
            self._writer.prepare(tensors, state.trained_keys(trainer, tensors))

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Such hooks may have swapped their weights for the module's, until the validation ends.
        if strategy_of(trainer).stop_agreed and not self._extras.collect(trainer).keeps_weights:
            self._stop_if_agreed(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        score = self._monitor.score
        if trainer.sanity_checking or not self._between_steps or score is None:
            return
        self._score, self._awaits_validation = score, False
        self._is_best, self._best = score.cost < self._best, min(self._best, score.cost)
        if trainer.state.fn != "fit":
            self._update_metadata(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._writer.wait()
        if not self._between_steps:
            return
        extras = self._extras.collect(trainer)
        if extras.keeps_weights and not extras.replaces_weights:
            self._at_end = list(map(lazy_clone, _held_weights(module)))
        else:
            self._save(trainer, is_last=True)
            self._update_metadata(trainer)

    def on_exception(self, trainer: Trainer, module: LightningModule, _: BaseException) -> None:
        if hasattr(self, "_writer"):  # the steps that it has are not to be lost with this one
            self._writer.wait_after_failure()

    def finish(self, trainer: Trainer, module: LightningModule) -> None:
        """Saves the last step if `on_train_end` has not. Call it after the other callbacks' own."""
        if not self._between_steps or self._position.step == self._saved_step:
            return
        now, before, self._at_end = _held_weights(module), self._at_end, []
        has_changed = not all(map(torch.equal, now, before))
        if any(strategy_of(trainer).gather_objects(has_changed)):
            self._score = self._meters.validated_at = None  # so that it is validated again
        self._save(trainer, is_last=True)
        self._update_metadata(trainer)

    def _loss(self) -> float | None:
        loss = self._meters.val_scores.get("loss", math.nan)
        return loss if self._score is not None and math.isfinite(loss) else None

    def _may_record_score(self) -> bool:
        """Whether this step's checkpoint may take the score.

        One that an earlier job saved keeps its own, by which it may be the best of that search.
        """
        start, limit = self._spec.start, self._spec.config.trainer.limit_val_batches
        if start is None or start.position.step != self._position.step:
            return True
        saved = start.checkpoint.metadata
        return saved.monitored is None and saved.has_same_validation(saved.val_fingerprint, limit)

    def _update_metadata(self, trainer: Trainer) -> None:
        """Adds the validation loss and the callbacks' state to this step's checkpoint, if any."""
        step, changes, values = self._position.step, dict[str, Any](), {}
        exists = step == self._saved_step or catalog.folder_for(self._folder, step).exists()
        if not (trainer.is_global_zero and self._spec.config.keep_checkpoints and exists):
            return
        if self._score is not None and self._may_record_score():
            changes = {"val_loss": self._loss(), "score": self._score, "awaits_validation": False}
            changes["val_fingerprint"] = self._spec.val_fingerprint
        if trainer.state.fn == "fit":
            values = state.encode(self._extras.without_weights(trainer))[1]
            changes["stopped_early"] = trainer.should_stop
        _flush_loggers(trainer)
        self._writer.update(step, changes, values)

    def _stop_if_agreed(self, trainer: Trainer) -> None:
        if self._between_steps and strategy_of(trainer).stop_agreed:
            self._save(trainer, is_last=True)
            raise Stopped

    def _save(self, trainer: Trainer, is_last: bool) -> None:
        """`is_last` says that no step follows, so that the save is awaited."""
        config, start = self._spec.config, time.perf_counter()
        self._writer.wait() if is_last else None
        if self._position.step == self._saved_step or not config.keep_checkpoints:
            return
        extras, self._is_put_off = self._extras.collect(trainer), False
        tensors, values = state.encode([*state.entries(trainer, extras.weights), *extras.entries])
        _flush_loggers(trainer) if trainer.is_global_zero else None
        trained, metadata = state.trained_keys(trainer, tensors), self._metadata(trainer, values)
        self._writer.save(tensors, trained, metadata, config.save_in_background and not is_last)
        self._saved_step = self._position.step
        self._meters.exclude(time.perf_counter() - start)

    def _metadata(self, trainer: Trainer, values: dict[str, Any]) -> CheckpointMetadata:
        spec, rows = self._spec, strategy_of(trainer).stage_table
        config = spec.config.model_dump()
        choice = {"ranks": spec.placement.ranks} | {key: config[key] for key in PLANNED_KEYS}
        if spec.asked is not None:
            choice |= {"strategy": spec.config.strategy.name, "shard": spec.config.strategy.shard}
            choice |= spec.config.strategy.model_dump(include=set(AXES))
            choice["fixed"] = spec.fixed_keys
            config |= spec.asked.model_dump(include={"strategy", *PLANNED_KEYS})
        return CheckpointMetadata(
            position=self._position,
            train_loss=self._meters.train_loss,
            val_loss=self._loss(),
            score=self._score,
            config=config | dict.fromkeys(spec.auto_keys, "auto"),
            choice=choice,
            classes=spec.classes,
            data_fingerprint=spec.train_fingerprint,
            val_fingerprint=spec.val_fingerprint,
            awaits_validation=self._awaits_validation,
            stages=spec.layout.ranks if spec.layout else None,
            balance=[len(row.layers) for row in rows] if spec.layout else None,
            working_folder=self._working_folder,
            base_checksum=spec.base_checksum,
            versions=spec.versions,
            values=values,
            files={},
        )
