"""Rebuilds a run's model from one checkpoint, and under LoRA from its base model too."""

import os
from typing import Any

from torch import nn

from shoal.models.huggingface import files as huggingface_files
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import build_deferred
from shoal.strategies.model.pretrained import transformers_models
from shoal.trainer.checkpoints import resume_config, trust, weights
from shoal.trainer.checkpoints.weights import Weights
from shoal.trainer.config.validation import parse
from shoal.trainer.protocol.checkpoint import Checkpoint, LoadOptions
from shoal.trainer.tuning import lora, lora_base
from shoal.trainer.tuning.lora import without_wrappers
from shoal.trainer.worker.builders import build_deferred_model, build_model


def _check_trust(checkpoint: Checkpoint, options: LoadOptions) -> None:
    if not options.trust_checkpoint:
        trust.check({"model": checkpoint.metadata.config["model"]}, checkpoint)


def build_with_adapter(checkpoint: Checkpoint, options: LoadOptions) -> nn.Module:
    """Returns the model of a run with LoRA, as it was trained."""
    _check_trust(checkpoint, options)
    config = parse(resume_config.saved_config(checkpoint))
    config.model |= {"name": options.base_name} if options.base_name else {}
    config.init_from = options.init_from or config.init_from
    try:
        if config.init_from is not None:
            weights.resolve_init_from(config.init_from, is_base=True)
        model = build_model(config, checkpoint.metadata.classes, checkpoint)
    except ShoalError as error:
        raise ShoalError(
            f"The run has only an adapter, and its base model cannot be built. "
            f"{str(error).splitlines()[0]}\nIf it has moved, add its new model.name or init_from."
        ) from error
    weights.check_base(model, lora_base.base_checksum(model), checkpoint)
    weights.matching_weights(model, checkpoint).apply_to(model)
    return model


def published_base(model: Any, checkpoint: Checkpoint) -> tuple[str | None, str | None]:
    """The name and revision of the model that the adapter is for, if it is one of transformers'.

    Raises if `from_pretrained` does not give the base that the adapter was trained on.
    """
    if "" not in transformers_models(model):
        return None, None
    saved, name = checkpoint.metadata.config, model.name_or_path
    commits = [pin for pin in saved.get("revisions", ()) if pin.startswith(f"{name}@")]
    revision = commits[0].rpartition(":")[2] if commits else saved["model"].get("revision")
    base = {without_wrappers(k): model.get_parameter(k) for k in lora_base.base_names(model)}
    options = {"revision": revision, "dtype": model.dtype, "output_loading_info": True}
    try:
        with huggingface_files.loading(name):
            theirs: Any = build_deferred(lambda: type(model).from_pretrained(name, **options)[0])
        checksums = {
            lora_base.checksum_of(map(find, sorted(base)))
            for find in (base.__getitem__, theirs.get_parameter)
        }
        found = lora_base.config_changes(theirs.config.to_json_string(), model.config)
        changes = [change for change in found if not change.startswith("pad_token_id")]
    except (ValueError, AttributeError):  # there is no such model, or it has no such weight
        checksums, changes = set(), []
    if len(checksums) != 1 or changes:
        cause = f"init_from={saved['init_from']}" if saved.get("init_from") else "a model"
        raise ShoalError(
            f"The adapter was trained on {cause}, which is not {name or 'a published one'} as "
            "from_pretrained gives it, and would be wrong there.\n"
            "Leave out adapter=true, to export the merged model."
        )
    return os.path.abspath(name) if os.path.isdir(name) else name, revision


def whole_weights(checkpoint: Checkpoint, options: LoadOptions) -> Weights:
    """Returns the weights of the whole model, with any adapter merged into them."""
    saved = weights.of_checkpoint(checkpoint)
    if checkpoint.metadata.base_checksum is None:
        if options.base_name or options.init_from:
            raise ShoalError("The run has all of its weights.\nLeave out model.name and init_from.")
        return saved
    merged = lora.merged_readers(build_with_adapter(checkpoint, options))
    shapes = {name: tuple(like.shape) for name, (like, _) in merged.items()}
    return Weights(shapes, lambda name: merged[name][1](), saved.classes, saved.extras)


def build_saved_model(checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Weights]:
    """Returns the model, with deferred weights that are read when they are made, and those."""
    _check_trust(checkpoint, options)
    saved = checkpoint.metadata.config
    model = build_deferred_model(saved["model"], 0, [*saved.get("revisions", ())], checkpoint)
    whole = weights.matching_weights(model, checkpoint, whole_weights(checkpoint, options))
    whole.apply_to(model)
    return model, whole
