"""Runs a batch's chunks through this rank's stages, on torch's schedule runtime.

The runtime turns an order of work into sends and receives that cannot deadlock, and executes it.
It has no public name yet. This file is the only one that uses it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.distributed.pipelining.schedules import _Action, _PipelineScheduleRuntime

from shoal.strategies.batches import Chunk, shapes_of
from shoal.strategies.chain import Chain, Context
from shoal.strategies.options import CheckpointMode, recomputed_chunks
from shoal.strategies.overriding import Override
from shoal.strategies.pipeline.balance import layer_ranges
from shoal.strategies.pipeline.grid import Grid
from shoal.strategies.pipeline.layout import Layout
from shoal.strategies.pipeline.orders import Order, first_backward, order_for, receipts
from shoal.strategies.pipeline.stage import Flight, Stage
from shoal.strategies.pipeline.table_grads import Rows
from shoal.strategies.pipeline.weight_grads import WeightGrads
from shoal.strategies.recorder import Recorder
from shoal.strategies.scores import Objective

_FORWARD_ACTIONS = ("F", "SEND_F", "RECV_F")


class _Runtime(_PipelineScheduleRuntime):
    def __init__(self, stages: Sequence[Stage], order: Order, chunks: int, training: bool) -> None:
        super().__init__(list(stages), chunks, scale_grads=False)
        self.pipeline_order = {
            rank: [_Action.from_str(str(work)) for work in works]
            for rank, works in enumerate(order)
        }
        self._prepare_schedule_with_comms(self.pipeline_order)
        if not training:
            actions = self.pipeline_order_with_comms[self.rank]
            actions[:] = [a for a in actions if a.computation_type.value in _FORWARD_ACTIONS]

    def _initialize_stages(self, *args: Any, **kwargs: Any) -> None:
        """There are no shapes to infer, and no buffers to set aside."""


class Engine:
    def __init__(
        self,
        model: nn.Sequential,
        layout: Layout,
        balance: Sequence[int],
        grid: Grid,
        checkpoint: CheckpointMode,
        precision: Context,
        fixed_shapes: bool,
        entering: Callable[[Chunk], None],
        recorder: Recorder,
    ) -> None:
        self._model = model
        self._layout = layout
        self._checkpoint = checkpoint
        self._weight_grads = WeightGrads()
        self._override = Override(self._weight_grads.forward)
        self._recorder = recorder
        self._runtimes: dict[tuple[int, bool], _Runtime] = {}
        self._stages = []
        layers, names = list(model), list(model._modules)
        helpers = (layout, grid, self._weight_grads, recorder, fixed_shapes)
        for index, own in enumerate(layer_ranges(balance)):
            if layout.rank_of(index) == grid.position:
                part = layers[own.start : own.stop]
                chain = Chain(part, own.start, grid.device, precision, self._replaying, entering)
                self._stages.append(Stage(index, chain, names[own[-1]], *helpers))

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        with self._recorder.recomputing(), self._weight_grads.queuing():
            yield

    def run(self, chunks: list[Chunk], objective: Objective) -> None:
        count, training = len(chunks), objective.training
        order = order_for(self._layout, count)
        if (count, training) not in self._runtimes:
            self._runtimes[count, training] = _Runtime(self._stages, order, count, training)
        # Freezing a layer changes which tensors at a cut need gradients.
        trainable = training and hash(tuple(p.requires_grad for p in self._model.parameters()))
        keys = [(training, trainable, shapes_of(chunk.input)) for chunk in chunks]
        for stage in self._stages:
            exempt = first_backward(order, stage.stage_index)
            recomputed = recomputed_chunks(self._checkpoint, count, exempt)
            stage.objective = objective
            stage.receipts = receipts(order, stage.stage_index) if training else {}
            stage.flights = [Flight(chunks[i], keys[i], i in recomputed) for i in range(count)]

        layers = [stage.submod for stage in self._stages]
        intercepting = self._weight_grads.intercepting(layers, self._override)
        try:
            with intercepting if training else nullcontext():
                self._runtimes[count, training].step(return_outputs=False)
            for stage in self._stages:
                stage.finish_sends()
        finally:
            for stage in self._stages:
                stage.flights, stage.rows = [], Rows()
