"""Times each layer on a real micro-batch, one at a time, so that no rank builds the whole model."""

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shoal.strategies.attributes import default_dtype
from shoal.strategies.graph.examples import example_of
from shoal.strategies.graph.nodes import Value
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.split.tensor import SplitTensor, innermost
from shoal.strategies.profiling.balance import Cost
from shoal.strategies.profiling.link import clock
from shoal.strategies.profiling.trace import Trace
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.p2p import token_cut
from shoal.strategies.runtime.plan import Source
from shoal.strategies.runtime.stage import run_checkpointed, run_nodes, suits_selective
from shoal.strategies.runtime.weight_grads import (
    DeferredGrad,
    WeightGrads,
    accumulate_weight_grads,
)

T = TypeVar("T")

MAX_ROUNDS = 7
TIME_BUDGET_S = 3.0


class TracedLayer:
    """A layer of a trace, which can be run by itself on `samples` samples, on made-up inputs."""

    def __init__(self, trace: Trace, index: int, samples: int) -> None:
        self._trace, self._plan, self._piece = trace, trace.plan.stages[index], trace.piece(samples)
        self.block, self.device = trace.called[index], trace.device
        nodes, sources = self._plan.nodes, self._plan.sources
        self.weights = [*self.block.parameters()]
        self.weights += [v.weight for v, kind in sources.items() if kind is Source.WEIGHT]  # type: ignore[misc]
        self.key: Hashable = tuple(  # it is the same for the repeats of a layer
            (node.call.state.sizes if node.call else node.name, *(v.spec for v in node.inputs))
            for node in nodes
        )
        self.sent, self.is_cast = self._plan.sent, any(n.call and n.call.autocast for n in nodes)
        self._examples: dict[Value, Tensor] = {}
        received = self._plan.received if trace.axes else ()
        self._cuts = {v: cut for v in received if (cut := token_cut(trace.axes, v, self._piece))}  # type: ignore[arg-type]

    def inputs(self) -> dict[Value, Tensor]:
        """New leaves for the layer's inputs, apart from any weights that the glue uses."""
        for value in (*self._plan.received, *(v for v in self._plan.sources if v.weight is None)):
            if value not in self._examples:
                example, cut = example_of(value, self._piece), self._cuts.get(value)
                self._examples[value] = cut.take(example, 0).clone() if cut else example
        return {
            v: own.detach().requires_grad_(v.requires_grad) for v, own in self._examples.items()
        }

    def run(
        self,
        inputs: dict[Value, Tensor],
        mode: str = "never",
        weight_grads: WeightGrads | None = None,
    ) -> Any:
        """Returns this rank's parts of the outputs. `mode` is that of activation checkpointing.

        With `weight_grads`, the layer runs as it does in a pipeline.
        """
        return list(map(innermost, self.outputs(inputs, mode, weight_grads).values()))

    def outputs(
        self,
        inputs: dict[Value, Tensor],
        mode: str = "never",
        weight_grads: WeightGrads | None = None,
    ) -> dict[Value, Tensor]:
        plan, trace, env = self._plan, self._trace, dict(inputs)
        env |= {v: trace.meta_weights.current[id(v.weight)] for v in plan.sources if v not in env}
        env |= {v: SplitTensor(env[v], trace.axes.context, cut) for v, cut in self._cuts.items()}  # type: ignore[union-attr]
        trace.runner.pool, trace.runner.weight_grads = PendingUpdates(), weight_grads
        recomputing: Callable[[], Any] = weight_grads.deferring if weight_grads else nullcontext
        trace.runner.stale = {
            node for node in plan.nodes if node.call and not node.call.state.is_as_then()
        }
        for node in plan.after_fused_heads(None)[0]:
            node.on_loss = lambda: None
        plan.find_lifetimes()
        for nodes in plan.layers():
            is_selective = mode == "selective"
            is_unsuited = is_selective and not suits_selective(nodes, lambda _: False)
            if mode == "never" or is_unsuited or nodes[0].outputs[0].is_data:
                run_nodes(plan, nodes, env, self._piece, grad=True)
            else:
                run_checkpointed(plan, nodes, env, self._piece, recomputing, is_selective)
        return {value: env[value] for value in (*plan.sent, *plan.outputs)}


def time_passes(layer: TracedLayer, mode: str = "never") -> Cost:
    """Times one forward and backward pass."""
    weight_grads, rows, marks = WeightGrads(), PendingEmbeddingGrads(), [0.0] * 5
    products: list[DeferredGrad] = []
    marks[0] = clock(layer.device)
    outputs = layer.run(layer.inputs(), mode, weight_grads)
    marks[1] = clock(layer.device)
    roots = [root for root in outputs if root.grad_fn is not None]  # not inputs passed through
    grads = [torch.ones_like(root) for root in roots]
    marks[2] = clock(layer.device)
    with weight_grads.deferring(products.append, rows):
        if roots:
            torch.autograd.backward(roots, grads)
    marks[3] = clock(layer.device)
    accumulate_weight_grads(products)
    marks[4] = clock(layer.device)
    rows.add_all()  # not timed: it runs once for many micro-batches
    forward, _, backward, weights = np.diff(marks).tolist()
    return Cost(forward, backward, weights)


class LayerProfiler:
    """Benchmarks a trace's layers on a micro-batch of `samples`. The last includes the loss."""

    def __init__(self, trace: Trace, samples: int) -> None:
        self.trace, self.samples = trace, samples

    def map_layers(self, probe: Callable[[TracedLayer], T]) -> list[T]:
        """Returns `probe`'s result for each layer. Repeats of a layer are probed only once.

        The layer has had a warm-up pass by then, so its gradients are already allocated.
        """
        known: dict[Hashable, T] = {}
        results, trace = [], self.trace
        with trace.as_on_device(), torch.enable_grad(), default_dtype(trace.default_dtype):
            for index in range(len(trace.layers)):
                if (layer := TracedLayer(trace, index, self.samples)).key not in known:
                    with trace.with_weights(layer.weights):
                        time_passes(layer)
                        known[layer.key] = probe(layer)
                results.append(known[layer.key])
        return results

    def time_round(
        self, modes: Sequence[str], before: Callable[[], Any] = lambda: None
    ) -> list[Cost]:
        """Times every layer once for each of the `modes` of activation checkpointing.

        Returns all the layers' costs for the first mode, then for the next.
        """

        def probe(layer: TracedLayer) -> list[Cost]:
            costs = []
            for mode in modes:
                before()
                costs.append(time_passes(layer, mode))
            return costs

        return [
            cost._replace(sent=size, tensors=count)
            for costs in zip(*self.map_layers(probe), strict=True)
            for cost, (size, count) in zip(costs, self.trace.sent(self.samples), strict=True)
        ]


def median_costs(rounds: Sequence[Sequence[Cost]]) -> list[Cost]:
    """Combines rounds of timings: each cost's median fraction of a round, times the median round.

    A shared machine's speed drifts from second to second, and less within one quick round.
    """
    seconds = np.array(rounds)[..., :3]  # round, layer, part
    totals = seconds.sum((1, 2), keepdims=True)
    fractions = np.median(seconds / totals, 0)
    parts = (fractions / fractions.sum() * np.median(totals)).tolist()
    return [Cost._make([*times, *cost[3:]]) for times, cost in zip(parts, rounds[0], strict=True)]


def measure(profiler: LayerProfiler, mode: str) -> list[Cost]:
    """Times each layer in training, over up to `MAX_ROUNDS` rounds or about `TIME_BUDGET_S`."""
    rounds: list[list[Cost]] = []
    deadline = time.perf_counter() + TIME_BUDGET_S
    while len(rounds) < MAX_ROUNDS and (not rounds or time.perf_counter() < deadline):
        rounds.append(profiler.time_round([mode]))
    return median_costs(rounds)
