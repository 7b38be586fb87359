"""Measures speed, memory and metrics, for the loggers and for the launcher's display."""

import math
import re
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer

from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.lightning.metric_sums import MetricSums
from shoal.strategies.lightning.module_contract import has_own_step
from shoal.trainer.config import units
from shoal.trainer.protocol.events import (
    Measured,
    Notice,
    Send,
    StageRow,
    StagesReady,
    Stepped,
    Validated,
)
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system.memory import peak_memory
from shoal.trainer.worker.callbacks import hyperparameters
from shoal.trainer.worker.callbacks.flops import Flops

WARMUP_STEPS = 2  # these allocate the gradients and the optimizer's state
_HISTORY_STEPS = 10_000
_LEAST_LOSS_SCALE = 2.0**-8  # of the mean, which starts at 2**16
_NO_TARGETS = "That happens where all labels are ignored, as -100 is."


@dataclass
class _Step:
    """One optimizer step, over all of its accumulated batches."""

    sums: MetricSums = field(default_factory=MetricSums)
    samples: int = 0
    seconds: float = 0.0
    data_wait: float = 0.0
    lr: float = 0.0
    grad_norm: torch.Tensor | None = None

    @property
    def loss(self) -> float | None:
        """None if the step had no targets."""
        return self.sums.loss.mean if self.sums.loss.targets else None


def _stopper(trainer: Any) -> str:
    """What has asked the run to stop before its last step."""
    for each in trainer.callbacks:
        if isinstance(each, EarlyStopping) and (
            each.stopped_epoch or each.wait_count >= max(1, each.patience)
        ):
            return "early stopping"
        if isinstance(each, Timer) and (left := each.time_remaining()) is not None and left <= 0:
            return "trainer.max_time"
    return "a callback"


class Meters(Callback):
    """Times each step, and reports the training and validation metrics.

    A step's time runs from the end of the one before, less any validation or save in between.
    """

    reads_only_totals = True  # of the gradients

    def __init__(
        self, spec: RunSpec, flops: Flops, send: Send, sources: Sequence[str] = ()
    ) -> None:
        """`sources` name the validation loaders of a mixture."""
        self._sources = sources
        self.validated_at: int | None = None
        self.train_loss: float | None = None  # of the last step
        self.val_scores: dict[str, float] = {}  # of the last validation
        self.val_lacks_targets = False
        self._spec, self._flops = spec, flops
        self._send = send
        self._step = _Step()
        self._steps_done = spec.start.position.step if spec.start else 0
        self._history: deque[_Step] = deque(maxlen=_HISTORY_STEPS)
        self._unlogged: list[_Step] = []
        self._timer_start = 0.0
        self._loss_scale = 0.0  # at the last logged step
        self._has_passed_limit = False
        self._has_learnt = spec.start is not None  # whether any step has had targets
        self._val_sums, self._val_samples = MetricSums(), 0
        self._logged_before: dict[str, Any] = {}  # when the validation began

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            hyperparameters.log(trainer.loggers, self._spec)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._send(
            StagesReady([StageRow(**asdict(row)) for row in strategy_of(trainer).stage_table])
        )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._timer_start = time.perf_counter()

    def exclude(self, seconds: float) -> None:
        """Leaves `seconds` that were just spent on something else out of this step's time."""
        self._timer_start += seconds

    def _is_logged(self, step: int) -> bool:
        """Under manual optimisation, a batch may have made several steps since the last one."""
        every, before = self._spec.config.trainer.log_every_n_steps, self._steps_done
        return step // every > before // every or not before or step == self._spec.total_steps

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: Any
    ) -> None:
        self._step.lr = float(optimizer.param_groups[0]["lr"])
        if self._is_logged(trainer.global_step + 1):
            self._step.grad_norm = strategy_of(trainer).grad_norm(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, now = self._step, time.perf_counter()
        step.sums.add(strategy_of(trainer).tally.scores)
        step.samples += strategy_of(trainer).samples
        step.seconds += now - self._timer_start
        step.data_wait += max(0.0, strategy_of(trainer).batch_arrived - self._timer_start)
        self._timer_start = now
        if (loss := step.loss) is not None and not math.isfinite(loss):
            raise ShoalError(
                f"The loss is {loss} at step {self._steps_done + 1}.\nTry a lower optimizer.lr or "
                "trainer.gradient_clip_val=1, and check the data for values that are not finite."
            )
        if trainer.global_step == self._steps_done:  # still accumulating
            return
        is_logged = self._is_logged(trainer.global_step)
        self._steps_done, self._step = trainer.global_step, _Step()
        self.train_loss = loss
        self._has_learnt |= loss is not None or not module.automatic_optimization
        if loss is None and "loss" in step.sums.scores:
            self._send(Notice(f"Some steps have no targets, and so no loss. {_NO_TARGETS}"))
        self._history.append(step)
        self._unlogged.append(step)
        self._finish_step(trainer, is_logged)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        is_whole = trainer.is_last_batch or trainer.global_step == self._spec.total_steps
        if is_whole and not self._has_learnt and self._history:
            raise ShoalError(
                f"No step of {self._steps_done} has had a target, so nothing is learnt. "
                f"{_NO_TARGETS}\nCheck the labels of the training data."
            )

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.should_stop and trainer.global_step != self._spec.total_steps:
            self._send(Measured({"stopped_by": _stopper(trainer)}))
        if self._unlogged:  # the run has ended on a step that was not due to be logged
            self._finish_step(trainer, logged=True)

    def _rates(self, steps: list[_Step]) -> dict[str, Any]:
        tokens = (step.sums.loss.targets / step.seconds for step in steps)
        return {
            "samples_per_s": statistics.median(step.samples / step.seconds for step in steps),
            "tokens_per_s": statistics.median(tokens) if self._spec.counts_tokens else None,
        }

    def _mfu(self, rates: dict[str, Any]) -> float | None:
        peak = self._flops.peak_samples_per_s
        return peak and rates["samples_per_s"] / peak

    def _checked_loss_scale(self, trainer: Trainer, norm: float | None) -> float | None:
        """Returns the mean loss's scale. Tells of skipped steps, and ends a run of only those."""
        if (scale := strategy_of(trainer).loss_scale.read()) is None:
            return None
        overflows = norm is not None and not math.isfinite(norm)
        if overflows and scale < _LEAST_LOSS_SCALE:
            raise ShoalError(
                f"The gradients are not finite in step {self._steps_done} at any loss scale, so "
                "nothing is learnt.\nTry trainer.precision=32-true trainer.detect_anomaly=true, "
                "which names the operation if float16's range is not the cause."
            )
        if overflows or scale < self._loss_scale:
            text = (
                "Steps whose float16 gradients overflow are skipped, and each halves "
                "train/loss_scale. That has happened; a few are usual."
            )
            self._send(Notice(text))
        self._loss_scale = scale
        return scale

    def _check_limit(self, peaks: list[int]) -> None:
        """Says once if a GPU has passed `memory_limit`. A CPU's peak is not of tensors alone."""
        limit = self._spec.config.memory_limit
        if limit is None or self._has_passed_limit or self._spec.placement.accelerator != "cuda":
            return
        if max(peaks) > units.bytes_in(limit):
            self._has_passed_limit = True
            text = (
                f"Rank {peaks.index(max(peaks))} has taken {units.size(max(peaks))}, more than "
                f"memory_limit={limit}. The plan does not count longer batches, validation or "
                "kernels' scratch space. A lower limit leaves room for those."
            )
            self._send(Notice(text))

    def _finish_step(self, trainer: Trainer, logged: bool) -> None:
        steps, last, peaks = self._unlogged, self._unlogged[-1], None
        rates = self._rates(steps)
        if logged:
            self._unlogged = []
            wait = statistics.fmean(step.data_wait for step in steps)
            mine = (peak_memory(trainer.strategy.root_device), wait)
            peaks, waits = map(list, zip(*strategy_of(trainer).gather_objects(mine), strict=True))
            self._check_limit(peaks)
            norm = None if last.grad_norm is None else last.grad_norm.item()
            self._log(
                trainer,
                {"train/loss": last.loss, "train/lr": last.lr}
                | {f"train/{k}": v.mean for k, v in last.sums.scores.items() if v.targets}
                | {
                    "train/grad_norm": norm,
                    "train/loss_scale": self._checked_loss_scale(trainer, norm),
                }
                | {f"perf/{name}": rate for name, rate in rates.items()}
                | {"perf/mfu": self._mfu(rates)}
                | {"perf/step_s": statistics.median(step.seconds for step in steps)}
                | {"perf/data_wait_s": max(waits)}
                | {f"memory/peak_bytes/rank{rank}": peak for rank, peak in enumerate(peaks)},
            )
        shown = (
            trainer.progress_bar_metrics if has_own_step(trainer.lightning_module, "train") else {}
        )
        self._send(
            Stepped(
                self._steps_done,
                last.loss,
                **rates,
                peak_memory_bytes=peaks,
                shown=dict(shown),
            )
        )

    def _log(self, trainer: Trainer, values: dict[str, Any]) -> None:
        own = trainer.callback_metrics  # Lightning writes these tags itself
        known = {
            tag: value for tag, value in values.items() if value is not None and tag not in own
        }
        for logger in trainer.loggers:
            logger.log_metrics(known, trainer.global_step)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._val_sums, self._val_samples = MetricSums(), 0
        self._logged_before = dict(trainer.callback_metrics)
        if not self._spec.trains:
            self.on_fit_start(trainer, module)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._val_sums.add(scores := strategy_of(trainer).tally.scores)
        if self._sources and "loss" in scores:
            self._val_sums.add({f"loss_{self._sources[dataloader_idx]}": scores["loss"]})
        self._val_samples += strategy_of(trainer).samples

    def _logged_in_validation(self, trainer: Trainer) -> dict[str, float]:
        return {
            re.sub(r"^val(id|idation)?[_/]|_epoch$", "", name): float(value)
            for name, value in trainer.callback_metrics.items()
            if value is not self._logged_before.get(name) and not name.endswith("_step")
        }

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        sums = self._val_sums.scores
        scores = {name: score.mean for name, score in sums.items() if score.targets}
        self.val_lacks_targets = "loss" in sums and "loss" not in scores
        scores = scores | self._logged_in_validation(trainer) | scores
        if self._sources:  # Lightning has only each loader's own, under its number
            scores = {
                name: value for name, value in scores.items() if "/dataloader_idx_" not in name
            }
            trainer.callback_metrics.update(
                {f"val_{k}": torch.tensor(v) for k, v in scores.items()}
            )
        self.val_scores = scores
        is_unasked = trainer.sanity_checking and not self._spec.config.trainer.num_sanity_val_steps
        if (scores or sums) and not is_unasked:
            self.validated_at = trainer.global_step
            start = self._spec.start
            is_new = start is None or start.position.step != trainer.global_step
            if is_new or (start and start.checkpoint.metadata.val_loss is None):
                self._log(trainer, {f"val/{name}": value for name, value in scores.items()})
            self._send(Validated(trainer.global_step, scores, self._val_samples))
        self._timer_start = time.perf_counter()

    def report(self, trainer: Trainer) -> None:
        """Sends the figures for `summary.json`. Every rank must call it."""
        device = trainer.strategy.root_device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        gathered = strategy_of(trainer).gather_objects((peak_memory(device), name))
        peaks, names = zip(*gathered, strict=True)
        figures: dict[str, Any] = {"peak_memory_bytes": list(peaks)}
        if name is not None:
            figures["hardware"] = self._spec.hardware | {"gpus": list(names)}
        steps = list(self._history)
        if steps := steps[WARMUP_STEPS:] or steps[-1:]:
            figures |= self._rates(steps) | {"passes": strategy_of(trainer).passes}
            figures["fused_head"] = strategy_of(trainer).has_fused_head
            figures["mfu"] = self._mfu(figures)
            figures["step_s"] = statistics.median(step.seconds for step in steps)
            waits = strategy_of(trainer).gather_objects(
                statistics.fmean(s.data_wait for s in steps)
            )
            figures["data_wait_s"] = max(waits)
        self._send(Measured(figures))
