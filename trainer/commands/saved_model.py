"""Rebuilds a run's model from one checkpoint alone."""

from torch import nn

from shoal.trainer.checkpoints import trust, weights
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.worker.builders import build_deferred_model


def build_saved_model(checkpoint: Checkpoint, is_trusted: bool) -> nn.Module:
    """Returns the model with deferred weights, each of which is read when it is materialised."""
    node = checkpoint.metadata.config["model"]
    if not is_trusted:
        trust.check({"model": node}, checkpoint)
    model = build_deferred_model(node, 0, checkpoint)
    weights.matching_weights(model, checkpoint).apply_to(model)
    return model
