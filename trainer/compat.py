"""Every private name of Lightning and TensorBoard that the trainer uses.

Shoal saves, restores and answers signals by itself, so it has to reach into the Trainer's loops.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from shoal.strategies.compat import import_private, private, set_private

set_sampler_epoch = import_private("lightning.fabric.utilities.data:_set_sampler_epoch")


def disable_signal_handlers(trainer: Trainer) -> None:
    """Keeps Lightning from exiting unsaved on SIGTERM, and from writing a pickle on SIGUSR1."""
    set_private(private(trainer, "_signal_connector"), "register_signal_handlers", lambda: None)
    set_private(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)


def is_validation_due(trainer: Trainer) -> bool:
    """Whether the Trainer will validate after the training batch that has just ended."""
    should_validate = private(trainer.fit_loop.epoch_loop, "_should_check_val_fx")
    return bool(should_validate(private(trainer.fit_loop, "_data_fetcher")))


def batches_done(trainer: Trainer) -> int:
    """The training batches of all epochs, the one that is ending included."""
    return int(private(trainer.fit_loop.epoch_loop, "total_batch_idx")) + 1


def _set_counters(owner: Any, path: str, count: int) -> None:
    for name in path.split("."):
        owner = private(owner, name)
    for name in vars(owner):
        setattr(owner, name, count)


def set_global_step(trainer: Trainer, step: int) -> None:
    path = "epoch_loop.automatic_optimization.optim_progress.optimizer.step.total"
    if not trainer.lightning_module.automatic_optimization:
        path = "epoch_loop.manual_optimization.optim_step_progress.total"
    _set_counters(trainer.fit_loop, path, step)


def set_progress(trainer: Trainer, step: int, epoch: int, batches: int) -> None:
    """Sets the counts of finished optimizer steps, epochs and batches, before `fit` starts."""
    _set_counters(trainer.fit_loop, "epoch_progress.total", epoch)
    _set_counters(trainer.fit_loop, "epoch_progress.current", epoch)
    _set_counters(trainer.fit_loop, "epoch_loop.batch_progress.total", batches)
    set_global_step(trainer, step)
    stepped = step if trainer.lightning_module.automatic_optimization else batches
    set_private(trainer.fit_loop.epoch_loop, "_batches_that_stepped", stepped)


def start_epoch_at(trainer: Trainer, batch: int, validates_first: bool) -> None:
    """Has the next epoch count from `batch`, after a validation if one is still due."""
    loop = trainer.fit_loop.epoch_loop
    reset: Callable[[], None] = private(loop, "reset")

    def reset_once() -> None:
        reset()
        _set_counters(loop, "batch_progress.current", batch)
        del vars(loop)["reset"]
        if validates_first and trainer.enable_validation:
            trainer.validating = True
            private(loop, "val_loop").run()
            trainer.training = True

    set_private(loop, "reset", reset_once)


def after_batch_hooks(trainer: Trainer, callback: Callable[[], object]) -> None:
    """Calls `callback` after each batch, once the callbacks' and the module's hooks have run."""
    connector = private(trainer, "_logger_connector")
    on_batch_end = connector.on_batch_end
    set_private(connector, "on_batch_end", lambda: (on_batch_end(), callback()))


def replace_event_files(open_file: Callable[[Path], Any]) -> None:
    """Has TensorBoard's writers in this process write local files through `open_file(path)`."""
    module = import_private("tensorboard.summary.writer.event_file_writer:")
    records = import_private("tensorboard.summary.writer.record_writer:RecordWriter")

    def writer(file: Any) -> Any:
        name = os.fsdecode(getattr(file, "filename", None) or file.name)  # TensorFlow's has `name`
        return records(file if "://" in name else open_file(Path(name)))

    set_private(module, "RecordWriter", writer)
