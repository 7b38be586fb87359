"""Assets: the small files, such as a tokenizer, that make a checkpoint self-contained.

A model or a data set lists its own with the optional method `assets()`.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from shoal.models.huggingface.files import TOKENIZER_FILES
from shoal.strategies.errors import ShoalError
from shoal.trainer.config.components import locate, optional_method
from shoal.trainer.config.schema import Node
from shoal.trainer.data.tokenizer import TOKENIZER_FILE
from shoal.trainer.protocol.checkpoint import ASSET_NAME, ASSETS, Checkpoint
from shoal.trainer.tuning.lora_base import base_configs


def _assets_of(owner: object) -> dict[str, str | None]:
    method = optional_method(owner, "assets")
    files = method() if method else {}
    is_valid = isinstance(files, Mapping) and all(
        re.fullmatch(ASSET_NAME, str(name)) and name.strip(".") and isinstance(text, str | None)
        for name, text in files.items()
    )
    if not is_valid:
        raise ShoalError(
            f"{type(owner).__name__}.assets() is to list the files that a checkpoint keeps.\n"
            'Return their texts by their plain names, as in {"a.txt": text}, or rename it.'
        )
    return dict(files)


def collect(model: nn.Module, data: object) -> dict[str, str]:
    """Returns the text of each file, by its name. The data's tokenizer wins over the model's."""
    configs = {name: each.to_json_string() for name, each in base_configs(model).items()}
    of_model, of_data = configs | _assets_of(model), _assets_of(data)
    if TOKENIZER_FILE in of_data:
        of_model = {name: text for name, text in of_model.items() if name not in TOKENIZER_FILES}
    return {name: text for name, text in (of_model | of_data).items() if text is not None}


def folder_of(checkpoint: Checkpoint | None) -> Path | None:
    """Returns the checkpoint's assets folder, or None if there is none on this machine."""
    folder = checkpoint.folder.absolute() / ASSETS if checkpoint else None
    return folder if folder and folder.is_dir() else None


def file_of(checkpoint: Checkpoint, name: str) -> Path | None:
    folder = folder_of(checkpoint)
    return folder / name if folder and f"{ASSETS}/{name}" in checkpoint.metadata.files else None


def data_arguments(node: Node, checkpoint: Checkpoint | None) -> Node:
    """Returns the data's arguments that are to point at the checkpoint's copies of their files.

    An argument that the command has changed is left out. The target's optional `asset_arguments`
    say which argument names which file.
    """
    if checkpoint is None:
        return {}
    saved = checkpoint.metadata.config["data"]
    files = getattr(locate(node["_target_"], "data"), "asset_arguments", {})
    kept = (name for name in files if name in node and node[name] == saved.get(name))
    return {name: str(path) for name in kept if (path := file_of(checkpoint, files[name]))}
