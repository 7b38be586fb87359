"""Reads the `monitor` metric after each validation, and steps a plateau scheduler with it."""

import math
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from shoal.strategies.errors import ShoalError, ShoalWarning, closest
from shoal.trainer.config.monitor import mode_of
from shoal.trainer.protocol.checkpoint import Score
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.worker.builders import NOT_BY_LIGHTNING
from shoal.trainer.worker.callbacks.meters import Meters


class Monitor(Callback):
    def __init__(self, spec: RunSpec, meters: Meters) -> None:
        config, self._trains = spec.config, spec.trains
        self._name, self._mode = config.monitor, mode_of(config.monitor, config.monitor_mode)
        self._meters = meters
        self.score: Score | None = None  # of the last validation, if it is finite

    def _without_targets(self, trainer: Any) -> None:
        """Ends a job that depends on the validation's score. Any other goes on without one."""
        cause = "The validation data has no targets, and so no loss."
        fix = "Check its labels, of which -100 is ignored; or try trainer.limit_val_batches=null."
        is_watched = any(getattr(each, "monitor", None) for each in trainer.callbacks)
        is_watched |= any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs)
        if is_watched or not self._trains:
            raise ShoalError(f"{cause}\n{fix}")
        warnings.warn(f"{cause} {fix}", ShoalWarning, stacklevel=1)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._meters.val_lacks_targets:
            self.score = None
            return None if trainer.sanity_checking else self._without_targets(trainer)
        scores = {f"val_{name}": value for name, value in self._meters.val_scores.items()}
        if self._name not in scores and self._name != "val_loss":
            raise ShoalError(
                f"monitor={self._name} is not among this run's metrics, {', '.join(scores)}.\n"
                f"Try monitor={closest(self._name, scores) or 'val_loss'}."
            )
        value = scores.get(self._name, math.nan)
        is_finite = math.isfinite(value)
        self.score = Score(name=self._name, value=value, mode=self._mode) if is_finite else None
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            for each in trainer.lr_scheduler_configs:
                if each.frequency == NOT_BY_LIGHTNING:
                    each.scheduler.step(value)  # type: ignore[arg-type]
