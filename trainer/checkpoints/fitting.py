"""The checks of a planned job against the checkpoint that it starts from."""

import math
import re
from dataclasses import replace

from torch import nn

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer import duration, resuming, weights
from shoal.trainer.checkpoints.restoring import is_here
from shoal.trainer.data.sources import Data
from shoal.trainer.plan import Plan

_RESHAPES = re.compile(r"model\.(?!name |pretrained )")


def _saved_balance(plan: Plan) -> list[int] | None:
    """Timing the layers again could move a cut, and with it the order of some sums."""
    assert plan.start is not None
    facts, layout = plan.start.checkpoint.facts, plan.layout
    if layout is None or plan.config.strategy.balance != "auto" or facts.balance is None:
        return None
    is_alike = (facts.stages, len(facts.balance)) == (layout.ranks, layout.stages)
    return facts.balance if is_alike else None


def fit_to_checkpoint(plan: Plan, model: nn.Module, data: Data, notices: list[str]) -> Plan:
    assert plan.start is not None
    config, checkpoint, position = plan.config, plan.start.checkpoint, plan.start.position
    facts = checkpoint.facts
    if is_here(checkpoint):
        shapes = weights.of_checkpoint(checkpoint).shapes
        if faults := [how for _, how in weights.misfits(model, shapes)]:
            raise weights.does_not_fit(checkpoint.folder, faults)
    if None not in (facts.classes, plan.classes) and facts.classes != plan.classes:
        raise ShoalError(
            f"The data's classes are not those that {checkpoint.folder} was trained on.\n"
            f"Use the same classes, or start a new run with init_from={checkpoint.folder}."
        )
    if not plan.trains:
        if data.val is None:
            raise ShoalError("There is no validation data to score.\nTry data.val_path=PATH.")
        notices += (text for text in resuming.notices(checkpoint, config) if _RESHAPES.match(text))
        if facts.val_fingerprint not in (None, plan.val_fingerprint):
            notices.append("This is not the data that the run was validated on.")
        return replace(plan, balance=_saved_balance(plan))

    notices += resuming.notices(checkpoint, config)
    if facts.data_fingerprint != plan.train_fingerprint:
        notices.append(
            f"The training data has changed, from {facts.data_fingerprint} to "
            f"{plan.train_fingerprint}. The run goes on with the new data."
        )
    if position.batch >= duration.count_batches(data.train, config.trainer.limit_train_batches):
        position = position.model_copy(update={"epoch": position.epoch + 1, "batch": 0})
    if plan.total_steps is not None and position.step >= plan.total_steps:
        notices.append(
            f"The run has had its {plural(position.step, 'step')}. To train on, raise "
            f"trainer.{'max_steps' if config.trainer.max_steps else 'max_epochs'}."
        )
    elif resuming.stays_stopped(checkpoint, config):
        notices.append(
            "The run was stopped early. To train on, change the callbacks or trainer.max_time."
        )
    start = replace(plan.start, position=position)
    if not facts.is_validated_as(plan.val_fingerprint, config.trainer.limit_val_batches):
        start = replace(start, best_loss=math.inf)
    balance = _saved_balance(plan)
    if balance and plan.open_keys == ("schedule",) and not config.memory_limit:
        plan = replace(plan, question=None)
    return replace(plan, start=start, balance=balance)
