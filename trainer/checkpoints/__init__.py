"""Saves and loads checkpoints. docs/checkpoints.md gives the format. Imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from shoal.trainer.checkpoints import catalog

if TYPE_CHECKING:
    from torch import Tensor


def load_weights(run: str | Path) -> "dict[str, Tensor]":
    """Returns the whole model's state dict, from a checkpoint or from a run's newest one."""
    from shoal.trainer.checkpoints.weights import of_checkpoint

    saved = of_checkpoint(catalog.find(run))
    return {name: saved.read(name) for name in saved.shapes} | saved.extras
