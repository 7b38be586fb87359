"""The single-device strategy, with the others' micro-batches and activation checkpointing."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from shoal.strategies.lightning.base import Compile, MicrobatchStrategy, StageInfo
from shoal.strategies.model.blocks import Patterns
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.options import CheckpointMode
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.runtime.engine import Engine


class SingleStrategy(MicrobatchStrategy, SingleDeviceStrategy):
    """Runs a module on one device, one micro-batch after another.

    It takes the same modules as `PipelineStrategy`. `chunks` is the number of micro-batches, and
    `checkpoint` says which use activation checkpointing, of each of the `blocks`. `compile`
    compiles each of those; a dict gives the arguments of `torch.compile`.
    """

    def __init__(
        self,
        chunks: int | None = 1,
        checkpoint: CheckpointMode = "never",
        *,
        blocks: Patterns = None,
        logger: bool = True,
        compile: Compile = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            1 if chunks is None else chunks, checkpoint, blocks, logger, compile, **kwargs
        )
        self.parallel_devices: list[torch.device] = []  # the Trainer fills it in

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # with deferred initialisation, the weights do not exist before set-up

    def _set_up(self, trainer: Trainer) -> None:
        self.mesh = Mesh(self.root_device)
        materialize(self.module)
        super()._set_up(trainer)

    def _new_engine(self) -> Engine:
        blocks = self.find_blocks()
        size = sum(p.numel() for p in blocks.model.parameters())
        self.stage_table = [StageInfo(0, blocks.names, size)]
        return Engine(self.module, blocks, self.mesh, self.checkpoint, self.recorder)
