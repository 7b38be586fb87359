"""Records a step's calls of torchmetrics objects, so that they force nothing.

A call is one `JOINED` node, which runs after the pass, on every rank and on the whole batch. So
each rank has a metric's whole state, and `compute` needs no collective.
"""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.containers import leaves_of, map_tensors, tensors_in
from shoal.strategies.graph.calls import container_filler
from shoal.strategies.graph.examples import example_of
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.nodes import Node, Spec, Value
from shoal.strategies.graph.recorder import Recorder
from shoal.strategies.rules.placements import JOINED, WHOLE
from shoal.strategies.rules.table import Split
from shoal.strategies.seeds import preserve_rng_state

_TOKEN = Spec.dense((0,), torch.bool, torch.device("cpu"))  # puts the calls in order
_METHODS = ("forward", "update", "compute", "reset")


def unsynchronised(module: nn.Module) -> AbstractContextManager[None]:
    """Keeps the module's metrics from summing their states over the ranks, within the block."""
    metrics = (part for part in module.modules() if isinstance(part, Metric))
    return replaced_attributes((metric, "distributed_available_fn", bool) for metric in metrics)


def _empty_copy(metric: nn.Module) -> Any:
    """Copies a metric without the samples that it has collected, or the weights that it uses."""
    parts = [part for part in metric.modules() if isinstance(part, Metric)]
    memo: dict[int, Any] = {id(p): p for p in metric.parameters()}
    memo |= {
        id(own): [] for part in parts for own in part.metric_state.values() if type(own) is list
    }
    ours = (vars(part).get(name) for part in metric.modules() for name in _METHODS)
    other: Any = copy.deepcopy(metric, memo | {id(own): None for own in ours if own is not None})
    for part in other.modules():
        for name in (name for name in _METHODS if vars(part).get(name, 0) is None):
            del vars(part)[name]
    other.reset()
    return other


class MetricCalls:
    """`results` remembers what each metric's `forward` returns, or None if that is no scalar.

    `agree` gives a rank's answer, or None if that of any rank is None.
    """

    def __init__(
        self, recorder: Recorder, results: dict[int, Any], agree: Callable[[Any], Any]
    ) -> None:
        self._recorder, self._results, self._agree = recorder, results, agree
        self._last: list[Value] = []
        self.sources: list[tuple[weakref.ref[Tensor], Any]] = []

    def changes(self, metrics: Sequence[nn.Module]) -> Iterator[tuple[Any, str, Any]]:
        for metric, name in ((metric, name) for metric in metrics for name in _METHODS):
            yield metric, name, partial(self._on_call, metric, name, getattr(metric, name))

    def _on_call(self, metric: Any, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if Lazy.record is None:
            return method(*args, **kwargs)
        recorder, title = self._recorder, f"{type(metric).__name__}.{name}"
        with recorder.suspended():
            tensors = list(map(recorder.lazily, tensors_in([*args, kwargs])))
            fill = container_filler(args, kwargs)
            is_due = any(type(each) is Lazy for each in tensors) or self._is_pending()
            if is_due and name == "update":
                return self._add(metric, title, method, fill, tensors, None)
            if is_due and name == "forward" and (result := self._result(metric, fill, tensors)):
                return self._add(metric, title, method, fill, tensors, result[0])
            forced = recorder.force([*map(recorder.value_of, tensors), *self._last], title)
            args, kwargs = fill(forced[: len(tensors)])
            return self._marked(metric, method(*args, **kwargs))

    def _is_pending(self) -> bool:
        return any(value.real is None for value in self._last)

    def _result(self, metric: Any, fill: Any, tensors: list[Tensor]) -> list[Any] | None:
        """Tries a copy of the metric on two samples."""
        if id(metric) not in self._results:
            host, result = self._recorder.host, None
            own = host.own_samples
            piece = own._replace(rows=own.rows[:2], loaded=own.loaded[:2])
            values = list(map(self._recorder.value_of, tensors))
            with preserve_rng_state(host.device), warnings.catch_warnings(action="ignore"):
                try:
                    examples = [example_of(value, piece) for value in values]
                    examples = [
                        x[: len(piece.rows)]
                        if v.placement in (WHOLE, JOINED) and x.shape[:1] == (own.samples,)
                        else x
                        for x, v in zip(examples, values, strict=True)
                    ]
                    args, kwargs = fill(examples)
                    result = _empty_copy(metric)(*args, **kwargs)
                except Exception:  # the true arguments are then forced
                    pass
            are_scalars = all(isinstance(x, Tensor) and not x.dim() for x in leaves_of(result))
            self._results[id(metric)] = self._agree([result] if are_scalars else None)
        found: list[Any] | None = self._results[id(metric)]
        return found

    def _add(
        self, metric: Any, title: str, method: Any, fill: Any, tensors: list[Tensor], result: Any
    ) -> Any:
        recorder, count = self._recorder, len(tensors)
        states = getattr(metric, "metric_state", {})
        own = ((key, item) for key, item in vars(metric).items() if key[0] != "_")
        settings = [(metric, k, x) for k, x in own if k not in states and k not in _METHODS]

        def run(_: Any, given: list[Tensor]) -> list[Tensor]:
            args, kwargs = fill(given[:count])
            with replaced_attributes(
                own for own in settings if vars(metric).get(own[1]) is not own[2]
            ):
                found = method(*args, **kwargs)
            return [
                torch.empty(0, dtype=torch.bool),
                *tensors_in(None if result is None else found),
            ]

        node = Node(
            title, run, [*map(recorder.value_of, tensors), *self._last], recorder.graph.layer
        )
        node.has_effects, node.cause = True, recorder.cause(title)
        node.grad_enabled &= bool(getattr(metric, "is_differentiable", True) is not False)
        specs = [_TOKEN, *map(Spec.of, tensors_in(result))]
        split = Split([None] * len(node.inputs), [JOINED] * len(specs))
        token, *values = recorder.operators.emit(node, split, specs, len(title))
        self._last, outputs = [token], iter(values)
        return self._marked(metric, map_tensors(lambda _: Lazy(next(outputs)), result))

    def _marked(self, metric: Any, result: Any) -> Any:
        """Notes the metric that has given each value, so that a task may return either."""
        members: dict[Any, Any] = (
            dict(metric.items()) if isinstance(metric, MetricCollection) else {}
        )
        for key, value in result.items() if isinstance(result, dict) else [(None, result)]:
            if isinstance(value, Tensor) and (key is None or key in members):
                self.sources.append((weakref.ref(value), members.get(key, metric)))
        return result

    def source_of(self, value: Any) -> Metric | None:
        """The metric that a value is, or whose call has returned it."""
        found = (metric for own, metric in self.sources if own() is value)
        return value if isinstance(value, Metric) else next(found, None)
