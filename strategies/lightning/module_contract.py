"""Says how a LightningModule is run: by its own steps, or through its `layers` and `loss`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import is_sequential
from shoal.strategies.packages import is_overridden

# Lightning's step methods, by the prefix of the values that they log.
STEPS = {
    "train": "training_step",
    "val": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_KIND_OF_RUN = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def _placeholder_step(batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
    raise ShoalError("The strategy runs this step itself, through `layers` and `loss`.")


def kind_of_run(trainer: Trainer) -> str:
    """The key in `STEPS` of the main step of what the Trainer is doing."""
    return _KIND_OF_RUN[trainer.state.fn.value] if trainer.state.fn else "train"


def has_own_step(module: LightningModule, kind: str) -> bool:
    """Whether the module's own method runs. The default `predict_step` calls its `forward`."""
    is_placeholder = vars(module).get(STEPS[kind]) is _placeholder_step
    return kind == "predict" or (not is_placeholder and is_overridden(STEPS[kind], module))


def first_arguments(module: LightningModule, kind: str) -> tuple[int, ...]:
    """What a step gets after the first batch: its index, if it takes that."""
    step = getattr(module, STEPS[kind])
    return (0,) * is_param_in_hook_signature(step, "batch_idx", min_args=2)


def has_hook(trainer: Trainer, *names: str) -> bool:
    """Whether the module, its data module or a callback overrides one of Lightning's hooks.

    A callback can say that its own need not count, with `reads_only_totals`.
    """
    owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
    owners = [each for each in owners if not getattr(each, "reads_only_totals", False)]
    return any(hasattr(o, name) and is_overridden(name, o) for o in owners for name in names)


def install_step_methods(module: LightningModule, strategy: str) -> None:
    """Adds placeholder steps to a module with `layers` and `loss`, or Lightning would skip loops.

    Refuses a module that has neither those nor a step, or has code that would never run.
    """
    remove_step_methods(module)
    name, kind = type(module).__name__, kind_of_run(module.trainer)
    if kind == "train" and module.automatic_optimization and is_overridden("backward", module):
        raise ShoalError(
            f"{strategy} runs the backward pass itself.\nRemove its backward method from {name}, "
            "or set automatic_optimization = False and call manual_backward."
        )
    if has_own_step(module, kind):
        if "dataloader_iter" in inspect.signature(getattr(module, STEPS[kind])).parameters:
            raise ShoalError(
                f"{name}.{STEPS[kind]} reads its own batches, which {strategy} has to cut.\n"
                "Make it take batch and batch_idx."
            )
        return
    if kind == "train" and not module.automatic_optimization:
        raise ShoalError(
            f"{name} has no training_step, so {strategy} runs the optimizer itself.\n"
            f"Remove automatic_optimization = False from {name}."
        )
    if not callable(getattr(module, "loss", None)):
        raise ShoalError(
            f"{name} has no {STEPS[kind]} and no loss method, so {strategy} has nothing to run.\n"
            f"Add {STEPS[kind]}(self, batch, batch_idx), or layers and loss(self, output, target)."
        )
    for each in ("train", "val", "test"):
        if not has_own_step(module, each):
            vars(module)[STEPS[each]] = _placeholder_step


def remove_step_methods(module: LightningModule) -> None:
    for method in STEPS.values():
        if vars(module).get(method) is _placeholder_step:
            del vars(module)[method]


def model_of(module: LightningModule) -> nn.Module:
    """The module whose blocks are run: its `layers`, if the strategy calls those and no more."""
    layers = getattr(module, "layers", None)
    if not any(vars(module).get(method) is _placeholder_step for method in STEPS.values()):
        return module
    if not isinstance(layers, nn.Module):
        raise ShoalError(
            f"{type(module).__name__} has no `layers` to run.\n"
            "Set self.layers to the model in its __init__, or write a training_step."
        )
    return module if getattr(module, "runs_other_networks", False) else layers


def call_layers(module: Any, input: Any) -> Any:
    """Calls the module's `layers`, through its own `call_layers` if it has one."""
    own = getattr(module, "call_layers", None)
    return own(input) if own else call_model(module.layers, input)


@functools.lru_cache(maxsize=64)
def _takes_several(forward: Any) -> bool:
    parameters = list(inspect.signature(forward).parameters.values())
    variable = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return variable or len(parameters) > 1 + (parameters[0].name == "self")


def call_model(model: nn.Module, input: Any) -> Any:
    """Calls the model. Several inputs become its arguments, or a Sequential's one tuple."""
    if is_sequential(model):
        return model(tuple(input.values()) if isinstance(input, Mapping) else input)
    forward = getattr(model.forward, "__func__", model.forward)
    if isinstance(input, Mapping) and _takes_several(forward):
        return model(**input)
    if isinstance(input, tuple) and _takes_several(forward):
        return model(*input)
    return model(input)
