"""Builds the frozen teacher of a task such as distillation, which no state dict has."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import record_constructor
from shoal.trainer.checkpoints import assets, catalog
from shoal.trainer.config import built_in
from shoal.trainer.config.schema import Config
from shoal.trainer.data.files import is_run
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, load_tokenizer
from shoal.trainer.protocol.checkpoint import Checkpoint, LoadOptions
from shoal.trainer.system import hub
from shoal.trainer.tuning import lora_base
from shoal.trainer.worker import builders
from shoal.trainer.worker.saved_model import build_saved_model

CHECKSUM_FILE = "teacher.json"


def has_teacher(task: Any) -> bool:
    return hasattr(task, "teacher_name")


def _run_of(name: str) -> Checkpoint | None:
    folder = Path(name).expanduser()
    is_stored = folder.is_dir() and (
        is_run(folder) or (folder / "checkpoint.json").exists() or (folder / "checkpoints").is_dir()
    )
    return catalog.find(name) if is_stored and not (folder / "config.json").exists() else None


def _leave_out(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}teacher.")]:
        del state[key]


def _do_not_miss(_: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if "task.teacher." not in key]


def add(task: Any, config: Config, construct: builders.Construct = record_constructor) -> None:
    """A run's name is replaced by that of one checkpoint, so that all ranks get the same."""
    try:
        if run := _run_of(task.teacher_name):
            config.task["teacher"] = task.teacher_name = str(run.folder.resolve())
            teacher = build_saved_model(run, LoadOptions(trust_checkpoint=config.trust_checkpoint))[
                0
            ]
        else:
            node = built_in.options("model")["hf_causal_lm"] | {"name": task.teacher_name}
            teacher = builders.build_deferred_model(node, 0, config.revisions, None, construct)
    except ShoalError as error:
        raise ShoalError(str(error).replace("model.name", "task.teacher")) from error
    task.teacher = teacher.requires_grad_(False).eval()
    lora_base.set_base(task, set(teacher.parameters()))
    task.register_state_dict_post_hook(_leave_out)
    task.register_load_state_dict_post_hook(_do_not_miss)


def assets_of(task: nn.Module) -> dict[str, str]:
    return {CHECKSUM_FILE: json.dumps({"version": 1, "checksum": lora_base.base_checksum(task)})}


def _vocabulary(name: str | None) -> dict[str, int] | None:
    return None if name in (None, "bytes") else dict(load_tokenizer(name).library.get_vocab())


def _check_tokenizer(name: str, config: Config, saved: Checkpoint | None) -> None:
    """One may have more tokens than the other, as an instruction-tuned model has for its turns."""
    node, theirs = config.data.node, name
    if run := _run_of(name):
        theirs = str(
            assets.file_of(run, TOKENIZER_FILE)
            or run.metadata.config["data"].get("tokenizer")
            or ""
        )
    if (
        "tokenizer" not in node or not theirs
    ):  # the user's own data, of whose tokens nothing is known
        return
    with hub.pinned(config.revisions):
        first, second = map(
            _vocabulary, ((node | assets.data_arguments(node, saved))["tokenizer"], theirs)
        )
    if first is None or second is None:
        is_same = first is second
    else:
        is_same = first.items() <= second.items() or second.items() <= first.items()
    if not is_same:
        raise ShoalError(
            f"task.teacher={name} has another tokenizer than data.tokenizer={node['tokenizer']}.\n"
            "Try a teacher and a student of one family."
            + f" A new student can take data.tokenizer={theirs}."
            * (first is None)
        )


def check(task: Any, config: Config, data: Any, saved: Checkpoint | None) -> None:
    name, longest = task.teacher_name, getattr(task.teacher, "max_len", None)
    _check_tokenizer(name, config, saved)
    if longest and longest < (getattr(data, "max_len", None) or 0):
        raise ShoalError(
            f"task.teacher={name} takes up to {longest:,} tokens at once.\n"
            f"Try data.seq_len={longest}."
        )
    is_same_name = (
        saved and Path(saved.metadata.config["task"].get("teacher", "")).name == Path(name).name
    )
    file = assets.file_of(saved, CHECKSUM_FILE) if saved and is_same_name else None
    if file and file.read_text("utf-8") != assets_of(task)[CHECKSUM_FILE]:
        raise ShoalError(
            f"The weights of task.teacher={name} have changed since the run began.\n"
            "Put that version back, or name another teacher."
        )
