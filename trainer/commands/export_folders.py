"""Writes the folders of `shoal export`: a model for transformers, or an adapter for peft."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from shoal.models.huggingface import export, files
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.model.pretrained import transformers_models
from shoal.trainer.checkpoints import assets
from shoal.trainer.commands import parts
from shoal.trainer.commands.options import Options
from shoal.trainer.config.components import optional_method, wrap_build_errors
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, load_tokenizer
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system import hub
from shoal.trainer.tuning import lora, lora_base
from shoal.trainer.worker.saved_model import build_saved_model, build_with_adapter, published_base


def _trained_outside(model: nn.Module, name: str) -> list[str]:
    inside = set(model.get_submodule(name).parameters())
    return [key for key, p in model.named_parameters() if p.requires_grad and p not in inside]


def _note_left_out(model: nn.Module, name: str) -> None:
    if others := _trained_outside(model, name):
        more = f" and {len(others) - 1:,} more" if others[1:] else ""
        print(f"Note: The folder has only {name}, and lacks the trained {others[0]}{more}.")


def _write_companions(part: Any, checkpoint: Checkpoint, folder: Path) -> None:
    """The tokenizer or preprocessor that the run has kept, or else the pretrained model's."""
    names = (*files.TOKENIZER_FILES, files.PROCESSOR_FILE)
    kept = [path for name in names if (path := assets.file_of(checkpoint, name))]
    for path in kept:
        shutil.copyfile(path, folder / path.name)
    if kept or not (source := getattr(part, "name_or_path", "")):
        return
    with hub.pinned([*checkpoint.metadata.config.get("revisions", ())]):
        try:
            texts: dict[str, Any] = files.read_texts(source, [files.PROCESSOR_FILE])
            if part.main_input_name == "input_ids":
                texts |= load_tokenizer(source).files
        except (ShoalError, ValueError):
            texts = {}
    for name in texts.keys() - {"generation_config.json"}:
        (folder / name).write_text(texts[name], encoding="utf-8")
    if getattr(part, "main_input_name", None) == "input_ids" and TOKENIZER_FILE not in texts:
        print(
            f"Note: The folder has no tokenizer, since the run has kept none and {source} has none."
        )


def _as_root(model: Any, name: str) -> Any:
    """The part, as it would be if LoRA had been added to it alone."""
    part, start = model.get_submodule(name), f"{name}."
    if not any(".lora_" in key for key, _ in part.named_parameters()):
        raise ShoalError(f"{name} has no adapter.\nLeave out adapter=true.")
    base = {model.get_parameter(key) for key in lora_base.base_names(model)}
    lora_base.set_base(part, base)
    part.peft_config = copy.deepcopy(model.peft_config)
    for config in part.peft_config.values():
        layers = (key for key, _ in part.named_modules() if key.endswith(".lora_A"))
        config.target_modules = {
            own
            for key in layers
            if not hasattr(part.get_submodule(own := key.removesuffix(".lora_A")), "parameter_name")
        }
        stacks = [key for key in config.target_parameters or () if key.startswith(start)]
        config.target_parameters = [key.removeprefix(start) for key in stacks] or None
    return part


def write_adapter(checkpoint: Checkpoint, options: Options, path: Path) -> None:
    """Without `part`, it is for the one model of transformers' that has all the trained weights."""
    path.mkdir()
    if checkpoint.metadata.base_checksum is None:
        return _write_own_adapter(checkpoint, options, path)
    model: Any = build_with_adapter(checkpoint, options)
    if options.part is not None:
        name = parts.named(model, options.part)
    else:
        found = [] if optional_method(model, "export_folder") else parts.candidates(model)
        name = found[0] if len(found) == 1 and not _trained_outside(model, found[0]) else ""
    part = _as_root(model, name) if name else model
    lora.export_adapter(part, published_base(part, checkpoint), path)
    _write_companions(part, checkpoint, path)
    _note_left_out(model, name)


def _write_own_adapter(checkpoint: Checkpoint, options: Options, path: Path) -> None:
    """Of a module that has called peft itself."""
    model = build_saved_model(checkpoint, options)[0]
    names = [parts.named(model, options.part)] if options.part else parts.candidates(model)
    name = parts.only_one(model, [n for n in names if parts.is_peft_model(model.get_submodule(n))])
    if name is None:
        raise ShoalError("The run was trained without lora.rank.\nLeave out adapter=true.")
    part: Any = materialize(model.get_submodule(name))
    part.save_pretrained(path)
    _write_companions(part, checkpoint, path)
    _note_left_out(model, name)


def _save(part: Any, read: Callable[[str], Tensor], checkpoint: Checkpoint, path: Path) -> None:
    if own := optional_method(part, "export_folder"):
        own(path, read)
        return
    if parts.is_peft_model(part):
        materialize(part)
        part = part.merge_and_unload()
        read = part.state_dict().__getitem__
    if any(".lora_" in key for key in part.state_dict()):
        raise ShoalError(
            f"{type(part).__name__} has an adapter outside a PeftModel, which Shoal cannot merge.\n"
            "Try exporting to a .safetensors file, or train it with lora.rank."
        )
    export.save(part, read, path)
    _write_companions(part, checkpoint, path)


def write_model(checkpoint: Checkpoint, options: Options, target: Path, path: Path) -> None:
    model, weights = build_saved_model(checkpoint, options)
    if options.part is not None:
        name: str | None = parts.named(model, options.part)
    else:
        has_own = optional_method(model, "export_folder")
        name = "" if has_own else parts.only_one(model, parts.candidates(model))
    part = model.get_submodule(name or "")
    is_known = optional_method(part, "export_folder") or parts.is_peft_model(part)
    if not (is_known or "" in transformers_models(part)):
        raise ShoalError(
            f"{target} does not end in .safetensors, and only a model of transformers', or one "
            "with "
            f"an export_folder method, is exported as a folder.\n"
            f"Try {target.stem or 'model'}.safetensors."
        )
    path.mkdir()
    _note_left_out(model, name or "")
    node, start = checkpoint.metadata.config["model"], f"{name}." * bool(name)
    with wrap_build_errors("model", node, passing=(OSError, SafetensorError)):
        _save(part, lambda key: weights.read(start + key), checkpoint, path)
