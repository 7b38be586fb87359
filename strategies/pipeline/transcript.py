"""A transcript: what a step did up to a cut, so that a later stage can get there without computing.

Every stage runs the user's whole step. A tensor is *derived* if it depends on a block, a weight or
a random draw, since only one stage can compute it. The transcript has an event for each call of a
block and each glue operation on a derived tensor, with the result's structure and shapes. All other
glue, such as masks made from the batch, simply runs again on each stage.

A block can also hand a tensor on by a side door. Three are followed: its modules' attributes, a
list or dict among its arguments, and forward hooks, which count as glue.
"""

from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.attributes import Contents, Snapshot, containers_of, is_unchanged
from shoal.strategies.containers import items_of
from shoal.strategies.errors import ShoalError
from shoal.strategies.messages import codec
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.parallel.stages.absent import Absent

Ref = tuple[int, int]  # the event that made a derived tensor, and which of its tensors it is
Address = tuple[Any, ...]  # of a container that a block may change

_LIKE = frozenset({"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"})
_NEW = frozenset({"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"})
_PLAIN = (int, float, str, tuple, type(None), torch.dtype)


class Slot(NamedTuple):
    """Stands for a derived tensor."""

    ref: Ref
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool


class Event(NamedTuple):
    kind: str  # "block", "hook" or "op"
    name: str
    written: tuple[int, ...]  # the arguments that it made derived, by changing them in place
    result: Slot | bytes
    changes: tuple[bytes, ...] = ()  # each an address, and what the block did to that container


def decode(encoded: Slot | bytes, resolve: Callable[[Slot | int], Any]) -> Any:
    """Rebuilds a result or a change. `resolve` gives the object for each stand-in."""
    return resolve(encoded) if isinstance(encoded, Slot) else codec.loads(encoded, resolve)


def arguments_of(args: Any, kwargs: Any) -> list[Any]:
    """Everything that a call is given, at any depth, whose identity may matter."""
    found = []
    for item in (*args, *kwargs.values()):
        if isinstance(item, Tensor):
            found.append(item)
        elif item is not None:
            found += [] if isinstance(item, _PLAIN) else [item]
            found += arguments_of(items_of(item), {})
    return found


def _among(arguments: list[Any]) -> dict[Address, Any]:
    items = ((i, x) for i, x in enumerate(arguments) if not isinstance(x, Tensor))
    return {(i,): x for i, x in items if isinstance(x, list | MutableMapping)}


def containers_near(parts: list[nn.Module], arguments: list[Any]) -> dict[Address, Any]:
    """The containers that a block of these modules, given these arguments, may leave things in."""
    found = _among(arguments)
    for i, part in enumerate(parts):
        found[i, None] = vars(part)
        found |= {(i, name): container for name, container in containers_of(part)}
    return found


class Surroundings:
    """A block's `containers_near`, as they are before a call. One that leaves them as they are, as
    most do, lets its next call use the same."""

    def __init__(self, parts: list[nn.Module], arguments: list[Any]) -> None:
        self.containers = containers_near(parts, arguments)
        self.before = Snapshot(self.containers.values())
        self.contents = Contents(self.containers.values())
        self.hooks = list(map(compat.forward_hooks_table, parts))


def _change(container: Any, before: Any) -> tuple[Any, Any]:
    """What was removed from a container, as keys or as a count from the end, and what was added."""
    if isinstance(container, Mapping):
        added = {k: v for k, v in container.items() if k not in before or before[k] is not v}
        return [key for key in before if key not in container], added
    same = (i for i, (a, b) in enumerate(zip(container, before, strict=False)) if a is not b)
    kept = next(same, min(len(container), len(before)))
    return len(before) - kept, container[kept:]


class Transcriber(glue.GlueMode):
    """Writes the transcript of a pass. `buffers` has the ids of the module's buffers."""

    stage = 0

    def __init__(self, blocks: Blocks, buffers: Container[int]) -> None:
        super().__init__()
        self.blocks = blocks
        self.events: list[Event] = []
        self.refs: glue.TensorMap[Ref] = glue.TensorMap()
        self.lists: list[Snapshot] = []  # of those that blocks have changed, as they were before
        self._buffers = buffers
        self._surroundings: dict[nn.Module, Surroundings] = {}
        self._born = 0  # tensors, in the event that is being written

    @property
    def has_called_block(self) -> bool:
        return any(event.kind == "block" for event in self.events)

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers

    def is_derived(self, tensor: Tensor) -> bool:
        return self.refs.get(tensor) is not None or self.is_weight(tensor)

    def read_by(self, name: str, args: Any, kwargs: Any) -> list[Tensor]:
        """The operands that must be real. A placeholder has a shape, but an absent weight not."""
        if name in glue.READS_TYPE:
            return []
        if name in glue.READS_SHAPE or name in _LIKE:
            return list(filter(self.is_weight, glue.operands(args, kwargs)))
        if name in ("to", "type_as"):
            return glue.operands(args[:1])
        if name in ("expand_as", "view_as", "reshape_as"):
            return [args[0], *filter(self.is_weight, glue.operands(args[1:], kwargs))]
        return glue.operands(args[1:] if name in _NEW else args, kwargs)

    def on_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        read = self.read_by(name, args, kwargs)
        is_update = (
            len(read) == 1 and isinstance(read[0], nn.Parameter) and not glue.is_random(name)
        )
        if is_update and glue.written_by(name, args, kwargs) and not self.has_called_block:
            # Every stage comes by here, and so can change the weights that it holds.
            return read[0] if isinstance(read[0], Absent) else func(*args, **kwargs)
        if any(map(self.is_derived, read)) or glue.is_random(name):
            return self.on_derived_op(name, func, args, kwargs, read)
        return func(*args, **kwargs)

    def on_derived_op(
        self, name: str, func: Any, args: Any, kwargs: Any, read: list[Tensor]
    ) -> Any:
        result, operands = func(*args, **kwargs), glue.operands(args, kwargs)
        changed = set(map(id, glue.written_by(name, args, kwargs)))
        written = [i for i, tensor in enumerate(operands) if id(tensor) in changed]
        self._add_event("op", name, result, operands, written)
        return result

    def skip_layers(self, input: Any) -> tuple[int, Any]:
        return 0, input

    def on_block(self, block: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._transcribe(block, run, args, kwargs, arguments_of(args, kwargs))

    def _transcribe(
        self, block: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any, arguments: Any
    ) -> Any:
        version = compat.version_counter
        tensors = [(i, t, version(t)) for i, t in enumerate(arguments) if isinstance(t, Tensor)]
        is_given_one = len(tensors) < len(arguments) and bool(_among(arguments))
        near = self._surroundings.pop(block, None)
        if near is None or is_given_one or not near.contents.are_unchanged():
            near = Surroundings(self.blocks.parts[block], arguments)
        if any(near.hooks):
            with self._hooks_as_glue(block, arguments):
                output = run(*args, **kwargs)
        else:
            output = run(*args, **kwargs)
        changes = {}
        if not near.contents.are_unchanged():
            changes = self._changes_in(near)
        elif not is_given_one:
            self._surroundings[block] = near
        written = [i for i, tensor, before in tensors if version(tensor) != before]
        self._add_event("block", self.blocks.name_of(block), output, arguments, written, changes)
        return output

    def _changes_in(self, near: Surroundings) -> dict[Address, Any]:
        changes = {}
        for address, (container, copy) in zip(near.containers, near.before.copies, strict=True):
            if not is_unchanged(container, copy):
                changes[address] = _change(container, copy)
                if isinstance(container, list) and address[1:]:
                    self.lists.append(near.before.only(container))
        return changes

    @contextmanager
    def _hooks_as_glue(self, block: nn.Module, arguments: list[Any]) -> Iterator[None]:
        def enter(index: int, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            name = self.blocks.name_of(block)
            self._add_event("hook", name, (index, args, kwargs, output), arguments, [])
            self.__enter__()

        handles = []
        for index, part in enumerate(self.blocks.parts[block]):
            if compat.has_forward_hooks(part):
                first = partial(enter, index)
                handles.append(part.register_forward_hook(first, prepend=True, with_kwargs=True))
                handles.append(part.register_forward_hook(lambda *_: self.__exit__(*[None] * 3)))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def new_ref(self, tensor: Tensor) -> Ref:
        ref = self.refs[tensor] = len(self.events), self._born
        self._born += 1
        return ref

    def adopt(self, arguments: list[Any], written: Any) -> list[Tensor]:
        """Starts an event. Makes the written tensors derived, and what they are views of."""
        self._born, adopted = 0, []
        for argument in (arguments[i] for i in written):
            if not self.is_derived(argument):
                for tensor in (argument, compat.base_of(argument)):
                    if tensor is not None and not self.is_derived(tensor):
                        self.new_ref(tensor)
                        adopted.append(tensor)
        return adopted

    def _add_event(
        self,
        kind: str,
        name: str,
        result: Any,
        arguments: list[Any],
        written: list[int],
        changes: Mapping[Address, Any] | None = None,
    ) -> None:
        self.adopt(arguments, written)
        places = {id(item): i for i, item in enumerate(arguments)}
        try:
            encoded = self._encode(result, places)
        except codec.Unsendable as error:
            encoded = codec.dumps(None)
            self.cannot_cross(f"{name} gives what cannot be sent to a stage ({error.what})")
        kept = []
        for change in (changes or {}).items():
            try:
                kept.append(self._as_bytes(change, places))
            except codec.Unsendable:
                continue  # the scout finds any tensor in it that is used later
        self.events.append(Event(kind, name, tuple(written), encoded, tuple(kept)))

    def cannot_cross(self, reason: str) -> None:
        raise ShoalError(f"{reason}.\nTry strategy=ddp, or other blocks.")

    def _stand_in(self, item: Any, places: dict[int, int]) -> Slot | int | None:
        """What stands for `item` in an event: a slot, its place among the arguments, or itself."""
        if not isinstance(item, Tensor):
            return places.get(id(item))
        if (ref := self.refs.get(item)) is None and id(item) in places:
            return places[id(item)]
        return Slot(ref or self.new_ref(item), tuple(item.shape), item.dtype, item.is_cpu)

    def _encode(self, value: Any, places: dict[int, int]) -> Slot | bytes:
        if isinstance(value, Tensor) and isinstance(slot := self._stand_in(value, places), Slot):
            return slot
        return self._as_bytes(value, places)

    def _as_bytes(self, value: Any, places: dict[int, int]) -> bytes:
        return codec.dumps(value, partial(self._stand_in, places=places))
