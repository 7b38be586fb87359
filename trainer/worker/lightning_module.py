"""The LightningModule that joins a config's model, task, optimizer and scheduler."""

from typing import Any

from lightning.pytorch import LightningModule

from shoal.strategies.step import batches
from shoal.strategies.step.metrics import MetricSum, as_metric_sum
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.worker import builders


def loss_method(task: object) -> str:
    """Returns the name of the task's loss method.

    That is "lean_loss" if the task has one, unless a subclass overrides only `loss`.
    """
    for owner in (task, *type(task).__mro__):
        for name in ("lean_loss", "loss"):
            if name in getattr(owner, "__dict__", ()):
                return name
    return "loss"


class ConfiguredModule(LightningModule):
    """The LightningModule of every run. The strategy runs its steps, and calls `loss`."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.config = spec.config
        self.total_steps = spec.total_steps
        self.layers = builders.build_model(spec.config, spec.classes, spec.checkpoint)
        self.task = builders.build_task(spec.config.task)
        self._loss_method = loss_method(self.task)

    def split_batch(self, batch: Any) -> Any:
        return getattr(self.task, "split_batch", batches.split_batch)(batch)

    def loss(self, output: Any, target: Any) -> MetricSum:
        """Returns the loss as a sum and a count, so gradient accumulation weights by size."""
        loss = getattr(self.task, self._loss_method)(output, target)
        if isinstance(loss, tuple | list):
            return as_metric_sum(loss, samples=0)
        return as_metric_sum(
            loss, len((batches.tensors_in(target) or batches.tensors_in(output))[0])
        )

    def metrics(self, output: Any, target: Any) -> dict[str, Any]:
        return self.task.metrics(output, target) if hasattr(self.task, "metrics") else {}

    def configure_optimizers(self) -> Any:
        optimizer = builders.build_optimizer(self.config, self.parameters())
        scheduler = builders.build_scheduler(self.config, optimizer, self.total_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
