"""Counts the bytes of live tensors. A process's resident size gives only an upper bound."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shoal.strategies.compat import LAZY_CLONE, TorchDispatchMode, has_values, tree_leaves


def storages(value: Any) -> dict[int, torch.UntypedStorage]:
    """The storages of the dense tensors in `value`, by `id`, which is valid while they live."""
    tensors = (item for item in tree_leaves(value) if isinstance(item, Tensor))
    dense = (t.untyped_storage() for t in tensors if has_values(t))
    return {id(storage): storage for storage in dense}


class MemoryTracker(TorchDispatchMode):
    """Tracks the live bytes (`level`) and the `peak` of the tensors that are made in the block.

    It sees what operations return, and not a kernel's own scratch space.
    """

    def __init__(self) -> None:
        super().__init__()
        self.level = self.peak = 0
        self._known: set[int] = set()

    def note(self, change: int, key: int) -> None:
        """Counts the allocation (`change` > 0) or the release of the storage whose id is `key`."""
        (self._known.add if change > 0 else self._known.discard)(key)
        self.level += change
        self.peak = max(self.peak, self.level)

    def take_peak(self) -> int:
        """Returns the peak, and resets it to the current level."""
        peak, self.peak = self.peak, self.level
        return peak

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it then comes back, as operations on this rank's shards
        result = op(*args, **(kwargs or {}))
        if op is LAZY_CLONE:
            return result
        if made := {k: s for k, s in storages(result).items() if k not in self._known}:
            for key in made.keys() - storages((args, kwargs)).keys():
                if size := made[key].nbytes():
                    self.note(size, key)
                    weakref.finalize(made[key], self.note, -size, key)
        return result
