"""The preflight checks of how a model is run: by its own steps, its own loss, or a task."""

from collections.abc import Collection, Iterator
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.profiling import sample_batch
from shoal.trainer.config import built_in
from shoal.trainer.config.components import optional_method
from shoal.trainer.config.schema import Config
from shoal.trainer.data.loaders import Data
from shoal.trainer.worker import model_inputs
from shoal.trainer.worker.lightning_module import has_own_steps, reads_predictions

_OF_OPTIMIZER = ("param_groups", "decay_norms_and_biases")


def has_own_optimizer(model: nn.Module) -> bool:
    is_module = isinstance(model, LightningModule) and has_own_steps(model)
    return is_module and is_overridden("configure_optimizers", model)


def is_manual(model: nn.Module) -> bool:
    return has_own_steps(model) and not model.automatic_optimization


def check_own_steps(
    config: Config, model: LightningModule, overridden: Collection[str], is_new: bool
) -> Iterator[str]:
    """Yields what a LightningModule overrides. Turns off validation if it has no step for that."""
    name, groups = type(model).__name__, {"task": "training_step"}
    if is_manual(model) and config.trainer.gradient_clip_val:
        raise ShoalError(
            f"{name} calls its optimizers itself, so Lightning does not clip for it.\n"
            "Try trainer.gradient_clip_val=null, and call self.clip_gradients in the step."
        )
    if is_manual(model) and config.trainer.accumulate_grad_batches != 1:
        raise ShoalError(
            f"{name} calls its optimizers itself, so Lightning does not accumulate for it.\n"
            "Try trainer.accumulate_grad_batches=1, with chunks to save memory."
        )
    if has_own_optimizer(model):
        groups |= dict.fromkeys(("optimizer", "scheduler"), "configure_optimizers")
    methods = " and ".join(dict.fromkeys(groups.values()))
    yield f"{name} has its own {methods}, in place of the config's {', '.join(groups)}."
    for key in sorted(overridden):
        group = "optimizer" if key in _OF_OPTIMIZER else key.partition(".")[0]
        if method := groups.get(group):
            yield f"{key} has no effect: {name}.{method} is used instead."
    if is_overridden("train_dataloader", model):
        node = config.data.node
        is_default = node["_target_"] == built_in.default_option("data")["_target_"]
        if is_new and is_default and not node.get("path") and "data" not in overridden:
            raise ShoalError(
                f"Shoal does not call {name}.train_dataloader, and would train on Python's help "
                "text.\nName a function or a LightningDataModule with that data as data._target_."
            )
        yield f"{name}.train_dataloader is not used: the data is {config.data.node['_target_']}."
    if not is_overridden("validation_step", model) and config.trainer.limit_val_batches != 0:
        config.trainer.limit_val_batches = 0
        yield f"{name} has no validation_step, so the run is not validated."


def has_own_loss(task: Any) -> bool:
    """Whether the task's loss is one that no model's could replace."""
    return any(hasattr(task, name) for name in ("needs_reference", "needs_input"))


def target_argument(model: nn.Module, task: Any, data: Data, notices: list[str]) -> str | None:
    """Returns the argument under which the model gets the target, if it computes its own loss."""
    if has_own_steps(model) or not (
        reads_predictions(task) and not has_own_loss(task) and model_inputs.may_take_target(model)
    ):
        return None
    first = sample_batch.first_batch(data.train)
    name = None if first is None else model_inputs.find_target_argument(model, task, first.batch)
    if name is not None:
        model_name = type(model).__name__
        if getattr(task, "mixup", 0):
            raise ShoalError(f"{model_name} takes {name}, and so no mixed ones.\nTry task.mixup=0.")
        notices.append(f"{model_name} takes {name}, so any loss that it gives replaces the task's.")
    return name


def model_notices(model: nn.Module, precision: str) -> Iterator[str]:
    """Yields the model's own notices, and one for weights in 16 bits or in eval mode."""
    yield from (optional_method(model, "notices") or list)()
    halves = (n for n, p in model.named_parameters() if p.requires_grad and p.element_size() == 2)
    if precision not in ("bf16-true", "64-true") and (name := next(halves, "")):
        yield (
            f"{name} has 16 bits, as from_pretrained may leave a model, and is trained so: small "
            "updates are rounded away. Pass it dtype=torch.float32 to change that."
        )
    for name, part in model.named_modules():
        if not part.training and any(parameter.requires_grad for parameter in part.parameters()):
            yield (
                f"{name or type(model).__name__} is in eval mode, as from_pretrained leaves a "
                "model, and is trained so: with no dropout, and fixed BatchNorm statistics. Call "
                ".train() on it where it is built to change that."
            )
            return
