"""Activation checkpointing of a block and, after the last block, of the loss too.

Each block has its own checkpoint. One checkpoint round a whole stage would recompute all of its
activations at once, and save nothing when only one micro-batch is in progress.

`torch.utils.checkpoint` takes a function, and a step's last block and its loss are not one: the
logits of every micro-batch would be kept. It also updates a block's buffers twice, and fails on a
block that overwrites its input. So this uses the same saved-tensor hooks, round a `Tape`.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.attributes import Snapshot
from shoal.strategies.data.batches import tensors_in
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.tape import Tape

Context = Callable[[], AbstractContextManager[Any]]

_HIDES_WRITES = frozenset({"data", "__set__", "numpy"})  # from the version counter


class _StateBefore:
    """The buffers of some modules as they were before a pass, and any weights that it changed."""

    def __init__(self, parts: Sequence[nn.Module], copies_weights: bool) -> None:
        self._parts = parts
        self._tables = Snapshot(compat.tables_of(part)[1] for part in parts)
        self._versions = [(p, compat.version_counter(p)) for p in self._own(0)]
        self._written: list[Tensor] = []  # even if with the values that they had
        tensors = [*self._own(1), *(self._own(0) if copies_weights else ())]
        self._copies = [(tensor, compat.lazy_clone(tensor)) for tensor in tensors]

    def _own(self, table: int) -> list[Tensor]:
        found = (t for part in self._parts for t in compat.tables_of(part)[table].values())
        return list({id(t): t for t in found if t is not None and compat.has_values(t)}.values())

    def end_pass(self) -> bool:
        """Forgets the weights that the pass has left alone. Returns whether it changed any."""
        self._copies = [
            (tensor, copy)
            for tensor, copy in self._copies
            if not isinstance(tensor, nn.Parameter)
            or not (compat.is_unwritten(tensor, copy) or torch.equal(tensor, copy))
        ]
        self._written = [p for p, version in self._versions if compat.version_counter(p) != version]
        return bool(self._written) or any(
            isinstance(tensor, nn.Parameter) for tensor, _ in self._copies
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Goes back to that state within the block, and undoes whatever the block changes."""
        now = [(tensor, tensor.data) for tensor, _ in self._copies]
        for tensor, copy in self._copies:
            tensor.data = compat.lazy_clone(copy)
        written = (*self._written, *(tensor for tensor, _ in now))
        try:
            with self._tables.restored(), compat.preserving_version(written):
                yield
        finally:
            for tensor, data in now:
                tensor.data = data


@dataclass
class Habits:
    """What blocks were seen to do in their first pass. Until then the worst is assumed."""

    changes_weights: dict[Hashable, bool] = field(default_factory=dict)
    is_overwritten: dict[Hashable, bool] = field(default_factory=dict)  # of each of their inputs


class _Saved:
    """A tensor that the backward pass needs, and that is there only while it is needed."""

    __slots__ = ("__weakref__", "checkpoint", "shape", "tensor")

    def __init__(self, checkpoint: "Checkpoint", tensor: Tensor) -> None:
        self.checkpoint, self.shape = checkpoint, tensor.shape
        self.tensor: Tensor | None = tensor.detach()

    def unpack(self) -> Tensor:
        if self.tensor is None:
            self.checkpoint.recompute()
        assert self.tensor is not None
        return self.tensor


class _Inputs:
    """Keeps a tape's inputs: copies of those that may be overwritten before the recomputation."""

    def __init__(self, key: Hashable, habits: Habits, copies: dict[Any, Any]) -> None:
        self.kept: dict[int, tuple[Tensor, bool]] = {}
        self._key, self._habits, self._copies = key, habits, copies
        self._versions: dict[int, tuple[Tensor, int, bool]] = {}

    def keep(self, slot: int, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            self.kept[slot] = tensor, False
            return
        kept, version = tensor.detach(), compat.version_counter(tensor)
        if is_copy := self._habits.is_overwritten.get((self._key, slot), True):
            original, copy = self._copies.get((id(tensor), version), (lambda: None, None))
            kept = copy if original() is tensor else kept.clone()  # blocks share masks
            self._copies[id(tensor), version] = weakref.ref(tensor), kept
        self.kept[slot] = kept, tensor.requires_grad
        self._versions[slot] = compat.version_probe(tensor), version, is_copy

    def learn(self) -> bool:
        """Notes which inputs the pass overwrote. Returns whether all those had been copied."""
        is_safe = True
        for slot, (probe, version, is_copy) in self._versions.items():
            changed = compat.version_counter(probe) != version
            known = self._habits.is_overwritten
            known[self._key, slot] = known.get((self._key, slot), False) or changed
            is_safe &= is_copy or not changed
        return is_safe

    def fresh(self) -> dict[int, Tensor]:
        """The inputs as they were, for a recomputation that may overwrite them again."""
        inputs = {}
        for slot, (tensor, requires_grad) in self.kept.items():
            if not isinstance(tensor, nn.Parameter):
                tensor = tensor.detach().requires_grad_(requires_grad)
                is_overwritten = self._habits.is_overwritten.get((self._key, slot), True)
                tensor = tensor.clone() if is_overwritten else tensor
            inputs[slot] = tensor
        return inputs


class Checkpoint:
    """Runs a block, and keeps only its inputs. The backward pass has the rest computed again.

    `parts` are the block's modules, whose buffers and attributes are then as they were before.
    `copies` is shared by the checkpoints of one pass. Call `close` when that pass ends.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[nn.Module],
        device: torch.device,
        habits: Habits,
        copies: dict[Any, Any],
        context: Context,
    ) -> None:
        self._name, self._habits, self._context = name, habits, context
        self._key = name, tuple(part.training for part in parts)
        self._inputs = _Inputs(self._key, habits, copies)
        self._tape = Tape(device, self._inputs.keep)
        self._saved: list[weakref.ref[_Saved]] = []
        self._versions: glue.TensorMap[int] = glue.TensorMap()  # of the tape's results
        self._is_open = True  # to the glue's operations
        self._attributes = Snapshot.of_modules(parts)
        self._state = _StateBefore(parts, habits.changes_weights.get(self._key, True))

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self, tensor)
        self._saved.append(weakref.ref(saved))
        return saved

    def _discarding(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `function`, and then drops what it saved. It may run a backward pass of its own."""
        first = len(self._saved)
        with saved_tensors_hooks(self._pack, _Saved.unpack):
            result = function(*args, **kwargs)
        for saved in (ref() for ref in self._saved[first:]):
            if saved is not None:
                saved.tensor = None
        return result

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._tape.begin(function, args, kwargs)
        self._tape.end(result := self._discarding(function, args, kwargs))
        with glue.outside_glue(TorchFunctionMode):
            self._note_versions(tensors_in(result))
            known = self._habits.changes_weights
            known[self._key] = self._state.end_pass() or known.get(self._key, False)
        return result

    def _note_versions(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._versions[tensor] = compat.version_counter(tensor)

    def _may_be_changed(self, name: str, operands: list[Tensor]) -> bool:
        """Whether a result may differ from what the tape makes, after a change in place that it
        lacks: a random one, one in TorchScript, or one through `data`."""
        known = ((t, version) for t in operands if (version := self._versions.get(t)) is not None)
        with glue.outside_glue(TorchFunctionMode):
            return any(name in _HIDES_WRITES or compat.version_counter(t) != v for t, v in known)

    def run_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a glue operation, as a part of this checkpoint if it builds on the block."""
        operands = glue.operands(args, kwargs)
        self._is_open = self._is_open and not self._may_be_changed(name, operands)
        if not (self._is_open and self._tape.continues_with(name, args, kwargs)):
            return func(*args, **kwargs)
        first, calls = len(self._saved), len(self._tape.calls)
        result = self._discarding(func, args, kwargs)
        self._tape.add_op(name, func, args, kwargs, result)
        if len(self._tape.calls) == calls:
            del self._saved[first:]
            return result
        with glue.outside_glue(TorchFunctionMode):
            # A write also changes the versions of views.
            changed = self._versions.items() if glue.written_by(name, args, kwargs) else ()
            self._note_versions([*glue.operands([result]), *(tensor for tensor, _ in changed)])
        return result

    def close(self) -> None:
        if not self._inputs.learn():
            raise ShoalError(
                f"An input of {self._name} was changed in place, which earlier passes did not do, "
                "so the block cannot be recomputed.\nTry checkpoint=never."
            )

    def recompute(self) -> None:
        waiting, matches = iter(self._saved), True

        def refill(tensor: Tensor) -> Tensor:
            nonlocal matches
            tensor, ref = tensor.detach(), next(waiting, None)
            if ref is not None and (saved := ref()) is not None:
                saved.tensor, matches = tensor, matches and saved.shape == tensor.shape
            matches &= ref is not None
            return tensor

        with (
            torch.enable_grad(),
            self._context(),
            self._attributes.restored(),
            self._state.restored(),
            saved_tensors_hooks(refill, lambda tensor: tensor),
        ):
            self._tape.play(self._inputs.fresh())
        if not matches or next(waiting, None) is not None:
            raise ShoalError(
                f"{self._name} computed something else when it was run again on the same input, as "
                "a block that fills a cache does.\nTurn that cache off, or try checkpoint=never."
            )


class LossInCheckpoint(glue.GlueMode):
    """Adds the glue's operations to `checkpoint`, while there is one."""

    checkpoint: Checkpoint | None = None

    def on_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if self.checkpoint is None:
            return func(*args, **kwargs)
        return self.checkpoint.run_op(name, func, args, kwargs)
