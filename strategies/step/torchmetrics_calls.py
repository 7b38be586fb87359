"""Defers a step's calls of torchmetrics objects, to make each once with the whole batch.

Every rank then holds each metric's whole state, so `compute` needs no collective, and may be called
on any of them.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import ShoalError
from shoal.strategies.step import merging
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.formulas import Formula

METRIC_TYPES = (Metric, MetricCollection)
_METHODS = ("forward", "update", "compute", "reset")


class MetricCall(NamedTuple):
    metric: str  # its name in the module
    method: str
    args: Any
    kwargs: Any


def unsynchronised(module: nn.Module) -> AbstractContextManager[None]:
    """Keeps the module's metrics from summing their states over the ranks, within the block."""
    metrics = (part for part in module.modules() if isinstance(part, Metric))
    return replaced_attributes((metric, "distributed_available_fn", bool) for metric in metrics)


class DeferredMetrics:
    """Stands between a step and the torchmetrics objects of `module`."""

    def __init__(self, module: nn.Module | None) -> None:
        parts = () if module is None else module.named_modules()
        self._metrics = {n: m for n, m in parts if isinstance(m, METRIC_TYPES)}
        self._scratch: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def name_of(self, metric: Metric, stated: str | None) -> str:
        if (name := next((n for n, m in self._metrics.items() if m is metric), stated)) is None:
            raise ShoalError(
                f"A logged {type(metric).__name__} is not an attribute of the LightningModule.\n"
                "Assign it to self in __init__."
            )
        return name

    def deferring(
        self, calls: list[MetricCall], tracker: FormulaTracker
    ) -> list[tuple[Any, str, Any]]:
        """The attributes with which calls go to `calls`, and return the micro-batch's values."""
        for name in self._metrics.keys() - self._scratch.keys():
            self._scratch[name] = _empty_copy(self._metrics[name])
        return [
            (metric, method, partial(self._defer, calls, tracker, name, method))
            for name, metric in self._metrics.items()
            for method in _METHODS
        ]

    def _defer(
        self,
        calls: list[MetricCall],
        tracker: FormulaTracker,
        name: str,
        method: str,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        calls.append(MetricCall(name, method, *merging.capture((args, kwargs), tracker)))
        if method in ("update", "reset"):
            return None
        scratch = self._scratch[name]
        scratch.reset()
        with warnings.catch_warnings(action="ignore"):  # such as of a class with no samples here
            for call in calls if method == "compute" else ():
                if call.metric == name and call.method in ("forward", "update"):
                    scratch.update(*merging.unmarked(call.args), **merging.unmarked(call.kwargs))
            result = getattr(scratch, method)(*args, **kwargs)
        for key, value in _scalars(result):
            tracker.assign(value, Formula("metric", value=(len(calls) - 1, key)))
        return result

    def apply(self, calls: Sequence[list[MetricCall]], rows: Sequence[Any]) -> list[Any]:
        """Makes the micro-batches' calls, as one if they are alike. Returns its results."""
        if all([call[:2] for call in own] == [call[:2] for call in calls[0]] for own in calls):
            results: list[Any] = []
            merger = merging.Merger(rows, results)
            for parts in zip(*calls, strict=True):
                arguments = merger.merge([(part.args, part.kwargs) for part in parts])
                results.append(self._call(MetricCall(*parts[0][:2], *arguments)))
            return results
        for call in (call for own in calls for call in own):
            self._call(merging.unmarked(call))
        return []

    def _call(self, call: MetricCall) -> Any:
        return getattr(self._metrics[call.metric], call.method)(*call.args, **call.kwargs)


def _empty_copy(metric: nn.Module) -> nn.Module:
    """Copies a metric without the samples that it has collected, or the weights that it uses."""
    states = (part.metric_state for part in metric.modules() if isinstance(part, Metric))
    memo: dict[int, Any] = {id(v): [] for own in states for v in own.values() if type(v) is list}
    with unsynchronised(metric):  # the scout runs on one rank, before the strategy has done this
        return copy.deepcopy(metric, memo | {id(p): p for p in metric.parameters()})


def _scalars(result: Any) -> Iterator[tuple[Any, Tensor]]:
    items = result.items() if isinstance(result, Mapping) else [(None, result)]
    return ((key, value) for key, value in items if isinstance(value, Tensor) and not value.dim())
