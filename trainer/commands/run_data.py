"""Calls the optional functions of a stored run's data, such as `for_predicting`."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import assets, trust
from shoal.trainer.config.components import locate, parameters_of
from shoal.trainer.data.examples.preferences import FORM_FILE
from shoal.trainer.protocol.checkpoint import Checkpoint


def attribute_of(checkpoint: Checkpoint, name: str, is_trusted: bool = False) -> Any:
    """An attribute of the data's `_target_`, or None."""
    node = checkpoint.metadata.config["data"]
    if not is_trusted:
        trust.check({"data": node}, checkpoint)
    return getattr(locate(node["_target_"], "data"), name, None)


def attribute_if_there(checkpoint: Checkpoint, name: str) -> Any:
    """For a command that can do without the data's code."""
    try:
        return attribute_of(checkpoint, name)
    except ShoalError:
        return None


def was_chat(checkpoint: Checkpoint) -> bool:
    if file := assets.file_of(checkpoint, FORM_FILE):
        return bool(json.loads(file.read_bytes())["is_chat"])
    return attribute_if_there(checkpoint, "is_chat") is not None


def with_arguments(function: Callable[..., Any], checkpoint: Checkpoint, **others: Any) -> Any:
    """Gives it those that it names of the run's data arguments, and of the `others`."""
    node = checkpoint.metadata.config["data"]
    offered = node | assets.data_arguments(node, checkpoint) | others
    return partial(
        function, **{name: offered[name] for name in parameters_of(function) if name in offered}
    )
