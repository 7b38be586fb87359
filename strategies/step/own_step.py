"""Runs a LightningModule's own step on each micro-batch, for the result of the whole batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from shoal.strategies.data.batches import Microbatch
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.metric_sums import MetricSum, MetricSums
from shoal.strategies.lightning.module_contract import STEPS
from shoal.strategies.step import mean_loss, merging
from shoal.strategies.step.merging import Merger
from shoal.strategies.step.objective import Objective, Outcome, StepResult

COUNT_KEY = "loss_count"
VALIDATION_LOSSES = ("val_loss", "val/loss")


def _loss_in(output: Any, step: str) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else None
        raise ShoalError(
            f"{step} gave a {found or type(output).__name__}, and no loss of one number.\n"
            'Return the loss, or a dict with the key "loss".'
        )
    return loss


def _result(output: Any, loss: float | None = None, count: float = 0.0) -> StepResult:
    scores = {} if loss is None else {"loss": MetricSum(loss * count, count)}
    return StepResult(output, MetricSums(scores), is_mean=True)


class OwnStep(Objective):
    """Calls the module's step, with `arguments` after the batch."""

    def __init__(
        self, module: LightningModule, kind: str, samples: int, arguments: Sequence[Any]
    ) -> None:
        super().__init__(module, kind, samples)
        self._name, self._arguments = STEPS[kind], arguments
        self.title = f"{type(module).__name__}.{self._name}"

    def run(self, microbatch: Microbatch) -> Tensor | None:
        with self._noting(microbatch) as (outcome, tracker):
            output = getattr(self.module, self._name)(microbatch.input, *self._arguments)
            outcome.output = merging.capture(output, tracker)
            if not self.training or (loss := _loss_in(output, self.title)) is None:
                return None
            is_stated = isinstance(output, Mapping) and COUNT_KEY in output
            stated = mean_loss.stated_count(output[COUNT_KEY]) if is_stated else None
            root, outcome.loss = mean_loss.weigh(loss, tracker, microbatch.samples, stated)
        return root if microbatch.samples else 0 * root

    def finish(self, sums: MetricSums, outcomes: list[Outcome]) -> StepResult:
        results, logged = self._apply_effects(outcomes)
        given = [each for each in outcomes if each.output is not None]
        merger = Merger([each.rows for each in given], results) if given else None
        output = merger.merge([each.output for each in given]) if merger else None
        if self.training and merger and sum(merger.samples) < self.samples:
            self.warn(
                "returns None for some micro-batches only, so it skips those and not the batch."
            )
        if self.training:
            return self._with_loss(output, given, merger) if merger else _result(None)
        returned = output.get("loss") if isinstance(output, Mapping) else output
        if losses := [logged[name] for name in VALIDATION_LOSSES if name in logged]:
            return _result(output, *losses[0])
        if self.kind == "val" and isinstance(returned, Tensor) and not returned.dim():
            return _result(output, float(returned), self.samples)
        return _result(output)

    def _with_loss(self, output: Any, outcomes: list[Outcome], merger: Merger) -> StepResult:
        def warn(text: str) -> None:
            self.warn(f'{text}. A step can return the right count as "{COUNT_KEY}".')

        parts = [each.loss for each in outcomes if each.loss]
        value, count = mean_loss.whole_loss(parts, merger, warn)
        first = parts[0].loss
        loss = first.like(torch.tensor(value if count else torch.nan, dtype=first.value.dtype))
        output = {**output, "loss": loss} if isinstance(output, Mapping) else loss
        return _result(output, value, count)
