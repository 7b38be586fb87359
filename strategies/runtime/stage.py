"""A pipeline stage, with no shapes or buffers fixed in advance.

torch's own stage allocates a receive buffer for every micro-batch and keeps them all, takes
micro-batches of one shape only, and does not know which one it is running. This one holds a
micro-batch's tensors from its receive to its backward pass, and no longer. It posts each message by
itself, since a batch of them cannot mix the device's group with the host's.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.compat import lazy_clone
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.model.activation_checkpointing import Context
from shoal.strategies.parallel.layout import Layout
from shoal.strategies.parallel.mesh import ProcessMesh
from shoal.strategies.pipeline.stage_pass import Cut, Handoff, StagePass, StagePlan
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.p2p import BoundarySpec, Message, P2PChannel, describe
from shoal.strategies.runtime.weight_grads import (
    DeferredGrad,
    WeightGrads,
    accumulate_weight_grad,
    accumulate_weight_grads,
)
from shoal.strategies.spans import Recorder
from shoal.strategies.step.objective import Objective

Tensors = list[Tensor | None]


@dataclass
class MicrobatchState:
    """What one stage holds for one micro-batch: its tensors, and its unfinished messages."""

    microbatch: Microbatch
    key: Hashable  # everything that the shapes at a stage boundary may depend on
    recompute: bool
    input_spec: BoundarySpec = field(init=False)
    output_spec: BoundarySpec = field(init=False)
    buffers: list[Tensor] = field(default_factory=list)  # that receives are filling
    received: Handoff | None = None
    handoff: Handoff = Handoff(None)  # noqa: RUF009
    loss: Tensor | None = None
    output_grads: Tensors = field(default_factory=list)
    grad_exists: Tensor | None = None
    input_grads: Tensors = field(default_factory=list)
    products: list[DeferredGrad] = field(default_factory=list)
    sends: list[Any] = field(default_factory=list)
    receives: list[Any] = field(default_factory=list)
    backward_done: bool = False

    def send(self, messages: list[Message]) -> None:
        self.sends += [group.send([tensor], peer, tag) for tensor, group, peer, tag in messages]

    def finish_sends(self) -> None:
        while self.sends:
            self.sends.pop().wait()

    def receive(self, messages: list[Message]) -> None:
        self.receives += [group.recv([tensor], peer, tag) for tensor, group, peer, tag in messages]

    def finish_receives(self) -> None:
        while self.receives:
            self.receives.pop().wait()


class Stage:
    """Consecutive layers on one rank. Its methods are a schedule's actions on a micro-batch.

    `Engine` sets `states`, `objective` and `acknowledged_grads` before each batch.
    """

    def __init__(
        self,
        plan: StagePlan,
        runner: BlockRunner,
        unguarded: Context,
        layout: Layout,
        mesh: ProcessMesh,
        weight_grads: WeightGrads,
        recorder: Recorder,
        fixed_shapes: bool,
    ) -> None:
        self._index = index = plan.index
        self._stages = layout.stages
        self.plan = plan
        self._runner = runner
        self._unguarded = unguarded
        self._last_layer = plan.outline.names(plan.blocks)[plan.last_layer]
        self._weight_grads = weight_grads
        self._recorder = recorder
        self._to_previous = P2PChannel(mesh, layout.rank_of(index - 1), fixed_shapes)
        self._to_next = P2PChannel(mesh, layout.rank_of(index + 1), fixed_shapes)
        self.states: list[MicrobatchState] = []
        self.rows = PendingEmbeddingGrads()
        self.acknowledged_grads: dict[int, list[int]] = {}
        self.objective: Objective
        self.after_weight_grad: Callable[[nn.Parameter], None] = lambda weight: None

    def finish_sends(self) -> None:
        for state in self.states:
            state.finish_sends()

    def knows_input(self, chunk: int) -> bool:
        return self._to_previous.knows(self.states[chunk].key)

    def receive_input(self, chunk: int) -> None:
        state = self.states[chunk]
        state.input_spec, state.buffers, ops = self._to_previous.receive_input(state.key)
        state.receive(ops)

    def take_input(self, chunk: int, handoff: Handoff) -> None:
        """Takes the output of a stage on the same rank."""
        state, (note, tensors) = self.states[chunk], handoff
        state.input_spec = describe(tensors, f"stage {self._index - 1}")
        # A checkpoint of the stage before may hold a tensor that this one changes in place.
        own = [lazy_clone(t) if state.recompute else t.detach() for t in tensors]
        state.received = Handoff(note, own)

    def _tag(self, sender: int, chunk: int) -> int:
        return 1 + sender + self._stages * chunk

    def forward(self, chunk: int) -> None:
        state = self.states[chunk]
        state.finish_receives()
        for microbatch in self.acknowledged_grads.get(chunk, ()):
            self.states[microbatch].finish_sends()
        if state.buffers:
            state.input_spec, state.received = self._to_previous.open_input(
                state.input_spec, state.buffers, self._tag(self._index - 1, chunk)
            )
            state.buffers = []
        with self._recorder.span("forward", chunk, self._index):
            self._forward(state)

    def _forward(self, state: MicrobatchState) -> None:
        if state.received is not None:
            if state.received.note is None:
                return
            for spec, tensor in zip(state.input_spec.items, state.received.tensors, strict=True):
                tensor.requires_grad_(spec.requires_grad)
        watcher = StagePass(self.plan, state.received, self.objective.training)
        try:
            with self._unguarded():
                state.loss = self._runner.forward(
                    self.objective, state.microbatch, state.recompute, watcher
                )
        except Cut:
            state.handoff = watcher.handoff
        finally:
            watcher.undo()
        if not self.objective.training:
            state.received = state.loss = None

    def send_output(self, chunk: int) -> None:
        state = self.states[chunk]
        state.output_spec, ops = self._to_next.send_output(
            state.key, state.handoff, self._last_layer, self._tag(self._index, chunk)
        )
        state.send(ops)

    def receive_grads(self, chunk: int) -> None:
        state = self.states[chunk]
        state.output_grads, state.grad_exists, ops = self._to_next.receive_grads(state.output_spec)
        state.receive(ops)

    def backward(self, chunk: int, with_weights: bool) -> None:
        state = self.states[chunk]
        state.finish_receives()
        if any(grad is not None for grad in state.output_grads):  # so the output was received
            state.finish_sends()
        with self._recorder.span("backward", chunk, self._index):
            self._backward(state, with_weights)

    def _backward(self, state: MicrobatchState, with_weights: bool) -> None:
        grads = state.output_grads
        if state.grad_exists is not None:
            grads = [
                g if e else None for g, e in zip(grads, state.grad_exists.tolist(), strict=True)
            ]
        roots: list[tuple[Tensor, Tensor | None]] = [
            (output, grad)
            for output, grad in zip(state.handoff.tensors, grads, strict=True)
            if grad is not None and output.requires_grad
        ]
        roots += [(state.loss, None)] if state.loss is not None and state.loss.requires_grad else []
        if roots:
            queue = self._add_product if with_weights else state.products.append
            with self._weight_grads.deferring(queue, self.rows):
                torch.autograd.backward([t for t, _ in roots], [grad for _, grad in roots])
        state.input_grads = [t.grad for t in state.received.tensors] if state.received else []
        state.received, state.handoff, state.loss, state.output_grads = (
            None,
            Handoff(None),
            None,
            [],
        )
        state.backward_done = True
        if all(each.backward_done for each in self.states):
            self.rows.add_all()

    def backward_weights(self, chunk: int) -> None:
        if products := self.states[chunk].products:
            with self._recorder.span("weight gradients", chunk, self._index):
                accumulate_weight_grads(products, self._add_product)

    def _add_product(self, product: DeferredGrad) -> None:
        accumulate_weight_grad(product)
        self.after_weight_grad(product[0])

    def pop_input_grads(self, chunk: int) -> Tensors:
        state = self.states[chunk]
        grads, state.input_grads = state.input_grads, []
        return grads

    def send_grads(self, chunk: int) -> None:
        state = self.states[chunk]
        state.send(self._to_previous.send_grads(state.input_spec, self.pop_input_grads(chunk)))
