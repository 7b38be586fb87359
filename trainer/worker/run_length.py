"""How long a run is, and when it validates."""

import math
from typing import Any

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.schema import DEFAULT_STEPS, TrainerConfig


def fill_limits(trainer: TrainerConfig) -> None:
    """Sets a default `max_steps` if there is no limit, and lets validation span epochs."""
    if (trainer.max_steps, trainer.max_epochs, trainer.max_time) == (None, None, None):
        trainer.max_steps = max(DEFAULT_STEPS, trainer.min_steps or 0)
    if type(trainer.val_check_interval) is int and trainer.check_val_every_n_epoch == 1:
        trainer.check_val_every_n_epoch = None  # Lightning then counts batches across epochs


def count_batches(loader: Any, limit: float | None) -> float:
    """Returns the batches in an epoch under a `limit_*_batches`, or infinity if unknown."""
    try:
        batches: float = len(loader)
    except (TypeError, NotImplementedError):
        batches = math.inf
    if limit is None or (isinstance(limit, float) and batches == math.inf):
        return batches
    return min(limit, batches) if isinstance(limit, int) else int(limit * batches)


def total_steps(trainer: TrainerConfig, loader: Any, is_manual: bool = False) -> int | None:
    """Returns the run's length in optimizer steps, or None if it is not known in advance.

    That is so when only `max_time`, or the end of an iterable data set, ends the run; and of
    epochs under manual optimisation, where a batch may make any number of steps.
    """
    if trainer.fast_dev_run:
        return int(trainer.fast_dev_run)
    limits = [trainer.max_steps] if trainer.max_steps not in (None, -1) else []
    batches = count_batches(loader, trainer.limit_train_batches)
    if trainer.max_epochs not in (None, -1) and batches < math.inf and not is_manual:
        assert trainer.max_epochs is not None
        limits.append(trainer.max_epochs * math.ceil(batches / trainer.accumulate_grad_batches))
    return min((limit for limit in limits if limit is not None), default=None)


def check_limits(trainer: TrainerConfig, train: Any, val: Any) -> None:
    """Refuses batch limits, validation intervals and minimum lengths that cannot be met."""
    for key, loader in (("limit_train_batches", train), ("limit_val_batches", val)):
        if (
            loader is not None
            and (limit := getattr(trainer, key))
            and not count_batches(loader, limit)
        ):
            raise ShoalError(
                f"trainer.{key}={limit} is less than one batch.\nTry trainer.{key}=1, a count."
            )
    batches, every = count_batches(train, trainer.limit_train_batches), trainer.val_check_interval
    if trainer.check_val_every_n_epoch and isinstance(every, int) and every > batches:
        raise ShoalError(
            f"trainer.val_check_interval={every} is more than an epoch, which has {batches}.\n"
            "Try trainer.check_val_every_n_epoch=null, to count across epochs."
        )
    per_epoch = batches / trainer.accumulate_grad_batches
    least = {"min_steps": trainer.min_steps or 0}
    if per_epoch < math.inf:
        least["min_epochs"] = (trainer.min_epochs or 0) * math.ceil(per_epoch)
    for key, needed in least.items():
        if (
            (steps := total_steps(trainer, train)) is not None
            and needed > steps
            and not trainer.fast_dev_run
        ):
            raise ShoalError(
                f"trainer.{key}={getattr(trainer, key)} is more than the run's "
                f"{plural(steps, 'step')}.\nTry trainer.max_steps={needed} trainer.max_epochs=null."
            )
