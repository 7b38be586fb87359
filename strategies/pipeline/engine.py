"""Runs a batch's micro-batches through this rank's stages, on torch's schedule runtime.

The runtime adds sends and receives to a schedule so that it cannot deadlock, and executes it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from shoal.strategies import compat
from shoal.strategies.measuring.recorder import Recorder
from shoal.strategies.model.activation_checkpointing import Context, LayerRunner
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.options import CheckpointMode, checkpointed_microbatches
from shoal.strategies.pipeline.balance import layer_ranges
from shoal.strategies.pipeline.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.pipeline.layout import Layout
from shoal.strategies.pipeline.mesh import ProcessMesh
from shoal.strategies.pipeline.schedules import (
    Order,
    acknowledged_grads,
    first_backward,
    order_for,
    quiet_schedules,
)
from shoal.strategies.pipeline.stage import MicrobatchState, Stage
from shoal.strategies.pipeline.weight_grads import WeightGrads
from shoal.strategies.step.batches import Microbatch, shapes_of
from shoal.strategies.step.metrics import Objective

_FORWARD_ACTIONS = ("F", "SEND_F", "RECV_F")


_Runtime = compat.pipeline_runtime_class()


def _build_runtime(stages: Sequence[Stage], order: Order, chunks: int, training: bool) -> Any:
    runtime = _Runtime(list(stages), chunks, scale_grads=False)
    runtime.load_order([list(map(str, actions)) for actions in order])
    if not training:
        own = runtime.pipeline_order_with_comms[runtime.rank]
        own[:] = [action for action in own if action.computation_type.value in _FORWARD_ACTIONS]
    return runtime


class Engine:
    """Owns this rank's stages, and a runtime for each number of micro-batches and each mode."""

    def __init__(
        self,
        model: nn.Sequential,
        layout: Layout,
        balance: Sequence[int],
        mesh: ProcessMesh,
        checkpoint: CheckpointMode,
        precision: Context,
        fixed_shapes: bool,
        before_layer: Callable[[Microbatch], None],
        recorder: Recorder,
    ) -> None:
        self._model = model
        self._layout = layout
        self._checkpoint = checkpoint
        self._weight_grads = WeightGrads()
        self._override = ForwardOverride(self._weight_grads.forward)
        self._recorder = recorder
        self._runtimes: dict[tuple[int, bool], Any] = {}
        self._stages = []
        layers, names = list(model), list(compat.child_modules(model))
        helpers = (layout, mesh, self._weight_grads, recorder, fixed_shapes)
        for index, own in enumerate(layer_ranges(balance)):
            if layout.rank_of(index) == mesh.position:
                part = layers[own.start : own.stop]
                runner = LayerRunner(
                    part, own.start, mesh.device, precision, self._recompute_context, before_layer
                )
                self._stages.append(Stage(index, runner, names[own[-1]], *helpers))

    @contextmanager
    def _recompute_context(self) -> Iterator[None]:
        with self._recorder.recomputing(), self._weight_grads.deferring():
            yield

    def run(self, microbatches: list[Microbatch], objective: Objective) -> None:
        """Runs the schedule once: forward passes and, in training, backward passes."""
        count, training = len(microbatches), objective.training
        order = order_for(self._layout, count)
        if (count, training) not in self._runtimes:
            with quiet_schedules():
                runtime = _build_runtime(self._stages, order, count, training)
            self._runtimes[count, training] = runtime
        # Freezing a layer changes which tensors at a stage boundary need gradients.
        trainable = training and hash(tuple(p.requires_grad for p in self._model.parameters()))
        keys = [(training, trainable, shapes_of(microbatch.input)) for microbatch in microbatches]
        for stage in self._stages:
            exempt = first_backward(order, stage.stage_index)
            recomputed = checkpointed_microbatches(self._checkpoint, count, exempt)
            stage.objective = objective
            stage.acknowledged_grads = (
                acknowledged_grads(order, stage.stage_index) if training else {}
            )
            stage.states = [
                MicrobatchState(microbatches[i], keys[i], i in recomputed) for i in range(count)
            ]

        layers = [stage.submod for stage in self._stages]
        intercepting = self._weight_grads.intercepting(layers, self._override)
        try:
            with quiet_schedules(), intercepting if training else nullcontext():
                self._runtimes[count, training].step(return_outputs=False)
            for stage in self._stages:
                stage.finish_sends()
        finally:
            for stage in self._stages:
                stage.states, stage.rows = [], PendingEmbeddingGrads()
