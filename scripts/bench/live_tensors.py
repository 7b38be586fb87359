"""Counts the bytes of the tensors that are alive during a step, which resident size only bounds."""

import itertools
import weakref
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Ledger(TorchDispatchMode):
    """Notes when the storage of each operation's result is made, and when it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[tuple[int, int]] = []  # serial number, change in bytes
        self._serials: dict[int, int] = {}  # of the live storages, by id

    def _freed(self, key: int, size: int) -> None:
        self._entries.append((self._serials.pop(key), -size))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        for storage in (t.untyped_storage() for t in tree_leaves(result) if isinstance(t, Tensor)):
            if id(storage) not in self._serials and not any(storage is old for old in given):
                self._serials[id(storage)] = len(self._entries)
                self._entries.append((len(self._entries), storage.nbytes()))
                weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
        return result

    def peak(self, apart_from: list[Tensor]) -> int:
        left_out = {self._serials.get(id(tensor.untyped_storage())) for tensor in apart_from}
        changes = (change for serial, change in self._entries if serial not in left_out)
        return max(itertools.accumulate(changes, initial=0))


class PeakActivations(Callback):
    """Writes, for each rank, the peak of all that the passes make but the parameters' gradients."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def on_train_batch_start(self, *args: Any) -> None:
        self.ledger = Ledger().__enter__()

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, _: Any) -> None:
        self.ledger.__exit__(None, None, None)
        peak = self.ledger.peak([p.grad for p in module.parameters() if p.grad is not None])
        (self.folder / str(trainer.global_rank)).write_text(str(peak))
