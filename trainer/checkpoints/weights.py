"""Weights for a model to start from: a safetensors file, or a run's checkpoint."""

import contextlib
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor, nn

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.model.deferred_init import set_initial_weights
from shoal.strategies.model.pretrained import read_tensor
from shoal.trainer.checkpoints import assets, catalog, json_codec
from shoal.trainer.checkpoints.tensor_store import MODEL, Reader
from shoal.trainer.config.components import optional_method
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.tuning import lora_base
from shoal.trainer.tuning.former_names import former_name_in, renamed_keys

Shapes = Mapping[str, tuple[int, ...]]


def _is_extra_state(name: str) -> bool:
    """Whether it is what a module's `get_extra_state` gave, which may be of any kind or shape."""
    return name.rpartition(".")[2] == "_extra_state"


@dataclass
class Weights:
    """Saved weights by name, each read on demand."""

    shapes: Shapes
    read: Callable[[str], Tensor]
    classes: list[str] | None
    extras: dict[str, Any] = field(default_factory=dict)  # from `get_extra_state`

    def renamed(self, names: Mapping[str, str]) -> "Weights":
        """The same weights, with those among `names` under their new ones."""
        stored = {names.get(name, name): name for name in self.shapes}
        shapes = {name: self.shapes[old] for name, old in stored.items()}
        extras = {names.get(name, name): value for name, value in self.extras.items()}
        return Weights(shapes, lambda name: self.read(stored[name]), self.classes, extras)

    def apply_to(self, model: nn.Module, skip: Collection[str] = ()) -> None:
        """Makes these the model's initial weights, apart from the names in `skip`."""
        names = (name for name in self.shapes if name not in skip and not _is_extra_state(name))
        set_initial_weights(model, {name: partial(self.read, name) for name in names})
        tensors = {name: self.read(name) for name in filter(_is_extra_state, self.shapes)}
        for name, value in (self.extras | tensors).items():
            with contextlib.suppress(AttributeError):  # the model has no such module
                model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)


def of_checkpoint(checkpoint: Checkpoint) -> Weights:
    reader = Reader(checkpoint.folder)
    own = {k.removeprefix(MODEL): v for k, v in reader.meta_tensors.items() if k.startswith(MODEL)}
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
    values = checkpoint.metadata.values.items()
    extras = {k.removeprefix(MODEL): json_codec.unpack(v) for k, v in values if k.startswith(MODEL)}
    return Weights(shapes, lambda name: reader[MODEL + name], checkpoint.metadata.classes, extras)


def resolve_init_from(named: str, is_base: bool) -> str:
    """Resolves `init_from` to a file, or to one verified checkpoint.

    A run that is still training could otherwise give each rank a different checkpoint. The base
    of LoRA must be a file, since a run deletes its older checkpoints.
    """
    path = Path(named).expanduser()
    if (path / "config.json").is_file():
        raise ShoalError(
            f"init_from={named} is a Hugging Face model.\n"
            f"Try model=hf_causal_lm model.name={named}."
        )
    if path.is_file():
        return named
    if (checkpoint := catalog.find(named)).metadata.base_checksum is not None:
        raise ShoalError(
            f"init_from={named} has only a LoRA adapter.\nMerge it first, with shoal export "
            f"{named} merged.safetensors, and start from that file."
        )
    if is_base:
        raise ShoalError(
            f"An adapter needs its base for good, and a run may delete {checkpoint.folder}.\n"
            f"Run shoal export {named} base.safetensors, and start from that file."
        )
    return str(checkpoint.folder)


def _open(named: str) -> Weights:
    if not (path := Path(named).expanduser()).is_file():
        return of_checkpoint(catalog.read(path))
    try:
        with safetensors.safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())}
            classes = json.loads((file.metadata() or {}).get("classes", "null"))
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise ShoalError(
            f"init_from={named} cannot be read as safetensors: {error}.\n"
            "Name a run, or a file from shoal export or safetensors.torch.save_file."
        ) from None
    return Weights(shapes, partial(read_tensor, str(path)), classes)


def mismatches(model: nn.Module, shapes: Shapes) -> Iterator[tuple[str, str]]:
    """Yields each name at which the saved weights do not match the model, and the reason.

    Tied weights need to be saved under only one of their names.
    """
    state = model.state_dict(keep_vars=True)
    own = {k: v for k, v in state.items() if isinstance(v, Tensor) and not _is_extra_state(k)}
    covered = {tensor for name, tensor in own.items() if name in shapes}
    for name, tensor in own.items():
        if tensor not in covered:
            yield name, f"{name} is missing"
        elif (saved := shapes.get(name, tensor.shape)) != tensor.shape:
            yield name, f"{name} has the shape {list(saved)} instead of {list(tensor.shape)}"
    yield from ((name, f"the model has no {name}") for name in shapes if name not in state)


def _mismatch_error(source: object, problems: list[str], other_fix: str = "") -> ShoalError:
    more = f", and {len(problems) - 1:,} more" if problems[1:] else ""
    return ShoalError(
        f"The weights in {source} do not fit the model: {problems[0]}{more}.\n"
        f"Give model.* the values that they were trained with.{other_fix}"
    )


def matching_weights(
    model: nn.Module, checkpoint: Checkpoint, saved: Weights | None = None
) -> Weights:
    """Returns the checkpoint's weights, or `saved`. Raises if they are not the model's."""
    saved = (saved or of_checkpoint(checkpoint)).renamed(renamed_keys(model))
    base = lora_base.base_names(model)
    if problems := [how for name, how in mismatches(model, saved.shapes) if name not in base]:
        raise _mismatch_error(checkpoint.folder, problems)
    return saved


def check_base(model: nn.Module, checksum: int | None, checkpoint: Checkpoint) -> None:
    """Refuses a base model that is not the one for which the checkpoint's adapter was trained."""
    saved = checkpoint.metadata.config
    origin = saved.get("init_from") or saved["model"].get("name") or saved["model"]["_target_"]
    for name, config in lora_base.base_configs(model).items():
        file = assets.file_of(checkpoint, name)
        for change in lora_base.config_changes(file.read_text("utf-8"), config) if file else ():
            raise ShoalError(
                f"The config of the base model, {config.name_or_path or origin}, has changed since "
                f"the adapter was trained: {change}.\nPut it back as it was, which is in {file}."
            )
    stored = checkpoint.metadata.base_checksum
    if checksum != stored and lora_base.base_checksum(model, former_name_in(model)) != stored:
        raise ShoalError(
            f"The base model's weights are not those of {origin} on which the adapter in "
            f"{checkpoint.folder} was trained.\nPut that version of them back. If they have only "
            "moved, add their new model.name or init_from to this command."
        )


def _head(model: nn.Module) -> tuple[str, list[str]]:
    """Returns the name of the last module with parameters, and the names of those.

    The list is empty if any is tied, since the head cannot then be initialised on its own.
    """
    name, last = [(n, m) for n, m in model.named_modules() if list(m.parameters(False))][-1]
    uses = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    own = dict(last.named_parameters(name, recurse=False))
    is_tied = any(sum(p is other for other in uses) > 1 for p in own.values())
    return name, [] if is_tied else list(own)


def initialise(model: nn.Module, named: str, classes: list[str] | None) -> list[str]:
    """Sets the model's initial weights from `init_from`, once `resolve_init_from` has resolved it.

    The head keeps its fresh weights if its shape or the classes differ. Returns their names.
    """
    weights, (head, in_head) = _open(named).renamed(renamed_keys(model)), _head(model)
    if aliases := optional_method(model, "weight_aliases"):
        weights = weights.renamed(aliases())
    problems = dict(mismatches(model, weights.shapes))
    if outside_head := [how for name, how in problems.items() if name not in in_head]:
        fix = " For another kind of head, try shoal export RUN FOLDER, and model.name=FOLDER."
        raise _mismatch_error(named, outside_head, fix * hasattr(model, "export_folder"))
    classes_differ = None not in (classes, weights.classes) and classes != weights.classes
    fresh = in_head if problems or classes_differ else []
    weights.apply_to(model, skip=fresh)
    if fresh:
        text = f"The classes differ from those of {named}, so {head} starts anew."
        warnings.warn(text, ShoalWarning, stacklevel=1)
    return fresh
