"""The LightningModule of a run: the user's own, or one that joins the config's model and task."""

from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.metric_sums import MetricSum
from shoal.strategies.lightning.module_contract import call_model
from shoal.strategies.model.blocks import METRIC_TYPES
from shoal.strategies.model.deferred_init import record_constructor
from shoal.strategies.seeds import derive_seed
from shoal.trainer import compat, outputs
from shoal.trainer.config.components import optional_method
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.tuning.narrow_base import narrow
from shoal.trainer.worker import balancing, builders, model_inputs, teacher


def loss_method(task: object) -> str:
    """Returns the name of the task's loss method.

    That is "lean_loss" if the task has one, unless a subclass overrides only `loss`.
    """
    for owner in (task, *type(task).__mro__):
        for name in ("lean_loss", "loss"):
            if name in getattr(owner, "__dict__", ()):
                return name
    return "loss"


def reads_predictions(task: Any) -> bool:
    """Whether the task's loss looks only at the predictions, and not at the whole output."""
    return hasattr(getattr(task, loss_method(task)), "reads_predictions")


def has_own_steps(model: nn.Module) -> bool:
    return isinstance(model, LightningModule) and is_overridden("training_step", model)


def _configured_optimizers(spec: RunSpec, model: nn.Module, module: nn.Module) -> Any:
    has_teacher = getattr(module, "runs_other_networks", False)
    left_out = set(module.get_submodule("task.teacher").parameters()) if has_teacher else ()
    parameters = [parameter for parameter in module.parameters() if parameter not in left_out]
    return builders.build_optimization(spec.config, model, parameters, spec.total_steps)


class ConfiguredModule(LightningModule):
    """Joins a model and a task. The strategy runs its steps, and calls `layers` and `loss`."""

    wraps_model = True
    accumulates_counts = True  # so accumulated batches weigh as one large batch
    title = "The task"

    def __init__(self, spec: RunSpec, model: nn.Module, task: Any) -> None:
        super().__init__()
        self.layers = model
        self.task = task
        self._has_own_loss = spec.target_argument is not None
        if not isinstance(self.task, nn.Module):  # so that they move with the module
            metrics = getattr(self.task, "__dict__", {}).items()
            self.task_metrics = nn.ModuleDict(
                {k: v for k, v in metrics if isinstance(v, METRIC_TYPES)}
            )
        self._spec = spec
        self._loss_method = loss_method(self.task)
        if spec.masks_padding:
            balancing.hide_mask_from_attention(model)
        self.fuse_head = getattr(task, "fuse_head", True)
        self.runs_other_networks = teacher.has_teacher(task)
        if getattr(task, "turns_dropout_off", False) and not (
            spec.config.model.get("dropout") or spec.config.lora.dropout
        ):
            model.eval()

    def split_batch(self, batch: Any) -> Any:
        parts = model_inputs.split(self.layers, self.task, batch, self._spec.target_argument)
        input, target = (
            (balancing.with_mask(*parts), parts[1]) if self._spec.masks_padding else parts
        )
        return input, (target, parts[0]) if hasattr(self.task, "needs_input") else target

    def call_layers(self, input: Any) -> Any:
        return (optional_method(self.task, "run_model") or call_model)(self.layers, input)

    def loss(self, output: Any, target: Any) -> Any:
        """Returns the loss as a sum and a count, or as a mean; perhaps in a dict, with metrics."""
        method = getattr(self.task, self._loss_method)
        if not hasattr(method, "reads_predictions"):
            return method(output, target)
        others = outputs.losses_in(output)
        if "loss" in others or (self._has_own_loss and len(others) == 1):
            return others.get("loss", next(iter(others.values())))
        scores = found if isinstance(found := method(output, target), dict) else {"loss": found}
        total, count = scores["loss"]
        for name, value in others.items():
            if name == "aux_loss" and (weight := balancing.weight_of(self.layers)) is not None:
                total = total + weight * value * count
            elif value.requires_grad:
                raise ShoalError(
                    f"{type(self.layers).__name__} gives {name} beside its predictions, which the "
                    'task would drop.\nHave the model return its whole loss under the key "loss", '
                    "or write a task whose loss(output, target) adds it."
                )
        loss = MetricSum(total, count)
        return scores | {"loss": loss} if scores is found else loss

    def metrics(self, output: Any, target: Any) -> dict[str, Any]:
        is_only_loss = self._has_own_loss and not outputs.has_predictions(output)
        is_scored = hasattr(self.task, "metrics") and not is_only_loss
        return self.task.metrics(output, target) if is_scored else {}

    def configure_optimizers(self) -> Any:
        return _configured_optimizers(self._spec, self.layers, self)


class _MixingModule(ConfiguredModule):
    """For a task with mixup. With this hook, every rank gets the whole batch before it is cut."""

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.trainer.training:
            return batch
        seed = derive_seed(self._spec.config.seed, "mixup", compat.batches_done(self.trainer))
        return self.task.mix_batch(batch, seed)


def build_module(
    spec: RunSpec, construct: builders.Construct = record_constructor
) -> tuple[LightningModule, nn.Module]:
    """Returns the LightningModule to run, and the config's model, which may be the same."""
    model = builders.build_model(spec.config, spec.classes, spec.checkpoint, construct)
    narrow(model, spec.config.trainer.precision)
    if not (isinstance(model, LightningModule) and has_own_steps(model)):
        task = builders.build_task(spec.config.task)
        if teacher.has_teacher(task):
            teacher.add(task, spec.config, construct)
            narrow(task, spec.config.trainer.precision)
        kind = (
            _MixingModule
            if getattr(task, "mixup", 0) and hasattr(task, "mix_batch")
            else ConfiguredModule
        )
        return kind(spec, model, task), model
    if not is_overridden("configure_optimizers", model):
        vars(model)["configure_optimizers"] = partial(_configured_optimizers, spec, model, model)
    return model, model
