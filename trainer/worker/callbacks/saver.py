"""Decides when a run saves, and has its ranks write one checkpoint together."""

import contextlib
import math
import os
import shutil
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from shoal.strategies.base import strategy_of
from shoal.strategies.compat import has_values, lazy_clone
from shoal.strategies.distributed import DistributedStrategy
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer import compat
from shoal.trainer.checkpoints import catalog, state, tensor_store
from shoal.trainer.checkpoints.extra_state import ExtraState
from shoal.trainer.protocol.checkpoint import ASSETS, TENSORS, CheckpointMetadata, Position, Score
from shoal.trainer.protocol.events import Notice, Saved, Send
from shoal.trainer.protocol.planning import PLANNED_KEYS
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system.files import NO_ROOM, fsync
from shoal.trainer.worker.callbacks.meters import Meters
from shoal.trainer.worker.callbacks.monitor import Monitor
from shoal.trainer.worker.file_transfer import send_files

_FULL = "the disk is full, or does not take the file"
_NO_ROOM_REASONS = (_FULL, *map(os.strerror, NO_ROOM))
_RETRY_PAUSE_S = 1.0


class Stopped(Exception):
    """Raised on all the ranks at once, after a request to stop and the save that follows it."""


class _NoRoom(ShoalError):
    """A save has failed on a full disk."""


def _failure_reason(error: BaseException) -> str:
    """Returns the operating system's reason for a failed write, which torch's errors wrap."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    if cause is not None and cause.errno:
        return os.strerror(cause.errno)
    if "unexpected pos" in str(error) or "write failed" in str(error):
        return _FULL
    return repr(error)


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
        self._is_remote = folder != Path(spec.config.run_dir)
        self._position = spec.start.position if spec.start else Position()
        self._saved_step = self._position.step
        self._best = spec.start.best_loss if spec.start else math.inf
        self._between_steps = True
        self._is_best = False
        self._awaits_validation = False
        self._score: Score | None = None  # of this step, once it is validated
        self._extras = ExtraState()
        self._has_stepped = self._is_put_off = False
        self._at_end: list[Tensor] = []  # the weights, when the last step has to wait for `finish`

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            compat.after_batch_hooks(trainer, partial(self._after_step, trainer))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if self._between_steps and (self._is_best or self._is_put_off):
            self._save(trainer)
        if self._between_steps and self._score is not None:
            self._update_metadata(trainer)
        self._between_steps = False

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._position.step:
            return
        ends_epoch = trainer.is_last_batch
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
        is_last = trainer.global_step == self._spec.total_steps
        if is_last or (every and trainer.global_step % every == 0):
            ends_epoch = is_last or not self._position.batch
            self._is_put_off = ends_epoch and self._extras.collect(trainer).keeps_weights
            if not self._is_put_off:
                self._save(trainer)
        self._stop_if_agreed(trainer)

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
        if not self._between_steps:
            return
        extras = self._extras.collect(trainer)
        if extras.keeps_weights and not extras.replaces_weights:
            self._at_end = [lazy_clone(p) for p in module.parameters() if has_values(p)]
        else:
            self._save(trainer)
            self._update_metadata(trainer)

    def finish(self, trainer: Trainer, module: LightningModule) -> None:
        """Saves the last step if `on_train_end` has not. Call it after the other callbacks' own."""
        if not self._between_steps or self._position.step == self._saved_step:
            return
        now, before, self._at_end = filter(has_values, module.parameters()), self._at_end, []
        has_changed = not all(map(torch.equal, now, before))
        if any(strategy_of(trainer).gather_objects(has_changed)):
            self._score = self._meters.validated_at = None  # so that it is validated again
        self._save(trainer)
        self._update_metadata(trainer)

    def _loss(self) -> float | None:
        loss = self._meters.val_scores.get("loss", math.nan)
        return loss if self._score is not None and math.isfinite(loss) else None

    def _update_metadata(self, trainer: Trainer) -> None:
        """Adds the validation loss and the callbacks' state to this step's checkpoint, if any.

        Errors are ignored, since the checkpoint is valid without them.
        """
        keep, folder = (
            self._spec.config.keep_checkpoints,
            catalog.folder_for(self._folder, self._position.step),
        )
        if not (trainer.is_global_zero and keep and folder.exists()):
            return
        with contextlib.suppress(OSError, ShoalError):
            metadata = catalog.read(folder).metadata
            if self._score is not None:
                metadata.val_loss, metadata.score = self._loss(), self._score
                metadata.awaits_validation = False
                metadata.val_fingerprint = self._spec.val_fingerprint
            if trainer.state.fn == "fit":
                metadata.values |= state.encode(self._extras.without_weights(trainer))[1]
                metadata.stopped_early = trainer.should_stop
            _flush_loggers(trainer)
            catalog.write_metadata(folder, metadata)
            catalog.prune(self._folder, keep)

    def _stop_if_agreed(self, trainer: Trainer) -> None:
        if self._between_steps and strategy_of(trainer).stop_agreed:
            self._save(trainer)
            raise Stopped

    def _run_on_all_ranks(self, trainer: Trainer, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on every rank, and returns all their results.

        If any rank cannot write, the partial checkpoint is deleted and every rank raises.
        """
        result, reason = None, None
        try:
            result = work()
        except (OSError, dcp.CheckpointException) as error:
            reason = _failure_reason(error)
        results, reasons = zip(*strategy_of(trainer).gather_objects((result, reason)), strict=True)
        if reason := next(filter(None, reasons), None):
            if trainer.is_global_zero or self._is_remote:
                catalog.clear_leftovers(self._folder)
            strategy_of(trainer).gather_objects(None)
            raise (_NoRoom if reason in _NO_ROOM_REASONS else ShoalError)(
                f"Cannot save step {self._position.step} in {self._spec.config.run_dir}: "
                f"{reason}.\nMake room there, or mend the folder's rights."
            )
        return list(results)

    def _save(self, trainer: Trainer) -> None:
        if self._position.step == self._saved_step or not self._spec.config.keep_checkpoints:
            return
        start, strategy = time.perf_counter(), strategy_of(trainer)
        extras, self._is_put_off = self._extras.collect(trainer), False
        tensors, values = state.encode([*state.entries(trainer, extras.weights), *extras.entries])
        if nonfinite := next(
            filter(None, strategy.gather_objects(state.first_nonfinite(trainer, tensors))), 0
        ):
            raise ShoalError(
                f"{nonfinite} is not finite after step {self._position.step}, so that step is not "
                "saved.\nTry a lower optimizer.lr, and check the data and the model's gradients."
            )
        patience = self._spec.config.save_retry_s
        deadline = time.perf_counter() + patience
        while True:
            try:
                self._write(trainer, tensors, values)
                break
            except _NoRoom:
                if any(strategy.gather_objects(time.perf_counter() >= deadline)):
                    raise
                self._send(Notice(f"The disk is full. A save waits up to {patience:g} s for room."))
                time.sleep(_RETRY_PAUSE_S)
        self._saved_step = self._position.step
        self._send(Saved(self._saved_step))
        self._meters.exclude(time.perf_counter() - start)

    def _write(self, trainer: Trainer, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        strategy = strategy_of(trainer)
        name = strategy.gather_objects(catalog.new_partial_name())[0]
        folder = self._folder / catalog.FOLDER / name
        group = strategy.host_group if isinstance(strategy, DistributedStrategy) else None
        shards: list[Path] = []

        def write() -> tuple[dict[str, tuple[int, int]], dict[str, Any]]:
            tensor_store.write(tensors, folder, group)
            shards.extend(folder.glob(f"{TENSORS}/__{trainer.global_rank}_*"))
            return {f"{TENSORS}/{file.name}": catalog.size_and_crc(file) for file in shards}, values

        parts = self._run_on_all_ranks(trainer, write)

        def finish() -> None:
            if isinstance(strategy, DistributedStrategy):
                send_files(shards if self._is_remote else [], folder / TENSORS, strategy)
            if self._is_remote:
                shutil.rmtree(folder, ignore_errors=True)
            elif trainer.is_global_zero:
                self._commit(trainer, folder, parts)

        self._run_on_all_ranks(trainer, finish)

    def _commit(self, trainer: Trainer, folder: Path, parts: list[Any]) -> None:
        """Adds the assets and the metadata to `folder`, and renames it to `step_N`.

        It runs on rank 0. `parts` holds each rank's file checksums and non-tensor values.
        """
        for name, text in self._assets.items():
            (folder / ASSETS).mkdir(exist_ok=True)
            (folder / ASSETS / name).write_text(text, encoding="utf-8")
            fsync(folder / ASSETS / name)
        files = {name: sums for of_rank, _ in parts for name, sums in of_rank.items()}
        for file in folder.glob("*/*"):
            if (name := file.relative_to(folder).as_posix()) not in files:
                files[name] = catalog.size_and_crc(file)
        spec, rows = self._spec, strategy_of(trainer).stage_table
        config = spec.config.model_dump()
        metadata = CheckpointMetadata(
            position=self._position,
            train_loss=self._meters.train_loss,
            val_loss=self._loss(),
            score=self._score,
            config=config | dict.fromkeys(spec.auto_keys, "auto"),
            choice={"ranks": spec.placement.ranks} | {key: config[key] for key in PLANNED_KEYS},
            classes=spec.classes,
            data_fingerprint=spec.train_fingerprint,
            val_fingerprint=spec.val_fingerprint,
            awaits_validation=self._awaits_validation,
            stages=spec.layout.ranks if spec.layout else None,
            balance=[len(row.layers) for row in rows] if spec.layout else None,
            working_folder=self._working_folder,
            base_checksum=spec.base_checksum,
            versions=spec.versions,
            values={key: value for _, of_rank in reversed(parts) for key, value in of_rank.items()},
            files=dict(sorted(files.items())),
        )
        catalog.write_metadata(folder, metadata)
        for each in (*folder.glob("*/"), folder):
            fsync(each)
        _flush_loggers(trainer)
        folder.rename(catalog.folder_for(self._folder, self._position.step))
        fsync(folder.parent)
        catalog.prune(self._folder, spec.config.keep_checkpoints)
