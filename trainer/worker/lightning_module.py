"""The LightningModule of a run: the user's own, or one that joins the config's model and task."""

from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.step import batches
from shoal.strategies.step.metrics import MetricSum, as_metric_sum
from shoal.trainer import outputs
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.worker import builders, model_inputs

# Where the configs of transformers' mixtures of experts have the weight of their `aux_loss`.
_AUX_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")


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


def _configured_optimizers(spec: RunSpec, module: nn.Module) -> Any:
    optimizer = builders.build_optimizer(spec.config, module.parameters())
    scheduler = builders.build_scheduler(spec.config, optimizer, spec.total_steps)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ConfiguredModule(LightningModule):
    """Joins a model and a task. The strategy runs its steps, and calls `layers` and `loss`."""

    wraps_model = True

    def __init__(self, spec: RunSpec, model: nn.Module) -> None:
        super().__init__()
        self.layers = model
        self.task = builders.build_task(spec.config.task)
        self.finds_loss_count = spec.target_argument is not None
        self._spec = spec
        self._loss_method = loss_method(self.task)

    def split_batch(self, batch: Any) -> Any:
        return model_inputs.split(self.layers, self.task, batch, self._spec.target_argument)

    def loss(self, output: Any, target: Any) -> MetricSum | Tensor:
        """Returns the loss as a sum and a count, so gradient accumulation weights by size.

        Or the model's own loss, whose count the strategy finds.
        """
        others = outputs.losses_in(output) if reads_predictions(self.task) else {}
        if "loss" in others or (self.finds_loss_count and len(others) == 1):
            return others.get("loss", next(iter(others.values())))
        loss = getattr(self.task, self._loss_method)(output, target)
        is_pair = isinstance(loss, tuple | list)
        rows = () if is_pair else (batches.tensors_in(target) or batches.tensors_in(output))[0]
        total, count = as_metric_sum(loss, len(rows))
        for name, value in others.items():
            if name == "aux_loss" and (weight := self._aux_weight()) is not None:
                total = total + weight * value * count
            elif value.requires_grad:
                raise ShoalError(
                    f"{type(self.layers).__name__} gives {name} beside its predictions, which the "
                    'task would drop.\nHave the model return its whole loss under the key "loss", '
                    "or write a task whose loss(output, target) adds it."
                )
        return MetricSum(total, count)

    def _aux_weight(self) -> float | None:
        config = getattr(self.layers, "config", None)
        configs = (config, getattr(config, "text_config", None))
        found = (getattr(each, name, None) for each in configs for name in _AUX_WEIGHTS)
        return next((weight for weight in found if weight is not None), None)

    def metrics(self, output: Any, target: Any) -> dict[str, Any]:
        is_only_loss = self.finds_loss_count and not outputs.has_predictions(output)
        is_scored = hasattr(self.task, "metrics") and not is_only_loss
        return self.task.metrics(output, target) if is_scored else {}

    def configure_optimizers(self) -> Any:
        return _configured_optimizers(self._spec, self)


def build_module(spec: RunSpec) -> tuple[LightningModule, nn.Module]:
    """Returns the LightningModule to run, and the config's model, which may be the same."""
    model = builders.build_model(spec.config, spec.classes, spec.checkpoint)
    if not (isinstance(model, LightningModule) and has_own_steps(model)):
        return ConfiguredModule(spec, model), model
    if not is_overridden("configure_optimizers", model):
        vars(model)["configure_optimizers"] = partial(_configured_optimizers, spec, model)
    return model, model
