"""Ends a run whose data has run out."""

import warnings

from lightning.pytorch import Callback, LightningModule, Trainer

from shoal.strategies.errors import ShoalError, ShoalWarning, plural


class StopOnEmptyEpoch(Callback):
    """Stops training after an epoch with no optimizer step.

    Lightning would loop over empty epochs for ever, waiting for `max_steps`.
    """

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._steps_before = trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step > self._steps_before or trainer.should_stop:
            return
        if not trainer.global_step:
            raise ShoalError("The training data gave no batch.\nCheck its data.* settings.")
        text = f"The data ran out after {plural(trainer.global_step, 'step')}."
        warnings.warn(text, ShoalWarning, stacklevel=1)
        trainer.fit_loop.max_epochs = 0
