"""Calls a block for a node of the graph, in the state in which the step called it.

Each call has a seed of its own, so its dropout masks are the same under every schedule, in a
recomputation and in a second pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from shoal.strategies.attributes import replaced_items
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.calls import BlockCall
from shoal.strategies.graph.nodes import Node
from shoal.strategies.graph.overwritten import as_before
from shoal.strategies.model import shared_casts
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.compiling import CompiledBlocks
from shoal.strategies.model.depthwise import convolve, depthwise_in
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.model.transformers_tuning import TransformersTuning
from shoal.strategies.parallel.batchnorm.patching import local_kernel, patch_batch_norms
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel
from shoal.strategies.parallel.split.experts import experts_in, on_own_tokens
from shoal.strategies.rules.placements import Piece
from shoal.strategies.runtime.split_graphs import SplitGraphs
from shoal.strategies.seeds import preserve_torch_state, reseed, seed_of_call


class BlockRunner:
    """Record a step and run it within `running`.

    `pool` collects the updates of BatchNorm's running statistics.
    """

    def __init__(self, blocks: Blocks, device: torch.device, is_split: bool = False) -> None:
        self.blocks, self.device = blocks, device
        self.split_graphs = SplitGraphs() if is_split else None
        self._experts = experts_in(blocks.model) if is_split else []
        self._experts_override = ForwardOverride(on_own_tokens)
        self.compiled = CompiledBlocks(blocks)
        self.sync_kernel: SyncKernel | None = None
        self.pool = PendingUpdates()
        is_tuned = device.type == "cpu" and blocks.compile is None
        self._depthwise = depthwise_in(blocks.model) if is_tuned else []
        self._depthwise_override = ForwardOverride(convolve)
        compiled = self.compiled.parts
        linears = (part for part in blocks.model.modules() if type(part) is nn.Linear)
        self._linears = [part for part in linears if blocks.is_mixed and part not in compiled]
        self._linear_override = ForwardOverride(shared_casts.linear, gives_way=True)
        self.tuning = TransformersTuning(blocks.model, self.compiled.may_break)
        self.stale: set[Node] = set()  # the calls whose blocks have changed since

    @contextmanager
    def running(self, is_selective: bool = False) -> Iterator[None]:
        self.pool = PendingUpdates()
        with (
            self.compiled.in_use(is_selective),
            self.tuning.in_use(),
            self._depthwise_override.on(self._depthwise),
            self._linear_override.on(self._linears),
            self._experts_override.on(self._experts),
        ):
            yield

    def run_now(self, block: nn.Module, seed: int, args: Any, kwargs: Any) -> Any:
        """For a batch that is not cut. The glue goes on with the generator as it was."""
        with preserve_torch_state(self.device):
            reseed(seed, self.device, only_torch=True)
            return self.compiled.call_of(block)(*args, **kwargs)

    def run(self, node: Node, piece: Piece, args: Any, kwargs: Any) -> Any:
        call: BlockCall = node.call
        reseed(seed_of_call(piece.seed, call.number), self.device, not call.draws_in_python)
        is_stale = node in self.stale
        if not (is_stale or call.autocast or call.state.norms):
            return self.call_block(call, args, kwargs)
        with ExitStack() as stack:
            if call.autocast:  # with its cache, a pass would hold a copy of every weight
                stack.enter_context(torch.autocast(self.device.type, call.autocast, True, False))
            if is_stale:
                self._go_back(call, stack)
            if norms := [norm for norm in call.state.norms if norm.training]:
                stack.enter_context(self._batch_norms(norms, node, piece))
            return self.call_block(call, args, kwargs)

    def call_block(self, call: BlockCall, args: Any, kwargs: Any) -> Any:
        if self.split_graphs is None:
            return self.compiled.call_of(call.block)(*args, **kwargs)
        return self.split_graphs.call(call, self.compiled.compiler_of(call.block), args, kwargs)

    def _go_back(self, call: BlockCall, stack: ExitStack) -> None:
        stack.enter_context(call.state.attributes.restored())
        changes = [(table, key, as_before(table[key], old)) for table, key, old in call.replaced]
        stack.enter_context(replaced_items(changes))
        pairs = zip(call.state.parameters, call.state.trainable, strict=True)
        frozen = [place[:2] for place, was in pairs if not was and place[2].requires_grad]
        stack.enter_context(replaced_items((t, key, t[key].detach()) for t, key in frozen))

    def _batch_norms(self, norms: list[Any], node: Node, piece: Piece) -> Any:
        """Each micro-batch is normalised by itself, and counts once in the running statistics."""
        kernel = self.sync_kernel if node.call.has_rows else None
        if kernel is not None:
            kernel.is_dummy = piece.is_dummy
        counts = (
            (kernel is not None or not piece.is_dummy) if node.call.has_rows else not piece.chunk
        )
        self.pool.begin_call(node.order, counts and node.passes <= 1)
        return patch_batch_norms(norms, kernel or local_kernel, self.pool)

    @contextmanager
    def watching(self, nodes: list[Node]) -> Iterator[None]:
        """Wraps a pass. Refuses a block that changes its state, although its trial did not."""
        calls = [node for node in nodes if node.call is not None]
        self.stale = {
            node for node in calls if node.call.replaced or not node.call.state.is_as_then()
        }
        watched = [(node, node.call.state.versions()) for node in calls if node not in self.stale]
        yield
        for node, versions in watched:
            if not node.call.state.watched.is_current() or node.call.state.versions() != versions:
                raise ShoalError(
                    f"{node.name} has changed its own state, which it did not do in its trial.\n"
                    "Name the modules within it in strategy.blocks, so that its own code sees the "
                    "whole batch."
                )
