"""The engine: what a rank keeps from step to step, to run the steps of one module."""

from collections.abc import Container, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.containers import map_tensors
from shoal.strategies.graph.interception import Interception
from shoal.strategies.graph.nodes import Node
from shoal.strategies.model.blocks import METRIC_TYPES, Blocks
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.model.inventory import modules_of, parameters_in
from shoal.strategies.options import CheckpointMode
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in
from shoal.strategies.parallel.layout import Layout
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.replicas.grad_sync import GradSync
from shoal.strategies.parallel.sharding.weights import ShardedWeights
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.stages.partition import Partition
from shoal.strategies.parallel.tensor.weights import SplitWeights
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.runtime.weight_grads import DeferredGrad, WeightGrads
from shoal.strategies.seeds import preserve_rng_state, preserve_torch_state
from shoal.strategies.spans import Recorder


class Engine:
    """A strategy gives it those of the last five arguments that its mesh needs."""

    def __init__(
        self,
        module: nn.Module,
        blocks: Blocks,
        mesh: Mesh,
        checkpoint: CheckpointMode,
        spans: Recorder,
        layout: Layout | None = None,
        partition: Partition | None = None,
        sharded: ShardedWeights | None = None,
        grad_sync: GradSync | None = None,
        axes: Axes | None = None,
        split: SplitWeights | None = None,
    ) -> None:
        self.module, self.mesh, self.checkpoint, self.spans = module, mesh, checkpoint, spans
        self.layout = layout or Layout("1f1b", 1, 1, mesh.size("replica"), 1)
        self.partition, self.sharded, self.grad_sync = partition, sharded, grad_sync
        self.axes, self.split = axes, split
        for axis in axes.all if axes else ():
            axis.spans = spans
        self.runner = BlockRunner(blocks, mesh.device, axes is not None)
        self.interception = Interception(blocks)
        self.norms = batch_norms_in(module)
        self.weight_grads = WeightGrads()
        self._deferring = ForwardOverride(self.weight_grads.forward)
        # What earlier steps have shown, by the kind of step and a value's place in it.
        self.read_after_force: set[Hashable] = set()
        self.not_the_loss: set[Hashable] = set()
        self.metric_results: dict[int, Any] = {}

    def list_parts(self, optimised: Iterable[nn.Parameter]) -> None:
        """Lists the module's parts anew for a step, as a hook may change them at any time.

        `trained` has the parameters, and then any other tensors that are `optimised`. Those are
        ordinary inputs of the graph, so every rank gets their whole gradients.
        """
        self.parts = modules_of(self.module)
        self.parameters = parameters_in(self.parts)
        if self.grad_sync is not None and self.partition is None:
            self.grad_sync.follow(self.parameters)
        kinds = {kind for kind in set(map(type, self.parts)) if issubclass(kind, METRIC_TYPES)}
        self.metrics = [part for part in self.parts if type(part) in kinds] if kinds else []
        self.weights: dict[int, Tensor] = {id(weight): weight for weight in self.parameters}
        for weight in (weight for metric in self.metrics for weight in metric.parameters()):
            self.weights.pop(id(weight), None)
        if self.partition is not None:
            self.weights |= {id(own): own for norm in self.norms for own in norm.buffers(False)}
            self.weights |= {id(old): new for old, new in self.partition.replaced}
        if (held := self.sharded or self.split) is not None:
            self.weights |= {id(own.original): own.shard for own in held.weights}
        trained = {id(p): p for p in self.parameters}
        trained |= {id(p): p for p in optimised if id(p) not in self.weights}
        self.trained, self.trained_ids = list(trained.values()), trained.keys()

    @contextmanager
    def in_step(self, is_training: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.runner.running(self.checkpoint == "selective"))
            if is_training and self.partition is not None:
                eager = (part for part in self.parts if part not in self.runner.compiled.parts)
                stack.enter_context(self.weight_grads.intercepting(eager, self._deferring))
            yield

    @contextmanager
    def in_pass(self, nodes: list[Node]) -> Iterator[None]:
        """A pass may begin anywhere in the step, so it sets what it needs."""
        device = self.mesh.device
        with ExitStack() as stack:
            in_python = any(node.call is not None and node.call.draws_in_python for node in nodes)
            stack.enter_context((preserve_rng_state if in_python else preserve_torch_state)(device))
            stack.enter_context(compat.without_autocast(device))
            stack.enter_context(self.runner.watching(nodes))
            if self.runner.compiled.modules:
                stack.enter_context(torch.compiler.set_stance("default"))
            if (held := self.sharded or self.split) is not None:
                stack.enter_context(held.in_pass())
            if self.axes is not None:
                stack.enter_context(self.axes.watching_functions())
            yield

    def update_norms(self, trained: Container[nn.Module]) -> None:
        """Updates the running statistics of the `trained` layers, which stages may share."""
        pool, mesh, partition = self.runner.pool, self.mesh, self.partition
        shared = [n for n in self.norms if n in trained and partition and partition.is_shared(n)]
        if shared:
            own = map_tensors(Tensor.cpu, [pool.export(norm) for norm in shared])
            peers = {mesh.neighbour("stage", i) for i in range(mesh.size("stage"))} - {mesh.rank}
            for rank, updates in enumerate(mesh.gather_objects(own)):
                for norm, of_norm in zip(shared, updates, strict=True) if rank in peers else ():
                    pool.absorb(norm, map_tensors(lambda x: x.to(mesh.device), of_norm))
        pool.finish()

    def reduce_after(self, layer: int) -> None:
        """Starts to sum the gradients of the blocks that are first called after this layer."""
        assert self.grad_sync is not None
        index, called = self.runner.blocks.index, self.interception.called
        self.grad_sync.start_from(1 + max((index[b] for b in called[: layer + 1]), default=-1))

    def reduce_after_weight(self, first_layer: int, product: DeferredGrad) -> None:
        """Likewise, once a stage that begins at `first_layer` has a deferred weight's gradient."""
        assert self.grad_sync is not None
        block = self.runner.blocks.modules[self.grad_sync.first_block.get(product[0], 0)]
        if block in (called := self.interception.called)[first_layer:]:
            self.reduce_after(called.index(block, first_layer))
