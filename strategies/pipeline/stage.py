"""A stage as torch's schedule runtime drives it, with nothing fixed in advance.

torch's own stage allocates a receive buffer for every chunk and keeps them all, takes chunks of one
shape only, and does not know which chunk it is running. This one holds a chunk's tensors from its
receive to its backward pass, and no longer. It posts its own sends, because the runtime would keep
all that was sent until the step ends.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from shoal.strategies.batches import Chunk
from shoal.strategies.chain import Chain
from shoal.strategies.pipeline.grid import Grid
from shoal.strategies.pipeline.layout import Layout
from shoal.strategies.pipeline.table_grads import Rows
from shoal.strategies.pipeline.weight_grads import Product, WeightGrads, add_product, add_products
from shoal.strategies.pipeline.wire import Spec, Wire, describe, items_of
from shoal.strategies.recorder import Recorder
from shoal.strategies.scores import Objective

Tensors = list[Tensor | None]


@dataclass
class Flight:
    """One chunk on its way through one stage."""

    chunk: Chunk
    key: Hashable  # all that the shapes at a cut may depend on
    recompute: bool
    input_spec: Spec = field(init=False)
    output_spec: Spec = field(init=False)
    inputs: Tensors = field(default_factory=list)
    output: Any = None
    output_grads: Tensors = field(default_factory=list)
    grad_exists: Tensor | None = None
    input_grads: Tensors = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    sends: list[Any] = field(default_factory=list)
    is_back: bool = False

    def send(self, ops: list[dist.P2POp]) -> None:
        self.sends += [op.op(op.tensor, group=op.group, group_dst=op.group_peer) for op in ops]

    def finish_sends(self) -> None:
        while self.sends:
            self.sends.pop().wait()


class Stage(PipelineStage):
    def __init__(
        self,
        index: int,
        chain: Chain,
        last_layer: str,
        layout: Layout,
        grid: Grid,
        weight_grads: WeightGrads,
        recorder: Recorder,
        fixed_shapes: bool,
    ) -> None:
        super().__init__(
            nn.ModuleList(chain.layers), index, layout.stages, grid.device, group=grid.pipeline
        )
        self._chain = chain
        self._last_layer = last_layer
        self._weight_grads = weight_grads
        self._recorder = recorder
        self._before = Wire(grid, layout.rank_of(index - 1), fixed_shapes)
        self._after = Wire(grid, layout.rank_of(index + 1), fixed_shapes)
        self.flights: list[Flight] = []
        self.rows = Rows()
        self.receipts: dict[int, list[int]] = {}
        self.objective: Objective

    def finish_sends(self) -> None:
        for flight in self.flights:
            flight.finish_sends()

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        flight = self.flights[fwd_chunk_id]
        flight.input_spec, flight.inputs, ops = self._before.receive_input(flight.key)
        return ops

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        flight = self.flights[mb_index]
        flight.input_spec = describe(prev_stage_outputs, f"number {self._chain.first - 1}")
        flight.inputs = [t if t is None else t.detach() for t in items_of(prev_stage_outputs)]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        for chunk in self.receipts.get(fwd_chunk_id, ()):
            self.flights[chunk].finish_sends()
        with self._recorder.span("forward", fwd_chunk_id, self.stage_index):
            self._forward(self.flights[fwd_chunk_id])
        return self.flights[fwd_chunk_id].output

    def _forward(self, flight: Flight) -> None:
        value = flight.chunk.input
        if not self.is_first:
            for spec, tensor in zip(flight.input_spec.items, flight.inputs, strict=True):
                if spec and tensor is not None:
                    tensor.requires_grad_(spec.requires_grad)
            value = flight.input_spec.build(flight.inputs)
        objective = self.objective if self.is_last else None
        output = self._chain(value, flight.chunk, objective, flight.recompute)
        if self.is_last and flight.chunk.samples:
            output = self.objective.record(output)
        elif self.is_last:  # a stand-in, which must go backward too but add nothing
            output = 0 * torch.as_tensor(output["loss"].total).reshape(())
        flight.output = output
        if not self.objective.training:
            flight.inputs = []

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        flight = self.flights[fwd_chunk_id]
        flight.output_spec, ops = self._after.send_output(
            flight.key, flight.output, self._last_layer
        )
        flight.send(ops)
        return []

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        flight = self.flights[bwd_chunk_id]
        flight.output_grads, flight.grad_exists, ops = self._after.receive_grads(flight.output_spec)
        return ops

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self.flights[mb_index].output_grads = next_stage_bwd_outputs

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        flight = self.flights[bwd_chunk_id]
        if any(grad is not None for grad in flight.output_grads):  # so the output has arrived
            flight.finish_sends()
        with self._recorder.span("backward", bwd_chunk_id, self.stage_index):
            self._backward(flight, full_backward)

    def _backward(self, flight: Flight, is_full: bool) -> None:
        outputs = items_of(flight.output)
        grads: Tensors = [None] if self.is_last else flight.output_grads
        exists = [self.is_last or grad is not None for grad in grads]
        if flight.grad_exists is not None:
            exists = flight.grad_exists.tolist()
        live = [i for i, output in enumerate(outputs) if exists[i] and output.requires_grad]
        if live:
            queue = add_product if is_full else flight.products.append
            with self._weight_grads.queuing(queue, self.rows):
                torch.autograd.backward([outputs[i] for i in live], [grads[i] for i in live])
        flight.input_grads = [None if tensor is None else tensor.grad for tensor in flight.inputs]
        flight.inputs, flight.output, flight.output_grads = [], None, []
        flight.is_back = True
        if all(each.is_back for each in self.flights):
            self.rows.add_all()

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        if products := self.flights[bwd_chunk_id].products:
            with self._recorder.span("weight gradients", bwd_chunk_id, self.stage_index):
                add_products(products)

    def get_local_bwd_output(self, mb_index: int) -> Tensors:
        flight = self.flights[mb_index]
        grads, flight.input_grads = flight.input_grads, []
        return grads

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        flight = self.flights[bwd_chunk_id]
        grads = self.get_local_bwd_output(bwd_chunk_id)
        flight.send(self._before.send_grads(flight.input_spec, grads))
        return []
