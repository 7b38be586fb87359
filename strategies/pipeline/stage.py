"""A pipeline stage for torch's schedule runtime, with no shapes or buffers fixed in advance.

torch's own stage allocates a receive buffer for every micro-batch and keeps them all, takes
micro-batches of one shape only, and does not know which one it is running. This one holds a
micro-batch's tensors from its receive to its backward pass, and no longer. It posts its own sends,
because the runtime would keep every sent tensor until the step ends.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from shoal.strategies.compat import lazy_clone
from shoal.strategies.measuring.recorder import Recorder
from shoal.strategies.model.activation_checkpointing import Context
from shoal.strategies.model.block_runner import BlockRunner
from shoal.strategies.pipeline.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.pipeline.layout import Layout
from shoal.strategies.pipeline.mesh import ProcessMesh
from shoal.strategies.pipeline.p2p import BoundarySpec, P2PChannel, describe
from shoal.strategies.pipeline.stage_pass import Cut, Handoff, StagePass, StagePlan
from shoal.strategies.pipeline.weight_grads import (
    DeferredGrad,
    WeightGrads,
    accumulate_weight_grad,
    accumulate_weight_grads,
)
from shoal.strategies.step.batches import Microbatch
from shoal.strategies.step.objective import Objective

Tensors = list[Tensor | None]


@dataclass
class MicrobatchState:
    """What one stage holds for one micro-batch: its tensors, and its unfinished sends."""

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
    backward_done: bool = False

    def send(self, ops: list[dist.P2POp]) -> None:
        for op in ops:
            self.sends.append(op.op(op.tensor, group=op.group, tag=op.tag, group_dst=op.group_peer))

    def finish_sends(self) -> None:
        while self.sends:
            self.sends.pop().wait()


class Stage(PipelineStage):
    """Consecutive layers on one rank. torch's runtime calls its methods, in the schedule's order.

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
        index = plan.index
        super().__init__(nn.Module(), index, layout.stages, mesh.device, group=mesh.pipeline)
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

    def finish_sends(self) -> None:
        for state in self.states:
            state.finish_sends()

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        state = self.states[fwd_chunk_id]
        state.input_spec, state.buffers, ops = self._to_previous.receive_input(state.key)
        return ops

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        state, (note, tensors) = self.states[mb_index], prev_stage_outputs
        state.input_spec = describe(tensors, f"stage {self.stage_index - 1}")
        # A checkpoint of the stage before may hold a tensor that this one changes in place.
        own = [lazy_clone(t) if state.recompute else t.detach() for t in tensors]
        state.received = Handoff(note, own)

    def _tag(self, sender: int, microbatch: int) -> int:
        return 1 + sender + self.num_stages * microbatch

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        for microbatch in self.acknowledged_grads.get(fwd_chunk_id, ()):
            self.states[microbatch].finish_sends()
        state = self.states[fwd_chunk_id]
        if state.buffers:
            tag, buffers, state.buffers = (
                self._tag(self.stage_index - 1, fwd_chunk_id),
                state.buffers,
                [],
            )
            state.input_spec, state.received = self._to_previous.open_input(
                state.input_spec, buffers, tag
            )
            del buffers
        with self._recorder.span("forward", fwd_chunk_id, self.stage_index):
            self._forward(state)
        return state.handoff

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

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        state, tag = self.states[fwd_chunk_id], self._tag(self.stage_index, fwd_chunk_id)
        state.output_spec, ops = self._to_next.send_output(
            state.key, state.handoff, self._last_layer, tag
        )
        state.send(ops)
        return []

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        state = self.states[bwd_chunk_id]
        state.output_grads, state.grad_exists, ops = self._to_next.receive_grads(state.output_spec)
        return ops

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self.states[mb_index].output_grads = next_stage_bwd_outputs

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        state = self.states[bwd_chunk_id]
        if any(grad is not None for grad in state.output_grads):  # so the output was received
            state.finish_sends()
        with self._recorder.span("backward", bwd_chunk_id, self.stage_index):
            self._backward(state, full_backward)

    def _backward(self, state: MicrobatchState, is_full: bool) -> None:
        grads = state.output_grads
        if state.grad_exists is not None:
            grads = [
                g if e else None for g, e in zip(grads, state.grad_exists.tolist(), strict=True)
            ]
        roots: list[tuple[Tensor, Tensor | None]] = [
            (output, grad.to(output.device))
            for output, grad in zip(state.handoff.tensors, grads, strict=True)
            if grad is not None and output.requires_grad
        ]
        roots += [(state.loss, None)] if state.loss is not None and state.loss.requires_grad else []
        if roots:
            queue = accumulate_weight_grad if is_full else state.products.append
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

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        if products := self.states[bwd_chunk_id].products:
            with self._recorder.span("weight gradients", bwd_chunk_id, self.stage_index):
                accumulate_weight_grads(products)

    def get_local_bwd_output(self, mb_index: int) -> Tensors:
        state = self.states[mb_index]
        grads, state.input_grads = state.input_grads, []
        return grads

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        state = self.states[bwd_chunk_id]
        grads = self.get_local_bwd_output(bwd_chunk_id)
        state.send(self._to_previous.send_grads(state.input_spec, grads))
        return []
