"""The LightningModule that joins a config's model, task, optimizer and scheduler."""

from typing import Any

from lightning.pytorch import LightningModule

from shoal.strategies import batches
from shoal.strategies.scores import Score, as_score
from shoal.trainer import builders
from shoal.trainer.plan import Plan
from shoal.trainer.tasks import LanguageModel, build_task


class ConfiguredModule(LightningModule):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.config = plan.config
        self.total_steps = plan.total_steps
        self.layers = builders.build_model(plan.config, plan.classes, is_new=plan.start is None)
        self.task = build_task(plan.config.task)

    def split_batch(self, batch: Any) -> Any:
        return getattr(self.task, "split_batch", batches.split_batch)(batch)

    def loss(self, output: Any, target: Any) -> Score:
        """Always a sum and a count, so that accumulated batches weigh by their size too."""
        is_built_in = type(self.task) is LanguageModel
        loss = (self.task.lean_loss if is_built_in else self.task.loss)(output, target)
        if isinstance(loss, tuple | list):
            return as_score(loss, samples=0)
        return as_score(loss, len((batches.tensors_in(target) or batches.tensors_in(output))[0]))

    def metrics(self, output: Any, target: Any) -> dict[str, Any]:
        return self.task.metrics(output, target) if hasattr(self.task, "metrics") else {}

    def configure_optimizers(self) -> Any:
        optimizer = builders.build_optimizer(self.config, self.parameters())
        scheduler = builders.build_scheduler(self.config, optimizer, self.total_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
