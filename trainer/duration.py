"""How many optimizer steps a run will take."""

import math
from typing import Any

from shoal.trainer.plan import DEFAULT_STEPS
from shoal.trainer.schema import TrainerConfig


def fill_limits(trainer: TrainerConfig) -> None:
    if (trainer.max_steps, trainer.max_epochs, trainer.max_time) == (None, None, None):
        trainer.max_steps = max(DEFAULT_STEPS, trainer.min_steps or 0)
    if type(trainer.val_check_interval) is int and trainer.check_val_every_n_epoch == 1:
        trainer.check_val_every_n_epoch = None  # so that the count runs on across epochs


def _batches_per_epoch(trainer: TrainerConfig, loader: Any) -> float:
    try:
        batches: float = len(loader)
    except (TypeError, NotImplementedError):
        batches = math.inf
    limit = trainer.limit_train_batches
    if limit is None or (isinstance(limit, float) and batches == math.inf):
        return batches
    return min(limit, batches) if isinstance(limit, int) else int(limit * batches)


def total_steps(trainer: TrainerConfig, loader: Any) -> int | None:
    """None if only the clock, or the end of a stream, will tell."""
    if trainer.fast_dev_run:
        return int(trainer.fast_dev_run)
    limits = [trainer.max_steps] if trainer.max_steps not in (None, -1) else []
    batches = _batches_per_epoch(trainer, loader)
    if trainer.max_epochs not in (None, -1) and batches < math.inf:
        assert trainer.max_epochs is not None
        limits.append(trainer.max_epochs * math.ceil(batches / trainer.accumulate_grad_batches))
    return min((limit for limit in limits if limit is not None), default=None)
