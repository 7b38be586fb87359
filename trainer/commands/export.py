"""Usage: shoal export RUN FILE.safetensors
       shoal export RUN FOLDER [adapter=true] [part=NAME]

Writes a run's weights for use elsewhere. A file has the unsplit model's state dict. A folder, for
a model of transformers', is one that from_pretrained opens, tokenizer included.
The model is built for that, so someone else's may need trust_checkpoint=true.

part=NAME takes one submodule of your own module. For a folder it is found, if only one fits.

LoRA is merged into the weights. With adapter=true, the folder has the adapter alone, for peft.

RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
"""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError

from shoal.strategies.errors import ShoalError, closest, plural
from shoal.trainer.checkpoints import catalog
from shoal.trainer.commands.options import Options, parse_options
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system.files import move_to_new

FORMAT_VERSION = 1
_SUFFIX = ".safetensors"


class ExportOptions(Options):
    adapter: bool = False


def _write_file(checkpoint: Checkpoint, options: Options, path: Path) -> None:
    from safetensors.torch import save_file

    from shoal.trainer.worker.saved_model import whole_weights

    stored = checkpoint.metadata
    about = {"shoal_format_version": FORMAT_VERSION, "step": checkpoint.step}
    described = about | {"model": stored.config["model"], "classes": stored.classes}
    metadata = {key: json.dumps(value) for key, value in described.items()} | {"format": "pt"}
    saved = whole_weights(checkpoint, options)
    start = f"{options.part}." if options.part not in (None, ".") else ""
    if not (names := [name for name in saved.shapes if name.startswith(start)]):
        guess = closest(start[:-1], {name.partition(".")[0] for name in saved.shapes})
        fix = f"Try part={guess}." if guess else "Leave out part."
        raise ShoalError(f"The run has no weights of a part {options.part}.\n{fix}")
    save_file({n.removeprefix(start): saved.read(n).contiguous() for n in names}, path, metadata)
    for name in (name for name in saved.extras if name.startswith(start)):
        print(f"Note: {name} is no tensor, so the file lacks it. load_weights(RUN) has it.")


def main(args: Sequence[str]) -> None:
    options = parse_options(ExportOptions, [arg for arg in args[2:] if "=" in arg])
    if len(args) < 2 or not all("=" in arg for arg in args[2:]):
        raise ShoalError(
            f"shoal export takes a run and a file.\nTry shoal export RUN model{_SUFFIX}"
        )
    checkpoint, target = catalog.find(args[0]), Path(args[1]).expanduser()
    is_file = target.suffix.lower() == _SUFFIX
    if target.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ShoalError(
            f"Shoal writes no {target.suffix} files.\nTry {target.with_suffix(_SUFFIX)}."
        )
    if options.adapter and is_file:
        raise ShoalError(f"An adapter is a folder.\nTry {target.with_suffix('')}.")
    if target.exists() and (is_file or not target.is_dir() or any(target.iterdir())):
        raise ShoalError(f"{target} exists, and is not overwritten.\nRemove it, or try a new name.")
    scratch = target.absolute().parent / f".shoal-export-{os.getpid()}"
    try:
        scratch.mkdir(parents=True)
        partial = scratch / "export"
        if is_file:
            _write_file(checkpoint, options, partial)
        else:
            from shoal.trainer.commands import export_folders  # it imports torch

            if options.adapter:
                export_folders.write_adapter(checkpoint, options, partial)
            else:
                export_folders.write_model(checkpoint, options, target, partial)
        for file in [partial] if is_file else filter(Path.is_file, partial.rglob("*")):
            file.chmod(scratch.stat().st_mode & 0o666)  # safetensors ignores the umask
        # Renaming a folder fails if the target has anything in it by now.
        move_to_new(partial, target) if is_file else partial.replace(target)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ShoalError(f"Cannot write {target}: {reason}.\nTry another place.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if prefix := checkpoint.metadata.config["data"].get("prefix"):
        print(f"Note: Put {prefix!r} before each source, as the run did.")
    what = "adapter" if options.adapter else "weights"
    print(f"Wrote the {what} after {plural(checkpoint.step, 'step')} to {target}")
