"""Runs a LightningModule's own step on each micro-batch, for the result of the whole batch.

While the step runs, what it logs, returns, adds to a list of the module or gives to a torchmetrics
object is only noted. The notes of all ranks are then merged, and every rank acts on them once.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.step import formulas, merging
from shoal.strategies.step.attributes import AttributeWatch, replaced_attributes
from shoal.strategies.step.batches import Microbatch
from shoal.strategies.step.containers import map_leaves
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.formulas import Formula
from shoal.strategies.step.merging import Merger, Scalar
from shoal.strategies.step.metrics import Objective
from shoal.strategies.step.module_contract import STEPS
from shoal.strategies.step.torchmetrics_calls import DeferredMetrics, MetricCall

COUNT_KEY = "loss_count"
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
VALIDATION_LOSSES = ("val_loss", "val/loss")


@dataclass
class Outcome:
    """What one micro-batch's step did."""

    rows: list[int] = field(default_factory=list)
    output: Any = None
    loss: Scalar | None = None
    weight: Scalar | None = None  # that the loss was multiplied by
    logs: list[tuple[str, Any, dict[str, Any]]] = field(default_factory=list)
    metric_calls: list[MetricCall] = field(default_factory=list)
    appended: dict[Any, list[Any]] = field(default_factory=dict)
    assigned: list[str] = field(default_factory=list)


@dataclass
class StepResult:
    output: Any
    loss: float | None = None
    count: float = 0.0  # what the sum of the micro-batches' weighted losses is to be divided by


def _loss_in(output: Any, step: str) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else None
        raise ShoalError(
            f"{step} gave a {found or type(output).__name__}, and no loss of one number.\n"
            'Return the loss, or a dict with the key "loss".'
        )
    return loss


class OwnStep(Objective):
    """Calls the module's step, with `arguments` after the batch."""

    def __init__(
        self, module: LightningModule, kind: str, samples: int, arguments: Sequence[Any]
    ) -> None:
        super().__init__(module, kind, samples)
        self.outcomes: list[Outcome] = []
        self._name, self._arguments = STEPS[kind], arguments
        self._title = f"{type(module).__name__}.{self._name}"
        self._buffers = set(map(id, module.buffers()))
        self._metrics = DeferredMetrics(module)
        self._loggers = [m for m in module.modules() if isinstance(m, LightningModule)]

    @property
    def targets(self) -> float:
        return sum(float(each.weight.value) for each in self.outcomes if each.weight)

    def run(self, microbatch: Microbatch) -> Tensor | None:
        outcome = Outcome(list(microbatch.rows))
        tracker = FormulaTracker(max(1, microbatch.samples), self._buffers)
        log = partial(self._note_log, outcome, tracker)
        with (
            replaced_attributes((module, "log", log) for module in self._loggers),
            self._metrics.deferring(outcome.metric_calls, tracker),
            AttributeWatch(self.module) as watch,
            tracker,
        ):
            output = getattr(self.module, self._name)(microbatch.input, *self._arguments)
            outcome.output = merging.capture(output, tracker)
            root = self._weigh(output, outcome, tracker, microbatch) if self.training else None
            outcome.appended = merging.capture(watch.appended(), tracker)
            outcome.assigned = watch.assigned()
            # In a pipeline, what an earlier stage noted has to be used here to be sent on.
            map_leaves(_touch, (outcome.logs, outcome.metric_calls))
        if not microbatch.samples:
            return None if root is None else 0 * root
        self.outcomes.append(outcome)
        return root

    def _note_log(
        self,
        outcome: Outcome,
        tracker: FormulaTracker,
        name: str,
        value: Any,
        *args: Any,
        **options: Any,
    ) -> None:
        options = dict(zip(_LOG_OPTIONS, args, strict=False)) | options
        options.pop("sync_dist_group", None)
        if isinstance(value, Metric):
            value = self._metrics.name_of(value, options.get("metric_attribute"))
        elif isinstance(value, Tensor) and value.numel() == 1:
            value = merging.capture(value.squeeze() if value.dim() else value, tracker)
        elif isinstance(value, Tensor | str | Mapping | list | tuple | None):
            raise ShoalError(
                f"{self._title} logs {name!r}, which is not one number.\nLog its mean, for one."
            )
        else:
            value = merging.capture(int(value) if isinstance(value, bool) else value, tracker)
        outcome.logs.append((name, value, options))

    def _weigh(
        self, output: Any, outcome: Outcome, tracker: FormulaTracker, microbatch: Microbatch
    ) -> Tensor | None:
        """Returns the loss times the count that it is a mean over: a sum, which ranks can add."""
        if (loss := _loss_in(output, self._title)) is None:
            return None
        loss = loss.squeeze() if loss.dim() else loss
        outcome.loss = merging.capture(loss, tracker)
        formula = outcome.loss.formula
        if isinstance(output, Mapping) and COUNT_KEY in output:
            count = Formula("total", value=torch.as_tensor(output[COUNT_KEY]).detach())
            outcome.loss.formula = Formula("average", value=outcome.loss.value)
        else:
            count = formula.mean_over(microbatch.samples)
        weight = formulas.own_value(count)
        outcome.weight = Scalar(weight, count)
        return loss * weight

    def finish(self, outcomes: list[Outcome], device: torch.device) -> StepResult:
        """Merges all the ranks' outcomes, and logs and updates what the step would have."""
        outcomes = sorted(merging.moved(outcomes, device), key=lambda each: each.rows[0])
        if not outcomes:
            return StepResult(None)
        rows = [each.rows for each in outcomes]
        results = self._metrics.apply([each.metric_calls for each in outcomes], rows)
        logged = self._log(outcomes, results)
        for outcome in outcomes:
            AttributeWatch(self.module).extend(merging.unmarked(outcome.appended))
            for name in outcome.assigned if len(outcomes) > 1 else ():
                self._warn(
                    f"sets self.{name}, which happens once for each micro-batch, and only on the "
                    "rank that runs it. Use self.log, a torchmetrics object or a list instead."
                )
        given = [each for each in outcomes if each.output is not None]
        merger = Merger([each.rows for each in given], results) if given else None
        output = merger.merge([each.output for each in given]) if merger else None
        if self.training:
            return self._with_loss(output, given, merger) if merger else StepResult(None)
        returned = output.get("loss") if isinstance(output, Mapping) else output
        if losses := [logged[name] for name in VALIDATION_LOSSES if name in logged]:
            return StepResult(output, *losses[0])
        if self.kind == "val" and isinstance(returned, Tensor) and not returned.dim():
            return StepResult(output, float(returned), self.samples)
        return StepResult(output)

    def _with_loss(self, output: Any, outcomes: list[Outcome], merger: Merger) -> StepResult:
        losses = [each.loss for each in outcomes if each.loss]
        counts = [each.weight for each in outcomes if each.weight]
        weights = [float(count.value) for count in counts]
        try:
            count = float(formulas.evaluate([count.formula for count in counts], merger.samples))
        except formulas.Unlike:
            count = sum(weights)
        total = sum(float(loss.value) * w for loss, w in zip(losses, weights, strict=True) if w)
        trained = total / count if count else 0.0
        is_opaque = all(loss.formula.kind == "average" for loss in losses)
        exact = trained if is_opaque or not count else float(merger.number(losses))
        tolerance = max(1e-6, 16 * torch.finfo(losses[0].value.dtype).eps)
        if abs(exact - trained) > tolerance * max(abs(float(loss.value)) for loss in losses):
            self._warn(
                "has a loss that is not a sum or a mean over one count, so its gradient differs a "
                "little from the whole batch's. Each micro-batch is weighted by its first term's "
                f'count, or by the "{COUNT_KEY}" that the step returns.'
            )
        loss = torch.tensor(exact, dtype=losses[0].value.dtype, device=losses[0].value.device)
        return StepResult(
            {**output, "loss": loss} if isinstance(output, Mapping) else loss, exact, count
        )

    def _log(
        self, outcomes: list[Outcome], metric_results: Sequence[Any]
    ) -> dict[str, tuple[float, int]]:
        """Logs the merged values. Returns those that are means, each with its batch size."""
        means = {}
        entries: dict[tuple[str, int], list[tuple[list[int], Any, dict[str, Any]]]] = {}
        for outcome in outcomes:
            repeats: dict[str, int] = defaultdict(int)
            for name, value, options in outcome.logs:
                entries.setdefault((name, repeats[name]), []).append((outcome.rows, value, options))
                repeats[name] += 1
        for (name, _), parts in entries.items():
            rows, values, all_options = zip(*parts, strict=True)
            merger, options = Merger(rows, metric_results), dict(all_options[0])
            sizes = [int(merging.unmarked(each.get("batch_size")) or 0) for each in all_options]
            options |= {"batch_size": sum(sizes) or sum(merger.samples), "sync_dist": False}
            if isinstance(values[0], str):
                options["metric_attribute"] = values[0]
                merged: Any = self.module.get_submodule(values[0])
            else:
                weights = sizes if len(set(sizes)) > 1 else None
                merged = _logged_value(values, merger, weights, options.get("reduce_fx", "mean"))
                if options.get("reduce_fx", "mean") == "mean":
                    means[name] = float(merged), options["batch_size"]
            self.module.log(name, merged, **options)
        return means

    def _warn(self, text: str) -> None:
        if self.module.trainer.is_global_zero:
            warnings.warn(f"{self._title} {text}", ShoalWarning, stacklevel=1)


def _touch(item: Any) -> None:
    if isinstance(item, Scalar):
        item.formula.map_values(_touch)
    if isinstance(value := merging.unmarked(item), Tensor):
        value.detach()


def _logged_value(
    values: Sequence[Scalar], merger: Merger, weights: list[int] | None, reduce_fx: Any
) -> float | Tensor:
    """Merges a logged value. One with no known formula is reduced as the step asks for steps."""
    reductions: dict[str, Callable[..., float]] = {"sum": sum, "max": max, "min": min}
    reduce = reductions.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
    if reduce and all(value.formula.kind in ("average", "constant") for value in values):
        return reduce(float(value.value) for value in values)
    number, first = merger.number(values, weights), values[0].value
    is_float = isinstance(first, Tensor) and first.is_floating_point()
    return number.to(first.dtype) if is_float else float(number)
