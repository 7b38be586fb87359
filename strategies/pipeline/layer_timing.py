"""Times each layer on a real micro-batch, one at a time, so that no rank builds the whole model."""

import copy
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.base import MicrobatchStrategy
from shoal.strategies.batchnorm.patching import batch_norms_in, patch_batch_norms
from shoal.strategies.measuring.link import clock
from shoal.strategies.model.activation_checkpointing import (
    LayerRunner,
    copy_buffers,
    scratch_buffers,
)
from shoal.strategies.model.deferred_init import materialize, materialized_copy, named_tensors
from shoal.strategies.pipeline.balance import Cost
from shoal.strategies.pipeline.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.pipeline.partition import outside_layers
from shoal.strategies.pipeline.weight_grads import (
    DeferredGrad,
    WeightGrads,
    accumulate_weight_grads,
)
from shoal.strategies.step.batches import Microbatch, count_samples, shapes_of, tensors_in
from shoal.strategies.step.metrics import Objective

T = TypeVar("T")

MAX_ROUNDS = 7
TIME_BUDGET_S = 3.0
_INTERNALS = vars(nn.Module()).keys() - {"training"}


def as_leaves(value: Any) -> Any:
    """Detaches every tensor in `value`, keeping its `requires_grad`."""
    return apply_to_collection(value, Tensor, lambda t: t.detach().requires_grad_(t.requires_grad))


def _attribute_key(value: Any) -> Hashable:
    """A hashable key for a module's attribute. Functions and other objects compare by identity."""
    if isinstance(value, Tensor):
        return shapes_of(value)
    is_plain = isinstance(value, bool | int | float | str | tuple | list | dict | None)
    return repr(value) if is_plain else id(value)


def _signature(layer: nn.Module, value: Any) -> tuple[Any, ...]:
    """A key that is equal for repeats of a block, so that they are timed once and cost the same."""
    settings = [
        (
            type(module),
            *((k, _attribute_key(v)) for k, v in vars(module).items() if k not in _INTERNALS),
        )
        for module in layer.modules()
    ]
    tensors = [tensor for _, tensor in named_tensors(layer)] + tensors_in(value)
    return tuple(settings), shapes_of(tensors), tuple(t.requires_grad for t in tensors)


def _scratch_copy(layer: nn.Module) -> nn.Module:
    """Deep-copies a layer, with any deferred weights materialised in the copy only."""
    memo: dict[int, Any] = {
        id(tensor): materialized_copy(tensor) for _, tensor in named_tensors(layer)
    }
    for module in layer.modules():  # deepcopy refuses non-leaf tensors, as `weight_norm` makes
        derived = [t for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf]
        memo |= {id(tensor): tensor.detach() for tensor in derived}
    return copy.deepcopy(layer, memo)


def time_passes(
    runner: LayerRunner,
    value: Any,
    microbatch: Microbatch,
    objective: Objective | None,
    recompute: bool = False,
) -> tuple[Cost, Any]:
    """Times one forward and backward pass. Returns the cost, and the detached output."""
    weight_grads, rows, marks = WeightGrads(), PendingEmbeddingGrads(), [0.0] * 5
    products: list[DeferredGrad] = []
    runner.recompute_context = weight_grads.deferring
    with (
        weight_grads.intercepting(runner.layers),
        patch_batch_norms(batch_norms_in(*runner.layers), pooled=True),
    ):
        marks[0] = clock(runner.device)
        output = runner(as_leaves(value), microbatch, objective, recompute)
        marks[1] = clock(runner.device)
        roots = [objective.record(output)] if objective else tensors_in(output)
        roots = [root for root in roots if root.grad_fn is not None]  # not inputs passed through
        grads = [torch.ones_like(root) for root in roots]
        marks[2] = clock(runner.device)
        with weight_grads.deferring(products.append, rows):
            if roots:
                torch.autograd.backward(roots, grads)
        marks[3] = clock(runner.device)
        accumulate_weight_grads(products)
        marks[4] = clock(runner.device)
        rows.add_all()  # not timed: it runs once for many micro-batches
    forward, _, backward, weights = np.diff(marks).tolist()
    output = None if objective else as_leaves(output)
    sent = sum(tensor.nbytes for tensor in tensors_in(output))
    return Cost(forward, backward, weights, sent, len(tensors_in(output))), output


@dataclass
class LayerProfiler:
    """Benchmarks layers one at a time, on copies. The last layer runs together with the loss."""

    layers: Sequence[nn.Module]
    chunk: Microbatch
    objective: Objective
    device: torch.device
    precision: Precision

    @torch.inference_mode(False)
    @torch.enable_grad()
    def map_layers(
        self, probe: Callable[[LayerRunner, Any, Microbatch, Objective | None], T]
    ) -> list[T]:
        """Returns `probe`'s result for each layer. Repeats of a layer are probed only once.

        The layer has had a warm-up pass by then, so its gradients are already allocated.
        """
        found: list[T] = []
        known: dict[Hashable, T] = {}
        keeps_shape: set[Hashable] = set()
        value = self.chunk.input
        for index, layer in enumerate(self.layers):
            loss = self.objective if index == len(self.layers) - 1 else None
            signature = (_signature(layer, value), loss is None)
            if signature not in keeps_shape:
                scratch = self.precision.convert_module(_scratch_copy(layer)).to(self.device)
                runner = LayerRunner([scratch], index, self.device, self.precision.forward_context)
                _, output = time_passes(runner, value, self.chunk, loss)
                if signature not in known:
                    known[signature] = probe(runner, value, self.chunk, loss)
                # If the output has the input's shapes, repeats of this layer need not be built:
                # the next layer's time would be the same.
                if (_signature(layer, output), loss is None) == signature:
                    keeps_shape.add(signature)
                value = output
                del scratch, runner
            found.append(known[signature])
        return found

    def time_round(
        self, modes: Sequence[bool], before: Callable[[], Any] = lambda: None
    ) -> list[Cost]:
        """Times every layer once for each of `modes`, which say whether to checkpoint activations.

        Returns all the layers' costs for the first mode, then for the next.
        """

        def probe(
            runner: LayerRunner, value: Any, microbatch: Microbatch, loss: Objective | None
        ) -> list[Cost]:
            costs = []
            for mode in modes:
                before()
                costs.append(time_passes(runner, value, microbatch, loss, mode)[0])
            return costs

        return [cost for costs in zip(*self.map_layers(probe), strict=True) for cost in costs]


@contextmanager
def layer_profiler(
    strategy: MicrobatchStrategy, layers: Sequence[nn.Module], batch: Any
) -> Iterator[Callable[[int], LayerProfiler]]:
    """Yields a function that makes a `LayerProfiler` for a given number of `batch`'s samples.

    The module's buffers are restored, and its gradients cleared, afterwards.
    """
    module, precision, device = strategy.module, strategy.precision_plugin, strategy.root_device
    outside = materialize(outside_layers(module, layers))
    precision.convert_module(outside).to(device)
    batch = compat.before_batch_transfer(module, precision.convert_input(batch))
    input, target = strategy.split_batch(Strategy.batch_to_device(strategy, batch))
    count = count_samples(input, target)

    def profiler_for(samples: int) -> LayerProfiler:
        rows = [row % count for row in range(samples)]  # the first batch may be a short one
        x, y = apply_to_collection((input, target), Tensor, lambda t: t[rows] if t.dim() else t)
        objective = Objective(module, training=True, samples=samples)
        return LayerProfiler(
            layers, Microbatch(x, y, samples, seed=0), objective, device, precision
        )

    with scratch_buffers(copy_buffers(outside.children())):
        yield profiler_for
    module.zero_grad()


def median_costs(rounds: Sequence[Sequence[Cost]]) -> list[Cost]:
    """Combines rounds of timings: each cost's median fraction of a round, times the median round.

    A shared machine's speed drifts from second to second, and less within one quick round.
    """
    seconds = np.array(rounds)[..., :3]  # round, layer, part
    totals = seconds.sum((1, 2), keepdims=True)
    fractions = np.median(seconds / totals, 0)
    parts = (fractions / fractions.sum() * np.median(totals)).tolist()
    return [Cost._make([*times, *cost[3:]]) for times, cost in zip(parts, rounds[0], strict=True)]


def measure(profiler: LayerProfiler, recomputes: bool) -> list[Cost]:
    """Times each layer in training, over up to `MAX_ROUNDS` rounds or about `TIME_BUDGET_S`."""
    rounds: list[list[Cost]] = []
    deadline = time.perf_counter() + TIME_BUDGET_S
    while len(rounds) < MAX_ROUNDS and (not rounds or time.perf_counter() < deadline):
        rounds.append(profiler.time_round([recomputes]))
    return median_costs(rounds)
