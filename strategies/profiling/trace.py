"""Traces a step before the model has its weights, to find its layers and what joins them.

The step is recorded as in training, with each layer as a stage of its own. Nothing is run but the
blocks' trials, each on short-lived weights. Where the step needs values, it gets made-up ones.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import Snapshot, everything_of, replaced_attributes, replaced_items
from shoal.strategies.data.batches import Samples
from shoal.strategies.graph.calls import BlockCall, Trials
from shoal.strategies.graph.examples import example_of
from shoal.strategies.graph.host import Use
from shoal.strategies.graph.interception import Interception
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.metric_calls import MetricCalls, unsynchronised
from shoal.strategies.graph.nodes import Graph, Node, Stages, Value, evaluate, nodes_for
from shoal.strategies.graph.recorder import Recorder
from shoal.strategies.model.blocks import METRIC_TYPES, Blocks, find_blocks
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.stages.layers import Layers
from shoal.strategies.profiling.meta_weights import MetaWeights
from shoal.strategies.rules.placements import PARTIAL, Piece, Rows
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.runtime.p2p import token_cut
from shoal.strategies.runtime.plan import Plan, Source, unfuse_heads
from shoal.strategies.runtime.segments import operands_of_joined
from shoal.strategies.runtime.weight_grads import WeightGrads
from shoal.strategies.seeds import preserve_rng_state

T = TypeVar("T")


@torch.enable_grad()
def _as_computed(tensor: Tensor, value: Value) -> Tensor:
    """The step may write to it, which torch does not allow of a leaf with a gradient."""
    return tensor.detach().requires_grad_().clone() if value.requires_grad else tensor


class _Runner(BlockRunner):
    """With `weight_grads`, a block defers its weight gradients as it does in a pipeline.

    A block runs with the attributes of its recording, which undoes any override from outside.
    """

    weight_grads: WeightGrads | None = None

    def call_block(self, call: BlockCall, args: Any, kwargs: Any) -> Any:
        eager = (part for part in call.state.parts if part not in self.compiled.parts)
        with self.weight_grads.intercepting(eager) if self.weight_grads else nullcontext():
            return super().call_block(call, args, kwargs)


class Trace:
    """Call the step within `recording`, and then `finish`. The module is left as it was."""

    seed, holds_weights, is_immediate, is_tracing = 0, False, False, True

    def __init__(
        self,
        module: nn.Module,
        blocks: Blocks,
        samples: Samples,
        device: torch.device,
        dtype: torch.dtype | None,
        axes: Axes | None = None,
    ) -> None:
        self.axes = axes  # simulated ones
        self.module, self.blocks, self.device, self._samples = module, blocks, device, samples
        self.meta_weights, self.runner = (
            MetaWeights(module, device, dtype),
            _Runner(blocks, device),
        )
        self.weights: Mapping[int, Tensor] = {id(weight): weight for weight in module.parameters()}
        self.own_samples = Piece.whole(samples.size if samples.axes else 1)
        self.graph = Graph(self.own_samples.samples)
        self.recorder = Recorder(self.graph, self)
        self.metric_calls = MetricCalls(self.recorder, {}, lambda result: result)
        self._interception = Interception(blocks, Trials(is_rough=True))
        self._forced: list[Value] = []
        self.passes, self.sample_bytes, self.targets = 1, 0.0, 0.0  # the last two for each sample

    @contextmanager
    def as_on_device(self) -> Iterator[None]:
        """Gives the module real copies of its buffers and other tensors, and undoes any change."""
        parts, weights = list(self.module.modules()), self.meta_weights
        tables = [table for part in parts for table in (compat.buffers_table(part), vars(part))]
        others = [(t, key, x) for t in tables for key, x in t.items() if isinstance(x, Tensor)]
        with (
            Snapshot(everything_of(parts)).restored(),
            replaced_items((t, key, weights.copy_of(x)) for t, key, x in others),
            replaced_attributes(compat.as_if_moved(self.module, self.device, weights.dtype)),
            preserve_rng_state(self.device),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            self.runner.running(),
        ):
            yield

    @contextmanager
    def with_weights(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Lets the blocks that have these weights run."""
        watching = self.axes.watching_functions() if self.axes else nullcontext()
        with self.meta_weights.in_place_of(weights), watching:
            yield

    @contextmanager
    def recording(self, is_training: bool) -> Iterator[None]:
        metrics = [part for part in self.module.modules() if isinstance(part, METRIC_TYPES)]
        self.default_dtype = torch.get_default_dtype()
        with (
            self.as_on_device(),
            torch.set_grad_enabled(is_training),
            unsynchronised(self.module),
            compat.without_checks_of_distributions(),  # which made-up values would fail
            self._interception.installed(self.recorder),
            replaced_attributes(self.metric_calls.changes(metrics)),
            self.recorder.recording(),
        ):
            yield

    def lazy_batch(self, batch: Any) -> Any:
        lazy = self.recorder.lazy_batch(batch, self._samples.axes, is_whole=True)
        self.sample_bytes = (
            sum(v.spec.nbytes for v in self.graph.by_key.values()) / self.graph.samples
        )
        return lazy

    def finish(self, loss: Tensor | None, targets: Any) -> None:
        """Makes `plan`, with a stage for each layer, and `layers`."""
        self.targets = float(targets) / self.graph.samples
        made = [lazy.value for lazy in self.recorder.lazies()]
        with self.recorder.suspended():
            value = loss.value if type(loss) is Lazy else None
            ends = operands_of_joined([value] if value else made)
            needs_grad = [own for own in (*self._forced, *ends) if own.requires_grad]
            self.passes += len(needs_grad) > 1 or any(not own.is_scalar for own in needs_grad)
            for each in self._forced:
                each.real = None
            unfuse_heads(wanted := list(dict.fromkeys([*self._forced, *ends])))
            self.called = called = self._interception.layers
            self.call_count = len(self._interception.called)
            self.plan = Plan(wanted, max(1, len(called)))
            in_order = self.blocks.in_sequence and tuple(called) == self.blocks.modules
            calls = range(len(called)) if in_order else map(self.blocks.index.__getitem__, called)
            self.layers = Layers(list(calls), self._users())

    def close(self) -> None:
        """Breaks the cycles, so that the batch is freed without the garbage collector."""
        self.recorder.close()
        for part in (self._interception, self):
            vars(part).clear()

    def sent(self, samples: int) -> list[tuple[int, int]]:
        """The bytes and the tensors that cross each cut, or leave the last layer."""
        piece, axes = self.piece(samples), self.axes

        def size(value: Value) -> int:
            shape, cut = value.shape_in(piece), axes and token_cut(axes, value, piece)
            return math.prod(cut.shape(shape, 0) if cut else shape) * value.spec.dtype.itemsize

        return [(sum(map(size, stage.sent)), len(stage.sent)) for stage in self.plan.stages]

    def piece(self, samples: int) -> Piece:
        rows = range(min(samples, self.graph.samples))
        return Piece(0, rows, rows, self.graph.samples)

    def _users(self) -> dict[str, set[int]]:
        """The layers whose glue needs each weight. A penalty on a weight needs only a sum."""
        names = {id(weight): name for name, weight in self.module.named_parameters()}
        in_blocks = {id(weight) for block in self.blocks.index for weight in block.parameters()}
        users: dict[str, set[int]] = defaultdict(set)
        for layer, stage in enumerate(self.plan.stages):
            direct = [v for node in stage.nodes if node.outputs[0].is_anchored for v in node.inputs]
            direct = [value for value in direct if not value.is_anchored and not value.is_scalar]
            nodes = nodes_for(direct, lambda value: value.is_source or value.is_scalar)
            needed = {*direct, *(value for node in nodes for value in node.inputs)}
            for value, kind in stage.sources.items():
                if kind is Source.WEIGHT and (value in needed or id(value.weight) not in in_blocks):
                    users[names[id(value.weight)]].add(layer)
        return dict(users)

    # As the recorder's host

    def force(self, values: Sequence[Value], cause: str, use: Use) -> list[Tensor]:
        whole = self.own_samples
        for value in operands_of_joined(values):
            self._forced += [value] * (not value.is_data)
            real = example_of(value, whole) if value.is_data else self._made_up(value)
            self.graph.resolve(value, real)
        with torch.no_grad(), compat.without_autocast(self.device):
            found = evaluate(values, whole, lambda value: value.real)
        for value in (value for value in found if value.real is None):
            self.graph.resolve(value, _as_computed(found[value], value))
        return [value.real for value in values]  # type: ignore[misc]

    def _made_up(self, value: Value) -> Tensor:
        example, rows, samples = (
            example_of(value, self.piece(1)),
            value.placement,
            self.graph.samples,
        )
        if type(rows) is Rows:
            index = torch.arange(value.spec.shape[rows.dim], device=example.device)
            example = example.index_select(rows.dim, index % example.shape[rows.dim])
        if value.spec.is_differentiable:
            return _as_computed(example.abs(), value)
        return example * samples if rows is PARTIAL else example

    def in_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def use_gradient(self, tensor: Tensor, is_replaced: bool) -> None:
        """No weight has one."""

    def update_statistics(self, buffers: list[Tensor]) -> None:
        """The statistics stay as they are."""

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        return self.meta_weights.dtype_for(weight)

    def stages_of(self, weight: Tensor) -> Stages:
        """The glue of an opened block runs in that block's layer. Other glue may run anywhere."""
        block = self._interception.outer
        is_own = block is not None and any(weight is each for each in block.parameters())
        return frozenset([self.graph.layer]) if is_own else None

    def stage_for(self, block: nn.Module, outer: nn.Module | None, lowest: int) -> int:
        return self.graph.layer

    def on_holder(self, block: nn.Module, stage: int, work: Callable[[], T]) -> T:
        with preserve_rng_state(self.device), self.with_weights(block.parameters()):
            return work()

    def run_block(self, node: Node, piece: Piece, args: Any, kwargs: Any) -> Any:
        return self.runner.run(node, piece, args, kwargs)

    def run_now(self, block: nn.Module, number: tuple[int, ...], args: Any, kwargs: Any) -> Any:
        raise AssertionError("A trace runs no block at once.")

    def copy_of(self, tensor: Tensor) -> None:
        return None

    def store(self, weight: Tensor, values: Tensor) -> None:
        """The weights stay as they are."""


class _Run(Trace):
    """Computes true values where a trace would make them up, with one block's weights at a time."""

    def force(self, values: Sequence[Value], cause: str, use: Use) -> list[Tensor]:
        def known(value: Value) -> Tensor | None:
            is_weight = value.real is None and value.weight is not None
            return self.meta_weights.copy_of(value.weight) if is_weight else value.real  # type: ignore[arg-type]

        for value, real in (found := evaluate(values, self.own_samples, known)).items():
            if value.real is None and value.weight is None:
                self.graph.resolve(value, real)
        return [found[value] for value in values]

    def run_block(self, node: Node, piece: Piece, args: Any, kwargs: Any) -> Any:
        with self.meta_weights.in_place_of(node.call.block.parameters()):
            return super().run_block(node, piece, args, kwargs)


def output_of(model: nn.Module, call: Callable[[], Tensor]) -> Tensor:
    """What `call` gives on the CPU, for a model whose weights are deferred."""
    run = _Run(model, find_blocks(model), Samples(1, {}), torch.device("cpu"), None)
    with run.recording(is_training=False):
        return run.recorder.force([run.recorder.value_of(call())])[0]
