"""Rebuilds a run's model from one checkpoint, and under LoRA from its base model too."""

import torch
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import materialize
from shoal.trainer.checkpoints import resume_config, trust, weights
from shoal.trainer.checkpoints.weights import Weights
from shoal.trainer.commands.options import Options
from shoal.trainer.config.validation import parse
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.tuning import lora
from shoal.trainer.worker.builders import build_deferred_model, build_model


def _check_trust(checkpoint: Checkpoint, options: Options) -> None:
    if not options.trust_checkpoint:
        trust.check({"model": checkpoint.metadata.config["model"]}, checkpoint)


def build_with_adapter(checkpoint: Checkpoint, options: Options) -> nn.Module:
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
    weights.check_base(lora.base_checksum(model), checkpoint)
    weights.matching_weights(model, checkpoint).apply_to(model)
    return model


def whole_weights(checkpoint: Checkpoint, options: Options) -> Weights:
    """Returns the weights of the whole model, with any adapter merged into them."""
    saved = weights.of_checkpoint(checkpoint)
    if checkpoint.metadata.base_checksum is None:
        if options.base_name or options.init_from:
            raise ShoalError("The run has all of its weights.\nLeave out model.name and init_from.")
        return saved
    merged = lora.merged_readers(build_with_adapter(checkpoint, options))
    shapes = {name: tuple(like.shape) for name, (like, _) in merged.items()}
    return Weights(shapes, lambda name: merged[name][1](), saved.classes, saved.extras)


def build_saved_model(checkpoint: Checkpoint, options: Options) -> tuple[nn.Module, Weights]:
    """Returns the model, with deferred weights that are read when they are made, and those."""
    _check_trust(checkpoint, options)
    model = build_deferred_model(checkpoint.metadata.config["model"], 0, checkpoint)
    whole = weights.matching_weights(model, checkpoint, whole_weights(checkpoint, options))
    whole.apply_to(model)
    return model, whole


def load_for_inference(checkpoint: Checkpoint, options: Options) -> nn.Module:
    """Returns the model in eval mode, on a GPU if there is one."""
    model = materialize(build_saved_model(checkpoint, options)[0])
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
