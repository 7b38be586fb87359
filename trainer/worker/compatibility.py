"""The preflight checks of a job against the checkpoint that it resumes or evaluates."""

import math
from dataclasses import replace

from torch import nn

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.checkpoints import resume_config, weights
from shoal.trainer.checkpoints.catalog import is_here
from shoal.trainer.data.loaders import Data
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.worker import run_length


def _saved_balance(spec: RunSpec) -> list[int] | None:
    """Returns the checkpoint's balance if `balance=auto` and the pipeline has the same shape.

    Timing the layers again could move a stage boundary, and so change the order of some sums.
    """
    assert spec.start is not None
    metadata, layout = spec.start.checkpoint.metadata, spec.layout
    if layout is None or spec.config.strategy.balance != "auto" or metadata.balance is None:
        return None
    same_shape = (metadata.stages, len(metadata.balance)) == (layout.ranks, layout.stages)
    same_blocks = metadata.config["strategy"].get("blocks") == spec.config.strategy.blocks
    return metadata.balance if same_shape and same_blocks else None


def check_against_checkpoint(
    spec: RunSpec, model: nn.Module, data: Data, notices: list[str]
) -> RunSpec:
    """Refuses a job that does not match its checkpoint, and adds notices of what has changed.

    Returns the spec with its start point adjusted, and with the saved balance if that applies.
    """
    assert spec.start is not None
    config, checkpoint, position = spec.config, spec.start.checkpoint, spec.start.position
    metadata = checkpoint.metadata
    weights.check_base(model, spec.base_checksum, checkpoint)
    if is_here(checkpoint):
        weights.matching_weights(model, checkpoint)
    if None not in (metadata.classes, spec.classes) and metadata.classes != spec.classes:
        raise ShoalError(
            f"The data's classes are not those that {checkpoint.folder} was trained on.\n"
            f"Use the same classes, or start a new run with init_from={checkpoint.folder}."
        )
    if not spec.trains:
        if data.val is None:
            raise ShoalError("There is no validation data to score.\nTry data.val_path=PATH.")
        notices += resume_config.notices(checkpoint, config, within="model.")
        if metadata.val_fingerprint not in (None, spec.val_fingerprint):
            notices.append("This is not the data that the run was validated on.")
        return replace(spec, balance=_saved_balance(spec))

    notices += resume_config.notices(checkpoint, config)
    if metadata.data_fingerprint != spec.train_fingerprint:
        notices.append(
            f"The training data has changed, from {metadata.data_fingerprint} to "
            f"{spec.train_fingerprint}. The run goes on with the new data."
        )
    if position.batch >= run_length.count_batches(data.train, config.trainer.limit_train_batches):
        position = position.model_copy(update={"epoch": position.epoch + 1, "batch": 0})
    if spec.total_steps is not None and position.step >= spec.total_steps:
        notices.append(
            f"The run has had its {plural(position.step, 'step')}. To train on, raise "
            f"trainer.{'max_steps' if config.trainer.max_steps else 'max_epochs'}."
        )
    elif resume_config.stays_stopped(checkpoint, config):
        notices.append(
            "The run was stopped early. To train on, change the callbacks or trainer.max_time."
        )
    start = replace(spec.start, position=position)
    before = metadata.config.get("monitor", "val_loss"), metadata.config.get("monitor_mode", "auto")
    is_alike = metadata.has_same_validation(spec.val_fingerprint, config.trainer.limit_val_batches)
    if not is_alike or before != (config.monitor, config.monitor_mode):
        start = replace(start, best_loss=math.inf)
    balance = _saved_balance(spec)
    if balance and spec.auto_keys == ("schedule",) and not config.memory_limit:
        spec = replace(spec, space=None)
    return replace(spec, start=start, balance=balance)
