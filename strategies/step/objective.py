"""The base of what a strategy runs on each micro-batch: the user's code, and its side effects.

While that code runs, what it logs, adds to a list of the module or gives to a torchmetrics object
is only noted. The notes of all ranks are then merged, and every rank acts on them once.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from shoal.strategies.attributes import AttributeWatch, replaced_attributes
from shoal.strategies.containers import map_leaves
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.lightning.metric_sums import MetricSum, MetricSums
from shoal.strategies.model.inventory import Inventory
from shoal.strategies.step import merging
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.forward_state import ForwardState
from shoal.strategies.step.host_copies import HostCopies
from shoal.strategies.step.mean_loss import WeightedLoss
from shoal.strategies.step.merging import Merger, Reduced
from shoal.strategies.step.torchmetrics_calls import METRIC_TYPES, DeferredMetrics, MetricCall

_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")


@dataclass
class Outcome:
    """What the user's code did for one micro-batch."""

    rows: list[int] = field(default_factory=list)
    output: Any = None
    loss: WeightedLoss | None = None
    logs: list[tuple[str, Any, dict[str, Any]]] = field(default_factory=list)
    metric_calls: list[MetricCall] = field(default_factory=list)
    appended: dict[Any, list[Any]] = field(default_factory=dict)
    assigned: list[str] = field(default_factory=list)
    guesses: list[float] = field(default_factory=list)  # see `Sizes`
    mixed_for: str = ""  # the first block whose input the step had mixed over the samples

    def is_empty(self) -> bool:
        noted = self.logs or self.metric_calls or self.appended or self.assigned or self.mixed_for
        return self.output is None and self.loss is None and not noted


@dataclass
class StepResult:
    """The whole batch's result."""

    output: Any
    sums: MetricSums
    # Whether the loss is this batch's mean, and not a sum over a count that accumulates.
    is_mean: bool = False


class Objective:
    """The step that a strategy runs on each micro-batch of one batch of `samples`."""

    title = "The step"  # in messages

    def __init__(self, module: Any, kind: str, samples: int) -> None:
        self.module = module
        self.kind = kind  # a key of `STEPS`
        self.training = kind == "train"
        self.samples = samples
        self.sums = MetricSums()
        self.outcomes: list[Outcome] = []
        self.state: ForwardState | None = None
        self.before_pass: Callable[[int], None] = lambda stage: None
        self.after_pass: Callable[[Objective, Microbatch, Tensor | None], Tensor | None]
        self.after_pass = lambda objective, microbatch, root: root
        self._is_on_host = False
        self._losses_to_come = 0
        self._waits_to_copy: bool | None = None  # the argument of a `to_host` that has to wait
        self.inventory = inventory = Inventory(module)
        kinds = set(map(type, inventory.modules))
        has_metrics = any(issubclass(kind, METRIC_TYPES) for kind in kinds)
        self._metrics = DeferredMetrics(module if has_metrics else None)
        logging = {kind for kind in kinds if issubclass(kind, LightningModule)}
        self._loggers = [part for part in inventory.modules if type(part) in logging]
        self._watch = AttributeWatch(module)
        self._running: tuple[Outcome, FormulaTracker] | None = None

    @property
    def targets(self) -> float:
        """The count that the loss is a mean over, in this rank's micro-batches so far."""
        weights = (float(each.loss.weight.value) for each in self.outcomes if each.loss)
        return float(self.sums.loss.targets) + sum(weights)

    def is_only_a_sum(self) -> bool:
        """Whether the batch has given a summed loss, and can have changed nothing else."""
        may_change = self._metrics or (self.state is not None and self.state.has_buffers)
        return bool(self.sums.scores) and not may_change

    def run(self, microbatch: Microbatch) -> Tensor | None:
        """Runs the model and the loss. In training, returns the tensor to call backward on.

        That is a sum over the micro-batch, as the whole batch's count is not known yet. For a dummy
        batch, whose backward pass must run but add nothing, it is multiplied by 0.
        """
        raise NotImplementedError

    def finish(self, sums: MetricSums, outcomes: list[Outcome]) -> StepResult:
        """Takes all the ranks' sums and outcomes, and logs and updates what the step would have."""
        raise NotImplementedError

    def to_host(self, for_other_ranks: bool) -> None:
        """Copies the sums and outcomes to the host, once the last forward pass has run."""
        if not self._is_on_host:
            with HostCopies() as copies:
                sums = map_leaves(copies.start, self.sums)
                self.outcomes = merging.to_host(self.outcomes, copies, for_other_ranks)
            self.sums, self._is_on_host = sums.on_host(), True

    def to_host_when_complete(self, for_other_ranks: bool) -> None:
        """Calls `to_host` now, or as soon as the backward passes have given their losses."""
        self._waits_to_copy = for_other_ranks
        if not self._losses_to_come:
            self.to_host(for_other_ranks)

    def loss_to_come(self, microbatch: Microbatch) -> Callable[[Tensor], None]:
        """Returns a function with which a backward pass adds to the micro-batch's summed loss."""
        counts = bool(microbatch.samples)
        self._losses_to_come += counts

        def report(total: Tensor) -> None:
            if counts:
                self.sums.add({"loss": MetricSum(total, 0)})
                self._losses_to_come -= 1
                if self._waits_to_copy is not None:
                    self.to_host_when_complete(self._waits_to_copy)

        return report

    def note_call(self, block: str, arguments: list[Tensor]) -> None:
        if self._running is not None and any(map(self._running[1].is_coupled, arguments)):
            self._running[0].mixed_for = self._running[0].mixed_for or block

    @contextmanager
    def _noting(self, microbatch: Microbatch) -> Iterator[tuple[Outcome, FormulaTracker]]:
        """Notes the block's side effects in an outcome, which is then added to `outcomes`."""
        outcome, samples = Outcome(list(microbatch.rows)), max(1, microbatch.samples)
        tracker = self.state.glue_tracker() if self.state else None
        tracker = tracker or FormulaTracker(samples, self.inventory.buffer_ids)
        tracker.has_columns = microbatch.has_columns
        tracker.sizes.has_length = microbatch.has_lists
        log = partial(self._note_log, outcome, tracker)
        changes = [(module, "log", log) for module in self._loggers]
        changes += self._metrics.deferring(outcome.metric_calls, tracker)
        with self._watch as watch, tracker:
            self._running = outcome, tracker
            try:
                with replaced_attributes(changes):
                    yield outcome, tracker
            finally:
                self._running = None
            if not watch.is_quiet():
                outcome.appended = merging.capture(watch.appended(), tracker)
                outcome.assigned = watch.assigned()
            if outcome.is_empty():
                return
            outcome.guesses = tracker.sizes.guesses
            merging.touch_all(outcome)
        if microbatch.samples:
            self.outcomes.append(outcome)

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
                f"{self.title} logs {name!r}, which is not one number.\nLog its mean, for one."
            )
        else:
            value = merging.capture(int(value) if isinstance(value, bool) else value, tracker)
        outcome.logs.append((name, value, options))

    def _apply_effects(self, outcomes: list[Outcome]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the torchmetrics calls' results, and each logged mean with its batch size."""
        if not outcomes:
            return [], {}
        rows = [each.rows for each in outcomes]
        results = self._metrics.apply([each.metric_calls for each in outcomes], rows)
        for path in dict.fromkeys(path for each in outcomes for path in each.appended):
            given = [each for each in outcomes if path in each.appended]
            merger = Merger([each.rows for each in given], results)
            added = merger.merge_added([each.appended[path] for each in given])
            AttributeWatch(self.module).extend(path, added)
        if len(outcomes[0].rows) < self.samples:
            self._warn_of_split(outcomes)
        return results, self._log(outcomes, results)

    def _warn_of_split(self, outcomes: list[Outcome]) -> None:
        for name in dict.fromkeys(name for each in outcomes for name in each.assigned):
            self.warn(
                f"sets self.{name}, which happens once for each micro-batch, and only on the "
                "rank that runs it. Use self.log, a torchmetrics object or a buffer instead."
            )
        if block := next((each.mixed_for for each in outcomes if each.mixed_for), None):
            self.warn(
                f"mixes the samples before it calls {block}, and sees one micro-batch at a time. "
                "Mix them in a collate_fn or in on_after_batch_transfer, which see the whole batch."
            )
        sizes = {len(each.rows) for each in outcomes}
        guesses = [each.guesses[0] for each in outcomes if each.guesses]
        # It is a count after all if every micro-batch has one, which follows their sizes.
        is_confirmed = len(guesses) == len(outcomes) and len(sizes) == len(set(guesses)) > 1
        if guesses and not is_confirmed:
            self.warn(
                f"scales a sum by {guesses[0]:g}, and Shoal "
                "cannot tell whether that grows with the samples. If it does, divide by x.shape[0] "
                "on its own. If it is a constant, make it a tensor."
            )

    def _log(
        self, outcomes: list[Outcome], metric_results: Sequence[Any]
    ) -> dict[str, tuple[float, int]]:
        means = {}
        entries: dict[tuple[str, int], list[tuple[list[int], Any, dict[str, Any]]]] = {}
        for outcome in outcomes:
            repeats: Counter[str] = Counter()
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
            if merger.has_averaged:
                self.warn(
                    f"logs {name!r}, which Shoal cannot make from sums over the samples, so it is "
                    "averaged over the micro-batches. Use a torchmetrics object for an exact value."
                )
            self.module.log(name, as_logged(merged), **options)
        return means

    def warn(self, text: str) -> None:
        if self.module.trainer.is_global_zero:
            warnings.warn(f"{self.title} {text}", ShoalWarning, stacklevel=1)


def as_logged(value: Any) -> Any:
    """Makes a number a tensor on the host. Lightning would wait to copy it to the device."""
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return torch.tensor(value, dtype=dtype) if isinstance(value, int | float) else value


def _logged_value(
    values: Sequence[Reduced], merger: Merger, weights: list[int] | None, reduce_fx: Any
) -> float | Tensor:
    """Merges a logged value. One with no known formula is reduced as the step asks for steps."""
    reductions: dict[str, Callable[..., float]] = {"sum": sum, "max": max, "min": min}
    reduce = reductions.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
    if reduce and all(value.formula.kind in ("average", "constant") for value in values):
        return reduce(float(value.value) for value in values)
    number, first = merger.number(values, weights), values[0].value
    is_float = isinstance(first, Tensor) and first.is_floating_point()
    return number.to(first.dtype) if is_float else float(number)
