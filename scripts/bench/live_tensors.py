"""Callbacks that count the bytes of live tensors in a real run. On CUDA, the allocator does."""

import itertools
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from shoal.strategies.compat import local_tensor
from shoal.strategies.containers import map_tensors
from shoal.strategies.profiling.memory_tracker import MemoryTracker, storages
from shoal.trainer.worker.callbacks.meters import WARMUP_STEPS


class PeakTensors(Callback):
    """Writes each rank's peak in the second step: weights, optimizer and activations together."""

    reads_only_totals = True

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.tracker = MemoryTracker().__enter__() if stage == "fit" else None
        self.before = sum(s.nbytes() for s in storages(list(module.parameters())).values())

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.tracker is None:
            return
        peak, device = self.before + self.tracker.take_peak(), trainer.strategy.root_device
        if device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)
        if trainer.global_step == WARMUP_STEPS:
            self.tracker = self.tracker.__exit__(None, None, None)
            Path(trainer.default_root_dir, f"tensors_{trainer.global_rank}").write_text(str(peak))


class HeldState(Callback):
    """Writes, for each rank, the bytes of its weights and its optimizer's state."""

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        state = [list(own.values()) for own in trainer.optimizers[0].state.values()]
        held = map_tensors(local_tensor, [*module.parameters(), state])
        size = sum(storage.nbytes() for storage in storages(held).values())
        Path(trainer.default_root_dir, f"held_{trainer.global_rank}").write_text(str(size))


class History(MemoryTracker):
    def __init__(self) -> None:
        super().__init__()
        self._entries: list[tuple[int, int]] = []  # serial number, change in bytes
        self._serials: dict[int, int] = {}  # of the live allocations, by id

    def note(self, change: int, key: int) -> None:
        super().note(change, key)
        if change > 0:
            self._serials[key] = len(self._entries)
        self._entries.append((self._serials[key], change))

    def peak_without(self, tensors: list[torch.Tensor]) -> int:
        own = (self.allocations.get(key) for key in storages(tensors))
        left_out = {self._serials[id(each)] for each in own if each}
        changes = (change for serial, change in self._entries if serial not in left_out)
        return max(itertools.accumulate(changes, initial=0))


class PeakActivations(Callback):
    """Writes, for each rank, the peak of all that the passes make but the parameters' gradients."""

    reads_only_totals = True

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def on_train_batch_start(self, *args: Any) -> None:
        self.tracker = History().__enter__()

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, _: Any) -> None:
        self.tracker.__exit__(None, None, None)
        peak = self.tracker.peak_without(
            [p.grad for p in module.parameters() if p.grad is not None]
        )
        (self.folder / str(trainer.global_rank)).write_text(str(peak))
