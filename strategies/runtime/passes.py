"""Runs a batch's micro-batches through this rank's stages, in the order of a schedule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.data.batches import Microbatch, shapes_of
from shoal.strategies.model.activation_checkpointing import Context
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.options import CheckpointMode, checkpointed_microbatches
from shoal.strategies.parallel.layout import Layout
from shoal.strategies.parallel.mesh import ProcessMesh
from shoal.strategies.parallel.replicas.grad_sync import GradSync
from shoal.strategies.parallel.stages.absent import refusing_absent
from shoal.strategies.parallel.stages.layers import Outline
from shoal.strategies.parallel.stages.partition import Partition
from shoal.strategies.pipeline.stage_pass import StagePlan
from shoal.strategies.profiling.balance import layer_ranges
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.schedules import (
    Action,
    acknowledged_grads,
    first_backward,
    order_for,
    with_messages,
)
from shoal.strategies.runtime.stage import MicrobatchState, Stage
from shoal.strategies.runtime.weight_grads import WeightGrads
from shoal.strategies.spans import Recorder
from shoal.strategies.step.objective import Objective


class Engine:
    """Owns this rank's stages."""

    def __init__(
        self,
        blocks: Blocks,
        outline: Outline,
        partition: Partition,
        layout: Layout,
        balance: Sequence[int],
        mesh: ProcessMesh,
        checkpoint: CheckpointMode,
        precision: Context,
        fixed_shapes: bool,
        before_block: Callable[[Microbatch], None],
        recorder: Recorder,
    ) -> None:
        self._layout, self._ranges = layout, layer_ranges(balance)
        self._checkpoint = checkpoint
        self._weight_grads = WeightGrads()
        self._override = ForwardOverride(self._weight_grads.forward)
        self._recorder = recorder
        self._position = mesh.position
        self._runner = BlockRunner(
            blocks, mesh.device, precision, self._recompute_context, before_block
        )
        stage_of = [stage for stage, count in enumerate(balance) for _ in range(count)]
        stages_of = {b: [stage_of[i] for i in own] for b, own in outline.layers_of(blocks).items()}
        here = {stage for stage in range(layout.stages) if layout.rank_of(stage) == mesh.position}
        self._own_blocks = {block for block, stages in stages_of.items() if here & set(stages)}
        self._eager_blocks = self._own_blocks - self._runner.compiled.modules
        plan = partial(
            StagePlan,
            blocks=blocks,
            outline=outline,
            stages_of=stages_of,
            runnable=self._own_blocks,
            device=mesh.device,
            trusts_scout=fixed_shapes,
            absent=partition.absent,
        )
        helpers = (self._runner, partition.unguarded, layout, mesh, self._weight_grads, recorder)
        self._stages = {
            index: Stage(plan(index, own[-1], index == layout.stages - 1), *helpers, fixed_shapes)
            for index, own in enumerate(self._ranges)
            if index in here
        }

    @contextmanager
    def _recompute_context(self) -> Iterator[None]:
        with self._recorder.recomputing(), self._weight_grads.deferring():
            yield

    def _perform(self, index: int, kind: str, chunk: int) -> None:
        stage = self._stages[index]
        match kind:
            case "RECV_F":
                stage.receive_input(chunk)
            case "F":
                stage.forward(chunk)
                if following := self._stages.get(index + 1):
                    following.take_input(chunk, stage.states[chunk].handoff)
            case "SEND_F":
                stage.send_output(chunk)
            case "RECV_B":
                stage.receive_grads(chunk)
            case "B" | "I":
                stage.backward(chunk, with_weights=kind == "B")
                if previous := self._stages.get(index - 1):
                    previous.states[chunk].output_grads = stage.pop_input_grads(chunk)
            case "SEND_B":
                stage.send_grads(chunk)
            case "W":
                stage.backward_weights(chunk)
            case _:
                raise NotImplementedError(f"This torch has a new kind of action, {kind}.")

    def _without_stalls(self, actions: Sequence[Action]) -> Iterator[Action]:
        """Puts off a receive that would wait to learn its shapes, as far as the next message."""
        held: Action | None = None
        for action in actions:
            if held is not None and ("_" in action.kind or action == held._replace(kind="F")):
                yield held
                held = None
            if action.kind == "RECV_F" and not self._stages[action.stage].knows_input(action.chunk):
                held = action
            else:
                yield action

    def _last_passes(self, actions: Sequence[Action]) -> dict[Action, range]:
        """Each stage's last backward pass, unless a later stage's follows it. With each, the
        layers that it finishes."""
        last = {a.stage: (i, a) for i, a in enumerate(actions) if a.kind in ("B", "W")}
        return {
            action: self._ranges[stage]
            for stage, (place, action) in last.items()
            if all(other <= stage or last[other][0] < place for other in last)
        }

    def _perform_last(self, action: Action, layers: range, sync: GradSync) -> None:
        def after(weight: nn.Parameter) -> None:
            if (layer := sync.first_layer.get(weight, -1)) in layers:
                sync.start_from(layer + 1)

        with replaced_attributes([(self._stages[action.stage], "after_weight_grad", after)]):
            self._perform(*action)
        sync.start_from(layers.start)

    def run(
        self,
        microbatches: list[Microbatch],
        objective: Objective,
        before_messages: Callable[[], None],
        sync: GradSync | None,
    ) -> None:
        """Runs the schedule once: forward passes and, in training, backward passes.

        `sync` is told of the layers whose gradients are final.
        """
        count, training = len(microbatches), objective.training
        order = order_for(self._layout, count)
        # Freezing a layer changes which tensors at a stage boundary need gradients.
        inventory = objective.inventory
        trainable = training and hash(tuple([p.requires_grad for p in inventory.parameters]))
        keys = [(objective.kind, trainable, shapes_of(each.input)) for each in microbatches]
        for index, stage in self._stages.items():
            exempt = first_backward(order, index)
            recomputed = checkpointed_microbatches(self._checkpoint, count, exempt)
            stage.objective, stage.plan.buffers = objective, inventory.buffer_ids
            stage.acknowledged_grads = acknowledged_grads(order, index) if training else {}
            stage.states = [
                MicrobatchState(microbatches[i], keys[i], i in recomputed) for i in range(count)
            ]

        deferring = self._weight_grads.intercepting(self._eager_blocks, self._override)
        keeps_grad = torch.is_grad_enabled()
        try:
            with (
                refusing_absent(),
                self._runner.intercepting(),
                deferring if training else nullcontext(),
                torch.inference_mode(False),  # or changes in place could not be seen
                torch.set_grad_enabled(keeps_grad),
            ):
                actions = with_messages(order, training)[self._position]
                last_passes = {} if sync is None else self._last_passes(actions)
                for action in self._without_stalls(actions):
                    if action.kind.endswith("_F"):
                        before_messages()
                    if sync is None or action not in last_passes:
                        self._perform(*action)
                    else:
                        self._perform_last(action, last_passes[action], sync)
            for stage in self._stages.values():
                stage.finish_sends()
        finally:
            for stage in self._stages.values():
                stage.states, stage.rows = [], PendingEmbeddingGrads()
