"""Times each layer on a real micro-batch, one at a time, so that no rank builds the whole model."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.data import batches
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning import module_contract
from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.model.activation_checkpointing import Checkpoint, Context, Habits
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.deferred_init import dtype_of
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in, patch_batch_norms
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.stages.layers import Outline
from shoal.strategies.pipeline.scout import scout, without_traces
from shoal.strategies.pipeline.trials import Trial
from shoal.strategies.profiling.balance import Cost
from shoal.strategies.profiling.link import clock
from shoal.strategies.profiling.meta_weights import Drafts
from shoal.strategies.profiling.sample_batch import FirstBatch
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.weight_grads import (
    DeferredGrad,
    WeightGrads,
    accumulate_weight_grads,
)
from shoal.strategies.seeds import preserve_rng_state

T = TypeVar("T")

MAX_ROUNDS = 7
TIME_BUDGET_S = 3.0


class DraftLayer:
    """A layer that can be run by itself, while its block has drafts for weights."""

    def __init__(self, trial: Trial, runner: BlockRunner, drafts: Drafts) -> None:
        self.block, self.device = trial.block, runner.device
        self._trial, self._runner, self._drafts = trial, runner, drafts
        self._habits = Habits()
        self.eager_blocks = {self.block} - runner.compiled.modules

    def inputs(self) -> dict[int, Tensor]:
        """New leaves for the layer's inputs, apart from any weights that the glue uses."""
        given = ((slot, t) for slot, t in self._trial.inputs.items() if t not in self._drafts)
        return {slot: t.detach().requires_grad_(t.requires_grad) for slot, t in given}

    def _play(self, inputs: dict[int, Tensor]) -> list[Tensor]:
        trial = self._trial
        values = {slot: self._drafts.of(tensor) for slot, tensor in trial.inputs.items()} | inputs
        values |= {slot: values[slot].clone() for slot in trial.overwritten}
        with self._runner.precision():
            call = partial(self._runner.run_block, self.block, 0, None)
            values = trial.tape.play(values, call, trial.outputs)
        return [values[slot] for slot in trial.outputs if slot in values]

    def run(self, inputs: dict[int, Tensor], recompute_context: Context | None = None) -> Any:
        """Returns the outputs. With a `recompute_context`, it uses activation checkpointing."""
        if recompute_context is None:
            return self._play(inputs)
        parts = self._runner.blocks.parts[self.block]
        checkpoint = Checkpoint("A layer", parts, self.device, self._habits, {}, recompute_context)
        outputs = checkpoint.run(self._play, inputs)
        checkpoint.close()
        return outputs


def time_passes(layer: DraftLayer, recompute: bool = False) -> Cost:
    """Times one forward and backward pass."""
    weight_grads, rows, marks = WeightGrads(), PendingEmbeddingGrads(), [0.0] * 5
    products: list[DeferredGrad] = []
    with (
        weight_grads.intercepting(layer.eager_blocks),
        patch_batch_norms(batch_norms_in(layer.block), pool=PendingUpdates()),
    ):
        marks[0] = clock(layer.device)
        outputs = layer.run(layer.inputs(), weight_grads.deferring if recompute else None)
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


@dataclass
class LayerProfiler:
    """Benchmarks the layers that the scout found for a micro-batch. The last includes the loss."""

    module: nn.Module
    runner: BlockRunner
    drafts: Drafts
    chunk: Microbatch
    outline: Outline
    trials: list[Trial]
    targets: float  # that the micro-batch's loss counts

    @torch.inference_mode(False)
    @torch.enable_grad()
    def map_layers(self, probe: Callable[[DraftLayer], T]) -> list[T]:
        """Returns `probe`'s result for each layer. Repeats of a layer are probed only once.

        The layer has had a warm-up pass by then, so its gradients are already allocated.
        """
        known: dict[int, T] = {}
        with (
            without_traces(self.module, self.drafts),
            preserve_rng_state(self.runner.device),
            self.runner.intercepting(),
            torch.compiler.set_stance("force_eager"),
        ):
            for trial in self.trials:
                if id(trial) not in known:
                    with self.drafts.in_place_of(trial.weights):
                        time_passes(layer := DraftLayer(trial, self.runner, self.drafts))
                        known[id(trial)] = probe(layer)
        return [known[id(trial)] for trial in self.trials]

    def time_round(
        self, modes: Sequence[bool], before: Callable[[], Any] = lambda: None
    ) -> list[Cost]:
        """Times every layer once for each of `modes`, which say whether to checkpoint activations.

        Returns all the layers' costs for the first mode, then for the next.
        """

        def probe(layer: DraftLayer) -> list[Cost]:
            costs = []
            for mode in modes:
                before()
                costs.append(time_passes(layer, mode))
            return costs

        return [
            cost._replace(forward=cost.forward + python_s, sent=size, tensors=count)
            for costs in zip(*self.map_layers(probe), strict=True)
            for cost, (size, count), python_s in zip(
                costs, self.outline.sent, self.outline.python_s, strict=True
            )
        ]


def _with_an_optimizer(strategy: MicrobatchStrategy) -> Any:
    """Gives the strategy a stand-in optimizer and scheduler, for a step that logs its rate."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.0)
    schedule = LRSchedulerConfig(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0))
    stack = ExitStack()
    stack.enter_context(replaced_attributes([(strategy, "lr_scheduler_configs", [schedule])]))
    stack.callback(setattr, strategy, "optimizers", strategy.optimizers)
    strategy.optimizers = [optimizer]
    return stack


def layer_profiler(
    strategy: MicrobatchStrategy, blocks: Blocks, first: FirstBatch
) -> Callable[[int], LayerProfiler]:
    """Returns a function that scouts the step on so many samples of a batch, once for each."""
    module, precision, device = strategy.module, strategy.precision_plugin, strategy.root_device
    kind = module_contract.kind_of_run(module.trainer)
    batch = compat.before_batch_transfer(module, precision.convert_input(first.batch))
    batch = Strategy.batch_to_device(strategy, batch)
    cutter = batches.Cutter(batch, strategy.parts_of(batch, kind), first.dims)
    cutter.check()

    @functools.cache
    def profiler_for(samples: int) -> LayerProfiler:
        rows = [row % cutter.samples for row in range(samples)]  # the first batch may be short
        input, target = cutter.take(rows)
        chunk = Microbatch(
            input, target, samples, 0, range(samples), cutter.has_columns, cutter.has_lists
        )
        runner = BlockRunner(blocks, device, precision.forward_context)
        objective = strategy.objective_for(kind, samples, (0,))
        drafts = Drafts(module, device, dtype_of(precision))
        try:
            with preserve_rng_state(device), _with_an_optimizer(strategy):
                outline, trials = scout(runner, objective, chunk, drafts)
                if any(outline.python_s):  # they may have been imports, which do not recur
                    again, _ = scout(
                        runner, strategy.objective_for(kind, samples, (0,)), chunk, drafts
                    )
                    outline.python_s = list(
                        map(min, outline.python_s, again.python_s + outline.python_s)
                    )
        except AttributeError as error:
            if error.obj is not module:
                raise
            raise ShoalError(
                f"{type(module).__name__} has no {error.name} yet. To find where to cut, Shoal "
                "runs one step before on_fit_start.\nSet that attribute in __init__ or in setup."
            ) from error
        return LayerProfiler(module, runner, drafts, chunk, outline, trials, objective.targets)

    return profiler_for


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
