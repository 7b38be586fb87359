"""Checks that a LightningModule has what the strategies need: `layers`, `loss`, and no steps."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from shoal.strategies.errors import ShoalError

_STEPS = ("training_step", "validation_step", "test_step")
_BYPASSED = {
    "fit": ("training_step", "validation_step", "backward"),
    "validate": ("validation_step",),
    "test": ("test_step",),
}


def _placeholder_step(batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
    raise ShoalError("The strategy runs this step itself, through `layers` and `loss`.")


def install_step_methods(module: LightningModule, strategy: str) -> None:
    """Adds placeholder step methods, without which Lightning would skip its loops.

    Refuses a module that lacks `loss`, or has code of its own that the strategy would never run.
    """
    remove_step_methods(module)
    name = type(module).__name__
    action = module.trainer.state.fn
    if action is None or action.value not in _BYPASSED:
        raise ShoalError(
            f"{strategy} does not run Trainer.predict.\n"
            "Save a checkpoint, and predict from it with a plain Trainer()."
        )
    for method in _BYPASSED[action.value]:
        if is_overridden(method, module):
            raise ShoalError(
                f"{name}.{method} would never run: {strategy} calls the layers itself, chunk by "
                f"chunk.\nRemove {method}. Put the loss in loss(output, target), and any metrics "
                "in metrics(output, target)."
            )
    if not callable(getattr(module, "loss", None)):
        raise ShoalError(
            f"{name} has no loss method, which {strategy} needs.\n"
            "Add loss(self, output, target), returning the mean loss or (sum, count of targets)."
        )
    if not module.automatic_optimization:
        raise ShoalError(
            f"{strategy} runs the backward pass and the optimizer itself.\n"
            f"Remove automatic_optimization = False from {name}."
        )
    for method in _STEPS:
        if not is_overridden(method, module):
            vars(module)[method] = _placeholder_step


def remove_step_methods(module: LightningModule) -> None:
    for method in _STEPS:
        if vars(module).get(method) is _placeholder_step:
            del vars(module)[method]


def layers_of(module: LightningModule) -> nn.Module:
    layers = getattr(module, "layers", None)
    if not isinstance(layers, nn.Module):
        raise ShoalError(
            f"{type(module).__name__} has no `layers` to run.\n"
            "Set self.layers = nn.Sequential(...) in its __init__."
        )
    return layers
