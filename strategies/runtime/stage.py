"""One stage's work in a pass. Its methods are a schedule's actions on a micro-batch.

torch's own stage allocates a receive buffer for every micro-batch and keeps them all, and takes
micro-batches of one shape only. This one holds a micro-batch's tensors from its receive to its
backward pass, and no longer.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shoal.strategies.graph.nodes import Node, Value
from shoal.strategies.graph.overwritten import as_before, saving_new_values
from shoal.strategies.parallel.sharding.weights import ShardedWeights
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.split.tensor import SplitTensor, innermost, whole
from shoal.strategies.rules.placements import Piece
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.gathers import Env, Gathers
from shoal.strategies.runtime.p2p import Channel, token_cut
from shoal.strategies.runtime.plan import Source, StagePlan
from shoal.strategies.runtime.selective import Products
from shoal.strategies.runtime.weight_grads import DeferredGrad


def run_nodes(plan: StagePlan, nodes: Iterable[Node], env: Env, piece: Piece, grad: bool) -> None:
    with torch.set_grad_enabled(grad):
        for node in nodes:
            if grad and (node.later_writes or not node.grad_enabled):
                with saving_new_values() if node.grad_enabled else torch.no_grad():
                    results = node.run(piece, [env[value] for value in node.inputs])
            else:
                results = node.run(piece, [env[value] for value in node.inputs])
            for value, result in zip(node.outputs, results, strict=True):
                if value not in plan.sources:
                    env[value] = result
            for value in plan.frees[node]:
                env.pop(value, None)
            del results


def weight_piece(value: Value, weight: Tensor) -> Tensor:
    """A weight, as it was when the glue used it."""
    weight = weight.detach() if weight.requires_grad and not value.requires_grad else weight
    return weight if value.weight_before is None else as_before(weight, value.weight_before)


def suits_selective(nodes: list[Node], is_compiled: Callable[[Any], bool]) -> bool:
    """A fused head saves nothing but its input, and a compiled block makes its own choice."""
    calls = (node.call for node in nodes if node.call)
    return not any(n.unfused for n in nodes) and not any(is_compiled(c.block) for c in calls)


def run_checkpointed(
    plan: StagePlan,
    nodes: list[Node],
    env: Env,
    piece: Piece,
    recomputing: Callable[[], Any],
    is_selective: bool = False,
) -> None:
    """Keeps only the inputs of a layer's nodes, and if `is_selective` their costly results.

    The backward pass computes the rest again.
    """
    inputs = {value: env[value] for node in nodes for value in node.inputs if value in env}
    is_first, products = [True], Products() if is_selective else None

    def run() -> Env:
        with ExitStack() as stack:
            if not is_first:
                stack.enter_context(recomputing())
            if products is not None:
                stack.enter_context(products.keeping() if is_first else products.replaying())
            is_first.clear()
            run_nodes(plan, nodes, own := dict(inputs), piece, grad=True)
        return own

    with torch.enable_grad():  # it is off in a second pass, and torch would then keep everything
        env.update(checkpoint(run, use_reentrant=False, preserve_rng_state=False))
    for value in (value for node in nodes for value in plan.frees[node]):
        env.pop(value, None)


class Owner(Protocol):
    """What a stage needs of its pass."""

    has_grad: bool
    root: Value | None
    sharded: ShardedWeights | None
    axes: Axes | None
    is_selective: bool
    is_compiled: Callable[[Any], bool]

    def source_piece(self, value: Value, kind: Source, piece: Piece) -> Tensor: ...
    def collect(self, piece: Piece, outputs: Mapping[Value, Tensor]) -> None: ...
    def grad_of(self, value: Value, piece: Piece) -> Tensor | None: ...
    def collect_grad(self, value: Value, kind: Source, piece: Piece, grad: Tensor) -> None: ...
    def may_get_grad(self, value: Value) -> bool: ...
    def recomputing(self) -> Any: ...


@dataclass
class Microbatch:
    """What a stage holds for one micro-batch: its tensors, and its unfinished messages."""

    piece: Piece
    received: list[Tensor] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)
    outputs: Env = field(default_factory=dict)  # that may get a gradient
    leaves: Env = field(default_factory=dict)  # the sources that may get one
    token: Tensor | None = None  # with which the backward pass gathers sharded weights
    output_grads: list[Tensor | None] = field(default_factory=list)
    input_grads: list[Tensor | None] = field(default_factory=list)
    products: list[DeferredGrad] = field(default_factory=list)
    sends: list[Any] = field(default_factory=list)
    receives: list[Any] = field(default_factory=list)


def wait_for(works: list[Any]) -> None:
    while works:
        works.pop().wait()


class Stage:
    """`recomputed` has the micro-batches that use activation checkpointing.

    With `is_one_pass`, each forward pass has its backward pass, which may compute a fused loss.
    """

    def __init__(
        self,
        plan: StagePlan,
        owner: Owner,
        pieces: list[Piece],
        recomputed: Container[int],
        is_one_pass: bool,
    ) -> None:
        self.plan, self._owner, self._recomputed = plan, owner, recomputed
        self.microbatches = [Microbatch(piece) for piece in pieces]
        self.previous: Channel
        self.next: Channel
        self.rows = PendingEmbeddingGrads()
        self.on_layer: tuple[int, Callable[[int], None]] | None = (
            None  # a micro-batch, and whom to tell
        )
        self._fused, self._after = plan.after_fused_heads(owner.root) if is_one_pass else ([], [])
        plan.find_lifetimes(later := [value for node in self._after for value in node.inputs])
        self._sources, self._gathers = plan.sources, None
        if owner.sharded is not None:
            self._gathers = Gathers(plan, owner.sharded, {*later, *plan.outputs}, weight_piece)
            self._sources = {v: own for v, own in plan.sources.items() if own is not Source.WEIGHT}
        self._layers = plan.layers()
        self._has_own_checkpoints = any(node.is_checkpointed for node in plan.nodes)

    def forward(self, chunk: int) -> None:
        own, plan, owner = self.microbatches[chunk], self.plan, self._owner
        piece, has_grad, axes = own.piece, owner.has_grad, owner.axes
        with torch.set_grad_enabled(has_grad):  # a second pass runs within a backward pass
            env: Env = {v: owner.source_piece(v, kind, piece) for v, kind in self._sources.items()}
        for value, tensor in zip(plan.received, own.received, strict=True):
            tensor.requires_grad_(has_grad and value.requires_grad)
            if axes and (cut := token_cut(axes, value, piece)):
                tensor = SplitTensor(tensor, axes.context, cut)
            env.setdefault(value, tensor)
        if has_grad:
            own.leaves = {
                v: env[v]
                for v, kind in plan.sources.items()
                if kind is not Source.WEIGHT and v.requires_grad
            }
        waiting = list(self._fused)
        for node in self._fused:
            node.on_loss = partial(self._on_loss, waiting, env, piece)
        reports = self.on_layer is not None and self.on_layer[0] == chunk
        is_recomputed = has_grad and chunk in self._recomputed
        run = partial(self._run_layer, env, piece, is_recomputed)
        if self._gathers is not None:
            is_last = own is self.microbatches[-1]
            own.token = self._gathers.forward(env, piece, has_grad, is_last, run)
        elif not (is_recomputed or reports or (has_grad and self._has_own_checkpoints)):
            run_nodes(plan, plan.nodes, env, piece, has_grad)
        else:
            for nodes in self._layers:
                run(nodes, True)
                if reports:
                    self._report_layer(nodes, env)
        for node in self._fused:
            node.on_loss = None
        own.sent = [
            env.pop(value) if value not in plan.outputs else env[value] for value in plan.sent
        ]
        outputs = {value: env[value] for value in plan.outputs}
        if axes is not None:
            with torch.set_grad_enabled(has_grad):
                cuts = (token_cut(axes, value, piece) for value in plan.sent)
                own.sent = list(map(axes.part_to_send, own.sent, cuts))
                outputs = {value: whole(tensor) for value, tensor in outputs.items()}
        own.outputs = {
            v: tensor for v, tensor in outputs.items() if has_grad and owner.may_get_grad(v)
        }
        if not self._fused:
            owner.collect(piece, outputs)
        if not has_grad:
            own.received = []

    def _run_layer(
        self, env: Env, piece: Piece, is_recomputed: bool, nodes: list[Node], may_recompute: bool
    ) -> None:
        owner, is_own = self._owner, any(node.is_checkpointed for node in nodes)
        is_selective = owner.is_selective and not is_own
        if is_selective and not suits_selective(nodes, owner.is_compiled):
            is_recomputed = False
        is_asked = may_recompute and owner.has_grad and (is_recomputed or is_own)
        if is_asked and any(value.requires_grad for node in nodes for value in node.outputs):
            run_checkpointed(self.plan, nodes, env, piece, owner.recomputing, is_selective)
        else:
            run_nodes(self.plan, nodes, env, piece, owner.has_grad)

    def _on_loss(self, waiting: list[Node], env: Env, piece: Piece) -> None:
        """Computes again what follows from the fused losses, now that they have their values."""
        waiting.pop()
        if not waiting:
            with torch.no_grad():
                for node in self._after:
                    results = node.run(piece, [env[value] for value in node.inputs])
                    env.update(zip(node.outputs, results, strict=True))
            self._owner.collect(piece, {value: whole(env[value]) for value in self.plan.outputs})
            env.clear()

    def _report_layer(self, nodes: list[Node], env: Env) -> None:
        """Has the backward pass say when it reaches this layer, and so has left the later ones."""
        made = (env.get(value) for node in reversed(nodes) for value in node.outputs)
        tensor = next((each for each in made if getattr(each, "grad_fn", None)), None)
        if tensor is not None and self.on_layer is not None:
            report, layer = self.on_layer[1], nodes[0].layer
            innermost(tensor).register_hook(lambda _: report(layer))

    def backward(self, chunk: int) -> None:
        own, owner = self.microbatches[chunk], self._owner
        pairs: list[Any] = list(zip(own.sent, own.output_grads, strict=True))
        pairs += [
            (tensor, owner.grad_of(value, own.piece)) for value, tensor in own.outputs.items()
        ]
        roots = [pair for pair in pairs if pair[1] is not None and pair[0].requires_grad]
        own.sent, own.outputs, own.output_grads = [], {}, []
        del pairs
        if own.token is not None:
            roots.append((own.token, torch.zeros_like(own.token)))
        if roots:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
        own.input_grads = [tensor.grad for tensor in own.received]
        for value, leaf in own.leaves.items():
            if leaf.grad is not None:
                owner.collect_grad(value, self.plan.sources[value], own.piece, leaf.grad)
        own.received, own.leaves, own.token = [], {}, None
