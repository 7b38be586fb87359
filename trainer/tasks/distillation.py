"""`task=distillation`: a language model learns a frozen teacher's distribution of tokens."""

from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.module_contract import call_model
from shoal.strategies.model.row_losses import row_losses
from shoal.trainer.config.schema import Share
from shoal.trainer.outputs import predictions_in, reads_predictions
from shoal.trainer.tasks.standard import Classification


class Distillation(nn.Module):
    """The KL divergence from the teacher to the student, times the square of the temperature.

    `label_weight` of the loss is the cross-entropy with the data's own tokens instead.
    """

    data_kinds = ("text",)
    predicts_next_token = counts_tokens = True
    has_perplexity = False
    needs_input = True  # so its target is a pair of the targets and the model's input
    teacher: nn.Module  # which the trainer builds from `teacher_name`

    def __init__(
        self,
        teacher: str | None = None,
        temperature: Annotated[float, Field(gt=0)] = 1.0,
        label_weight: Share = 0.0,
    ) -> None:
        super().__init__()
        if teacher is None:
            raise ShoalError(
                "task=distillation needs a teacher.\nTry task.teacher=NAME, with a model on the "
                "Hugging Face hub, a folder or a run."
            )
        self.teacher_name, self.temperature, self.label_weight = teacher, temperature, label_weight

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _losses(self, tokens: Tensor, student: Tensor, teacher: Tensor) -> Tensor:
        classes = min(student.shape[1], teacher.shape[1])  # an embedding may be padded
        ours, theirs = (
            (x if x.shape[1] == classes else x[:, :classes]) for x in (student, teacher)
        )
        if self.temperature != 1:
            ours, theirs = ours / self.temperature, theirs / self.temperature
        probabilities = theirs.softmax(1)
        divergences = torch.linalg.vecdot(
            probabilities, theirs.log_softmax(1) - ours.log_softmax(1)
        )
        losses = divergences * ((1 - self.label_weight) * self.temperature**2)
        if self.label_weight:
            return losses + self.label_weight * F.cross_entropy(student, tokens, reduction="none")
        return losses

    @reads_predictions
    def loss(self, output: Tensor, target: tuple[Tensor, Any]) -> tuple[Tensor, Tensor]:
        tokens, input = target
        with torch.no_grad():
            taught = predictions_in(call_model(self.teacher, input)).flatten(0, 1)
        each = row_losses(self._losses, tokens.flatten(), output.flatten(0, 1), taught)
        return each.sum(), (tokens != IGNORED).sum()

    def metrics(self, output: Any, target: tuple[Tensor, Any]) -> dict[str, Any]:
        return {"cross_entropy": Classification().loss(output, target[0])}
