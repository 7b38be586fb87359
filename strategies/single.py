"""The single-device strategy, with the others' micro-batches and activation checkpointing."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from shoal.strategies.base import MicrobatchStrategy, StageInfo
from shoal.strategies.model.activation_checkpointing import LayerRunner
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.model.layers import named_layers
from shoal.strategies.options import CheckpointMode, checkpointed_microbatches
from shoal.strategies.step.batches import Microbatch
from shoal.strategies.step.metrics import Objective
from shoal.strategies.step.module_contract import layers_of


class SingleStrategy(MicrobatchStrategy, SingleDeviceStrategy):
    """Runs a module's `layers` and `loss` on one device, one micro-batch after another.

    It takes the same modules as `PipelineStrategy`, and `layers` may be any `nn.Module`. `chunks`
    is the number of micro-batches, and `checkpoint` says which use activation checkpointing.
    """

    def __init__(
        self,
        chunks: int | None = 1,
        checkpoint: CheckpointMode = "never",
        *,
        logger: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(1 if chunks is None else chunks, checkpoint, logger, **kwargs)
        self.parallel_devices: list[torch.device] = []  # the Trainer fills it in

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # with deferred initialisation, the weights do not exist before set-up

    def setup(self, trainer: Trainer) -> None:
        model = layers_of(self.module)
        materialize(self.module)
        super().setup(trainer)
        named = named_layers(model)
        precision = self.precision_plugin.forward_context
        layers, recompute_context = list(named.values()), self.recorder.recomputing
        self._runner = LayerRunner(layers, 0, self.root_device, precision, recompute_context)
        self.stage_table = [StageInfo(0, tuple(named), sum(p.numel() for p in model.parameters()))]

    def _run_microbatches(self, microbatches: list[Microbatch], objective: Objective) -> None:
        recomputed = checkpointed_microbatches(
            self.checkpoint, len(microbatches), exempt=len(microbatches) - 1
        )
        for i, microbatch in enumerate(microbatches):
            with self.recorder.span("forward", i):
                loss = objective.record(
                    self._runner(microbatch.input, microbatch, objective, i in recomputed)
                )
            if loss.requires_grad:
                with self.recorder.span("backward", i):
                    loss.backward()
