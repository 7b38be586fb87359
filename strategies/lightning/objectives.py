"""What a strategy runs on a batch: a module's own step, or its `layers`, `loss` and `metrics`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from shoal.strategies.data import batches
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.metric_calls import MetricCalls
from shoal.strategies.graph.recorder import Recorder
from shoal.strategies.lightning.logs import as_logged
from shoal.strategies.lightning.metric_sums import MetricSum, MetricSums, check_score
from shoal.strategies.lightning.module_contract import STEPS, call_layers

_COUNT_KEY = "loss_count"
_VALIDATION_LOSSES = ("val_loss", "val/loss")


class Recording(Protocol):
    """What a step or a trace can tell of the code that it has recorded."""

    recorder: Recorder
    metric_calls: MetricCalls


@dataclass
class Result:
    """What the user's code has given. Its tensors may be lazy."""

    output: Any = None
    loss: Tensor | None = None
    is_sum: bool = False  # whether `loss` is yet to be divided by its count
    weighs_by_count: bool = False  # against the other batches of an optimizer step
    scores: dict[str, MetricSum] = field(default_factory=dict)
    means: set[str] = field(default_factory=set)  # the scores whose `total` is a mean


class OwnStep:
    """Calls the module's step, with `arguments` after the batch."""

    def __init__(self, module: LightningModule, kind: str, arguments: Sequence[Any]) -> None:
        self._module, self._kind, self._arguments = module, kind, arguments

    def run(self, batch: Any, samples: int, recording: Recording) -> Result:
        output = getattr(self._module, STEPS[self._kind])(batch, *self._arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._kind == "val" and isinstance(loss, Tensor) and not loss.dim():
            return Result(output, scores={"loss": MetricSum(loss, samples)}, means={"loss"})
        if self._kind == "train" and not self._module.automatic_optimization:
            is_given = isinstance(loss, Tensor) and loss.numel() == 1
            losses: list[Any] = [loss] if is_given else getattr(recording, "losses", [])
            scores = {"loss": MetricSum(sum(losses[1:], losses[0]), samples)} if losses else {}
            return Result(output, scores=scores, means={"loss"})
        if self._kind != "train" or output is None:
            return Result(output)
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            found = f"tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else None
            raise ShoalError(
                f"{type(self._module).__name__}.training_step gave a "
                f"{found or type(output).__name__}, and no loss of one number.\n"
                'Return the loss, or a dict with the key "loss".'
            )
        is_stated = isinstance(output, Mapping) and _COUNT_KEY in output
        targets = output[_COUNT_KEY] if is_stated else recording.recorder.count_of_loss(samples)
        score = MetricSum(loss, 1 if targets is None else targets)
        return Result(output, loss, scores={"loss": score}, means={"loss"})

    def report(
        self, result: Result, sums: MetricSums, logged: Mapping[str, Any], samples: int
    ) -> Any:
        """Returns what Lightning gets, and corrects `sums`."""
        names = [name for name in _VALIDATION_LOSSES if name in logged and self._kind != "train"]
        for value, size in (logged[name] for name in names[:1]):
            sums.scores["loss"] = MetricSum(float(value) * (size := int(size or samples)), size)
        return result.output


class LayersAndLoss:
    """Calls a module's `layers`, then its `loss` and, in evaluation, its `metrics`.

    A metric is a (sum, count), a torchmetrics object or what that returns, or a plain value. The
    loss may come in a dict, under "loss", beside metrics that are wanted in training too.
    """

    def __init__(self, module: Any, kind: str, logger: bool) -> None:
        self._module, self._kind, self._logger = module, kind, logger
        self._objects: dict[str, Metric] = {}

    def run(self, batch: Any, samples: int, recording: Recording) -> Result:
        module = self._module
        input, target = getattr(module, "split_batch", batches.split_batch)(batch)
        output = call_layers(module, input)
        loss, result = module.loss(output, target), Result()
        if isinstance(loss, Mapping) and "loss" in loss:
            for name in (name for name in loss if name != "loss"):
                self._score(result, name, loss[name], lambda: samples)
            loss = loss["loss"]
        result.is_sum = self._score(
            result, "loss", loss, lambda: recording.recorder.count_of_loss(samples)
        )
        result.loss = total if isinstance(total := result.scores["loss"].total, Tensor) else None
        result.weighs_by_count = result.is_sum or getattr(module, "accumulates_counts", False)
        if self._kind != "train" and callable(getattr(module, "metrics", None)):
            for name, value in module.metrics(output, target).items():
                is_group = isinstance(value, MetricCollection)
                for key, each in value.items() if is_group else [(name, value)]:
                    if (metric := recording.metric_calls.source_of(each)) is not None:
                        self._objects[key] = metric
                    else:
                        self._score(result, key, each, lambda: samples)
        return result

    def _score(self, result: Result, name: str, value: Any, count: Callable[[], Any]) -> bool:
        """Returns whether the value is a (sum, count)."""
        check_score(value, name if name == "loss" else f"metric {name}")
        is_pair = isinstance(value, tuple | list)
        result.scores[name] = MetricSum(*value) if is_pair else MetricSum(value, count())
        result.means |= set() if is_pair else {name}
        return is_pair

    def _log(self, name: str, value: Any, **options: Any) -> None:
        self._module.log(
            f"{self._kind}_{name}", value, prog_bar=name == "loss", logger=self._logger, **options
        )

    def report(self, result: Result, sums: MetricSums, logged: Any, samples: int) -> Any:
        names = {part: name for name, part in self._module.named_modules()} if self._objects else {}
        for name, metric in self._objects.items():
            if metric not in names:
                raise ShoalError(
                    f"The metric {name} is not an attribute of the task or the LightningModule.\n"
                    "Assign it to self in __init__."
                )
            self._log(name, metric, metric_attribute=names[metric])
        for name, score in sums.scores.items():
            if score.targets:
                self._log(name, as_logged(score.mean), batch_size=score.targets)
        loss = torch.tensor(sums.loss.mean, dtype=torch.float64)
        return {"loss": loss, "samples": samples, "tally": sums}
