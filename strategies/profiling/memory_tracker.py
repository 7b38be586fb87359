"""Counts the bytes of live tensors. A process's resident size gives only an upper bound."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shoal.strategies.attributes import replaced_class_attribute
from shoal.strategies.compat import LAZY_CLONE, TorchDispatchMode, has_values, tree_leaves


def storages(value: Any) -> dict[int, torch.UntypedStorage]:
    """The storages of the dense tensors in `value`, by `id`, which is valid while they live."""
    tensors = (item for item in tree_leaves(value) if isinstance(item, Tensor))
    dense = (t.untyped_storage() for t in tensors if has_values(t))
    return {id(storage): storage for storage in dense}


class _Allocation:
    """Some bytes, which count for as long as any storage that shares them is alive."""

    def __init__(self, note: Callable[[int, int], None]) -> None:
        self._note, self._size = note, 0

    def resize(self, size: int) -> None:
        if size != self._size:
            self._note(size - self._size, id(self))
        self._size = size

    def __del__(self) -> None:
        self.resize(0)


class MemoryTracker(TorchDispatchMode):
    """Tracks the live bytes (`level`) and the `peak` of the tensors that are made in the block.

    It sees what operations return, and not a kernel's own scratch space.
    """

    def __init__(self) -> None:
        super().__init__()
        self.level = self.peak = 0
        self.allocations: dict[int, _Allocation] = {}  # by the id of each live storage

    def __enter__(self) -> Any:
        """`fully_shard` frees a weight by resizing its storage, which is no operator."""
        usual = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> Any:
            if id(storage) in self.allocations:
                self.allocations[id(storage)].resize(size)
            return usual(storage, size)

        self._resizing = replaced_class_attribute(torch.UntypedStorage, "resize_", resize)
        self._resizing.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._resizing.__exit__(None, None, None)
        super().__exit__(*exception)

    def note(self, change: int, key: int) -> None:
        """Counts more bytes, or fewer, of the allocation whose id is `key`."""
        self.level += change
        self.peak = max(self.peak, self.level)

    def take_peak(self) -> int:
        """Returns the peak, and resets it to the current level."""
        peak, self.peak = self.peak, self.level
        return peak

    def _hold(self, storage: torch.UntypedStorage, allocation: _Allocation) -> None:
        self.allocations[id(storage)] = allocation
        weakref.finalize(storage, self.allocations.pop, id(storage))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it then comes back, as operations on this rank's shards
        result = op(*args, **(kwargs or {}))
        if op is LAZY_CLONE:
            if shared := self.allocations.get(id(args[0].untyped_storage())):
                self._hold(result.untyped_storage(), shared)
        elif made := {k: s for k, s in storages(result).items() if k not in self.allocations}:
            for key in made.keys() - storages((args, kwargs)).keys():
                self._hold(made[key], allocation := _Allocation(self.note))
                allocation.resize(made[key].nbytes())
        return result
