"""Runs a module that has no steps of its own, but `layers`, `loss` and optionally `metrics`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from shoal.strategies import operands as glue
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.lightning.metric_sums import MetricSum, MetricSums, as_metric_sum
from shoal.strategies.lightning.module_contract import call_model
from shoal.strategies.step import mean_loss, merging
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.merging import Merger
from shoal.strategies.step.objective import Objective, Outcome, StepResult, as_logged


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list)


class LayersAndLoss(Objective):
    """Calls a module's `layers`, and sums its `loss` and, in evaluation, its `metrics`.

    A metric is a (sum, count), a torchmetrics object, or a plain value. A plain one that is not
    made of sums, such as an AUROC, is computed again from the whole batch's output, on every rank.
    """

    def __init__(self, module: Any, kind: str, samples: int, logger: bool = True) -> None:
        super().__init__(module, kind, samples)
        self._logger = logger
        self.title = getattr(module, "title", type(module).__name__)

    def _call_model(self, microbatch: Microbatch) -> Any:
        return call_model(self.module.layers, microbatch.input)

    def _forward(self, microbatch: Microbatch) -> tuple[Any, Any]:
        """Returns the model's output, and the loss."""
        output = self._call_model(microbatch)
        return output, self.module.loss(output, microbatch.target)

    def run(self, microbatch: Microbatch) -> Tensor | None:
        with self._noting(microbatch) as (outcome, tracker):
            output, loss = self._forward(microbatch)
            is_sum = _is_pair(loss)
            with glue.outside_glue() if is_sum else nullcontext():
                score = as_metric_sum(loss, microbatch.samples)
            if not is_sum:
                loss = torch.as_tensor(loss)
                root, outcome.loss = mean_loss.weigh(loss, tracker, microbatch.samples)
            scores = {"loss": score} if is_sum else {}
            if not self.training and callable(getattr(self.module, "metrics", None)):
                scores |= self._score(output, microbatch, outcome, tracker)
        if is_sum:
            root = torch.as_tensor(score.total).reshape(())
        if not microbatch.samples:
            return 0 * root
        with glue.outside_glue():
            self.sums.add(scores)
            larger = [part for part in glue.operands(scores.values()) if part.dim()]
        merging.touch_all(larger)  # a scalar crosses every cut anyway
        return root

    def _metrics_of(self, output: Any, target: Any) -> dict[str, Any]:
        """The module's metrics, with each torchmetrics object as its name in the module."""
        given, found = self.module.metrics(output, target), {}
        for name, value in given.items():
            is_group = isinstance(value, MetricCollection)
            for key, each in value.items() if is_group else [(name, value)]:
                found[key] = self._metrics.name_of(each, None) if isinstance(each, Metric) else each
        return found

    def _score(
        self, output: Any, microbatch: Microbatch, outcome: Outcome, tracker: FormulaTracker
    ) -> dict[str, MetricSum]:
        """Returns the metrics that are sums, and notes the others in the outcome."""
        sums, others = {}, {}
        for name, value in self._metrics_of(output, microbatch.target).items():
            if not isinstance(value, str):
                score = as_metric_sum(value, microbatch.samples, f"metric {name}")
            if _is_pair(value):
                sums[name] = score
            else:
                others[name] = merging.capture(value, tracker)
        formulas = [each.formula for each in others.values() if not isinstance(each, str)]
        is_hidden = any(
            each.has("opaque") or not (each.has("total") or each.has("metric")) for each in formulas
        )
        if others:
            whole = is_hidden and microbatch.samples < self.samples
            arguments = merging.capture((output, microbatch.target), tracker) if whole else None
            outcome.output = others, arguments
        return sums

    def _plain_metrics(self, outcomes: list[Outcome], results: list[Any]) -> dict[str, Any]:
        """Merges the metrics that are not sums, and logs those of torchmetrics objects."""
        merger, merged = Merger([each.rows for each in outcomes], results), {}
        others, arguments = zip(*(each.output for each in outcomes), strict=True)
        whole: dict[str, Any] = {}
        if all(each is not None for each in arguments):
            with self._noting(Microbatch(None, None, 0, 0)):  # its side effects are there already
                whole = self._metrics_of(*merger.merge(arguments))
        for name, first in others[0].items():
            if isinstance(first, str) or first.formula.kind == "metric":
                path = first if isinstance(first, str) else self._source(outcomes[0], first.formula)
                metric = self.module.get_submodule(path)
                self._log_value(name, metric, metric_attribute=path)
            elif name in whole:
                merged[name] = MetricSum(float(whole[name]) * self.samples, self.samples)
            else:
                value = float(merger.number([each[name] for each in others]))
                merged[name] = MetricSum(value * self.samples, self.samples)
        if merger.has_averaged:
            self.warn(
                "has a metric that is averaged over micro-batches. Use a torchmetrics object."
            )
        return merged

    def _source(self, outcome: Outcome, formula: Any) -> str:
        """The name in the module of the torchmetrics object whose call gave a value."""
        index, key = formula.value
        metric = self.module.get_submodule(outcome.metric_calls[index].metric)
        return self._metrics.name_of(metric if key is None else dict(metric.items())[key], None)

    def _log_value(self, name: str, value: Any, **options: Any) -> None:
        self.module.log(
            f"{self.kind}_{name}", value, prog_bar=name == "loss", logger=self._logger, **options
        )

    def finish(self, sums: MetricSums, outcomes: list[Outcome]) -> StepResult:
        results, _ = self._apply_effects(outcomes)
        if means := [each for each in outcomes if each.loss]:
            merger, parts = (
                Merger([e.rows for e in means], results),
                [e.loss for e in means if e.loss],
            )
            advice = "Return (sum, count of targets) to say how it adds up."
            value, count = mean_loss.whole_loss(
                parts, merger, lambda t: self.warn(f"{t}. {advice}")
            )
            sums.add({"loss": MetricSum(value * count, count)})
        if scored := [each for each in outcomes if each.output is not None]:
            sums.add(self._plain_metrics(scored, results))
        for name, score in sums.scores.items():
            if score.targets:
                self._log_value(name, as_logged(score.mean), batch_size=score.targets)
        loss = torch.tensor((sums if sums.scores else self.sums).loss.mean, dtype=torch.float64)
        is_mean = bool(means) and not getattr(self.module, "accumulates_counts", False)
        return StepResult({"loss": loss, "samples": self.samples, "tally": sums}, sums, is_mean)
