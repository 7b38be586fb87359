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

from shoal.strategies.measuring.recorder import Recorder
from shoal.strategies.model.activation_checkpointing import LayerRunner
from shoal.strategies.pipeline.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.pipeline.layout import Layout
from shoal.strategies.pipeline.mesh import ProcessMesh
from shoal.strategies.pipeline.p2p import BoundarySpec, P2PChannel, describe, items_of
from shoal.strategies.pipeline.weight_grads import (
    DeferredGrad,
    WeightGrads,
    accumulate_weight_grad,
    accumulate_weight_grads,
)
from shoal.strategies.step.batches import Microbatch
from shoal.strategies.step.metrics import Objective

Tensors = list[Tensor | None]


@dataclass
class MicrobatchState:
    """What one stage holds for one micro-batch: its tensors, and its unfinished sends."""

    microbatch: Microbatch
    key: Hashable  # everything that the shapes at a stage boundary may depend on
    recompute: bool
    input_spec: BoundarySpec = field(init=False)
    output_spec: BoundarySpec = field(init=False)
    inputs: Tensors = field(default_factory=list)
    output: Any = None
    output_grads: Tensors = field(default_factory=list)
    grad_exists: Tensor | None = None
    input_grads: Tensors = field(default_factory=list)
    products: list[DeferredGrad] = field(default_factory=list)
    sends: list[Any] = field(default_factory=list)
    backward_done: bool = False

    def send(self, ops: list[dist.P2POp]) -> None:
        self.sends += [op.op(op.tensor, group=op.group, group_dst=op.group_peer) for op in ops]

    def finish_sends(self) -> None:
        while self.sends:
            self.sends.pop().wait()


class Stage(PipelineStage):
    """Consecutive layers on one rank. torch's runtime calls its methods, in the schedule's order.

    `Engine` sets `states`, `objective` and `acknowledged_grads` before each batch.
    """

    def __init__(
        self,
        index: int,
        runner: LayerRunner,
        last_layer: str,
        layout: Layout,
        mesh: ProcessMesh,
        weight_grads: WeightGrads,
        recorder: Recorder,
        fixed_shapes: bool,
    ) -> None:
        super().__init__(
            nn.ModuleList(runner.layers), index, layout.stages, mesh.device, group=mesh.pipeline
        )
        self._runner = runner
        self._last_layer = last_layer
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
        state.input_spec, state.inputs, ops = self._to_previous.receive_input(state.key)
        return ops

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        state = self.states[mb_index]
        state.input_spec = describe(prev_stage_outputs, f"number {self._runner.first - 1}")
        state.inputs = [t if t is None else t.detach() for t in items_of(prev_stage_outputs)]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        for microbatch in self.acknowledged_grads.get(fwd_chunk_id, ()):
            self.states[microbatch].finish_sends()
        with self._recorder.span("forward", fwd_chunk_id, self.stage_index):
            self._forward(self.states[fwd_chunk_id])
        return self.states[fwd_chunk_id].output

    def _forward(self, state: MicrobatchState) -> None:
        value = state.microbatch.input
        if not self.is_first:
            for spec, tensor in zip(state.input_spec.items, state.inputs, strict=True):
                if spec and tensor is not None:
                    tensor.requires_grad_(spec.requires_grad)
            value = state.input_spec.build(state.inputs)
        objective = self.objective if self.is_last else None
        output = self._runner(value, state.microbatch, objective, state.recompute)
        if self.is_last and state.microbatch.samples:
            output = self.objective.record(output)
        elif self.is_last:  # a dummy batch, whose backward pass must run but add nothing
            output = 0 * torch.as_tensor(output["loss"].total).reshape(())
        state.output = output
        if not self.objective.training:
            state.inputs = []

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        state = self.states[fwd_chunk_id]
        state.output_spec, ops = self._to_next.send_output(
            state.key, state.output, self._last_layer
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
        outputs = items_of(state.output)
        grads: Tensors = [None] if self.is_last else state.output_grads
        exists = [self.is_last or grad is not None for grad in grads]
        if state.grad_exists is not None:
            exists = state.grad_exists.tolist()
        live = [i for i, output in enumerate(outputs) if exists[i] and output.requires_grad]
        if live:
            queue = accumulate_weight_grad if is_full else state.products.append
            with self._weight_grads.deferring(queue, self.rows):
                torch.autograd.backward([outputs[i] for i in live], [grads[i] for i in live])
        state.input_grads = [None if tensor is None else tensor.grad for tensor in state.inputs]
        state.inputs, state.output, state.output_grads = [], None, []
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
