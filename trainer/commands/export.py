"""Usage: shoal export RUN FILE.safetensors
       shoal export RUN FOLDER

Writes a run's weights for use elsewhere. A file has the unsplit model's state dict. A folder, for
model=hf_causal_lm, is one that transformers' from_pretrained opens, tokenizer included.

RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
"""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.checkpoints import catalog
from shoal.trainer.checkpoints.catalog import Checkpoint
from shoal.trainer.commands import saved_model

FORMAT_VERSION = 1
_SUFFIX = ".safetensors"


def _write_file(checkpoint: Checkpoint, path: Path) -> None:
    from safetensors.torch import save_file

    from shoal.trainer.weights import of_checkpoint

    facts = checkpoint.facts
    about = {"shoal_format_version": FORMAT_VERSION, "step": checkpoint.step}
    described = about | {"model": facts.config["model"], "classes": facts.classes}
    metadata = {key: json.dumps(value) for key, value in described.items()} | {"format": "pt"}
    saved = of_checkpoint(checkpoint)
    save_file({name: saved.read(name) for name in saved.shapes}, path, metadata)
    for name in saved.extras:
        print(f"Note: {name} is no tensor, so the file lacks it. load_weights(RUN) has it.")


def _write_folder(checkpoint: Checkpoint, path: Path) -> None:
    from safetensors.torch import save_file

    from shoal.trainer import weights

    model, saved = (
        saved_model.build(checkpoint, saved_model.Options()),
        weights.of_checkpoint(checkpoint),
    )
    tensors = {model.their_name(name): saved.read(name) for name, _ in model.named_parameters()}
    path.mkdir()
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    for name, text in model.assets().items():
        if name == "config.json":  # or from_pretrained would round the weights to the old type
            values = {k: v for k, v in json.loads(text).items() if k != "torch_dtype"}
            dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
            text = json.dumps(values | {"dtype": dtype}, indent=2) + "\n"
        (path / name).write_text(text, encoding="utf-8")


def main(words: Sequence[str]) -> None:
    if len(words) != 2:
        raise ShoalError(
            f"shoal export takes a run and a file.\nTry shoal export RUN model{_SUFFIX}"
        )
    checkpoint, target = catalog.find(words[0]), Path(words[1]).expanduser()
    is_file = target.suffix.lower() == _SUFFIX
    if not is_file and checkpoint.facts.config["model"].get("_target_") != saved_model.HF_MODEL:
        raise ShoalError(
            f"{target} does not end in {_SUFFIX}, and only model=hf_causal_lm is exported as a "
            f"folder.\nTry {target.stem or 'model'}{_SUFFIX}."
        )
    if target.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ShoalError(f"Shoal writes no {target.suffix} files.\nTry {target.with_suffix('')}.")
    if target.exists() and (is_file or not target.is_dir() or any(target.iterdir())):
        raise ShoalError(f"{target} exists, and is not overwritten.\nRemove it, or try a new name.")
    import safetensors

    scratch = target.absolute().parent / f".shoal-export-{os.getpid()}"
    try:
        scratch.mkdir(parents=True)
        (_write_file if is_file else _write_folder)(checkpoint, partial := scratch / "export")
        for file in [partial] if is_file else partial.iterdir():
            file.chmod(scratch.stat().st_mode & 0o666)  # safetensors makes it private
        partial.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ShoalError(f"Cannot write {target}: {reason}.\nTry another place.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    print(f"Wrote the weights after {plural(checkpoint.step, 'step')} to {target}")
