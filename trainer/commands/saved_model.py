"""A run's model, rebuilt from one checkpoint alone, and the settings of the commands that do so."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.checkpoints.catalog import ASSETS, Checkpoint
from shoal.trainer.schema import Config, Node, wrong_value

HF_MODEL = "shoal.models.HFCausalLM"
TEXT_DATA = "shoal.trainer.data.text.load_text"
TOKENIZER = "tokenizer.json"


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    trust_checkpoint: bool = False


Some = TypeVar("Some", bound=Options)


def parse_options(kind: type[Some], words: Sequence[str]) -> Some:
    """Values are taken as they are typed, with none of Hydra's grammar."""
    values = {}
    for key, sign, value in (word.partition("=") for word in words):
        if not sign or key not in kind.model_fields:
            word = key.lstrip("-").replace("-", "_")
            longer = (name for name in kind.model_fields if sign and word and word in name)
            guess = closest(word, kind.model_fields) or next(longer, None)
            known = ", ".join(f"{name}=" for name in kind.model_fields)
            fix = f"Try {guess}={value or 'VALUE'}." if guess else "Put quotes round a text."
            raise ShoalError(f"{key} is not one of the settings {known}.\n{fix}")
        values[key] = value
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        key = str((error := failure.errors()[0])["loc"][0])
        error["type"] = error["type"].replace("_parsing", "_type")
        raise wrong_value(key, values[key], [error], kind.model_fields[key].default) from None


def asset(checkpoint: Checkpoint, name: str) -> Path | None:
    listed = f"{ASSETS}/{name}" in checkpoint.facts.files
    return checkpoint.folder.absolute() / ASSETS / name if listed else None


def self_contained(checkpoint: Checkpoint) -> dict[str, Any]:
    """Its config, pointed at its own copies of the tokenizer and of a pretrained model's files."""
    config = checkpoint.facts.model_dump()["config"] | {"init_from": None}
    if config["model"].get("_target_") == HF_MODEL:
        config["model"] |= {"name": str(checkpoint.folder.absolute() / ASSETS), "pretrained": False}
    if config["data"].get("tokenizer") not in (None, "bytes") and asset(checkpoint, TOKENIZER):
        config["data"]["tokenizer"] = str(asset(checkpoint, TOKENIZER))
    return config


@contextlib.contextmanager
def own_files(config: Config, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Has a resumed run build from the checkpoint's copies, and still record the originals."""
    swaps = {}
    if checkpoint is not None:
        if config.model["_target_"] == HF_MODEL and (file := asset(checkpoint, "config.json")):
            swaps["name"] = file.parent
        is_same = config.data.node.get("tokenizer") == checkpoint.facts.config["data"].get(
            "tokenizer"
        )
        if is_same and "tokenizer" in config.data.node and (file := asset(checkpoint, TOKENIZER)):
            swaps["tokenizer"] = file

    def node(key: str) -> Node:  # the checks replace them
        return config.model if key == "name" else config.data.node

    before = {key: node(key)[key] for key, path in swaps.items() if path.exists()}
    for key in before:
        node(key)[key] = str(swaps[key])
    yield
    for key, value in before.items():
        node(key)[key] = value


def build(checkpoint: Checkpoint, options: Options) -> Any:
    """With the saved weights, each of which is read when it is first materialised."""
    from shoal.trainer import builders, weights
    from shoal.trainer.checkpoints import trust

    config = self_contained(checkpoint)
    if not options.trust_checkpoint:
        trust.check({"model": config["model"]}, checkpoint)
    model, saved = builders.build_bare(config["model"], 0), weights.of_checkpoint(checkpoint)
    if faults := [how for _, how in weights.misfits(model, saved.shapes)]:
        raise weights.does_not_fit(checkpoint.folder, faults)
    saved.give_to(model)
    return model
