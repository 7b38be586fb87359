"""Writes in place. Recorded nodes run later, and must still see what was there before.

A write that cannot be recorded happens at once, on real tensors. Before it, each node that has
read the same memory gets a copy. A lazy tensor with views is forced, and its views are made again
as real ones. A weight that this rank may not hold is forced too, and stored afterwards.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.host import Host
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.nodes import Graph, Node, Value, evaluate, nodes_for
from shoal.strategies.graph.overwritten import follow
from shoal.strategies.rules.placements import Piece


def _storages_for(values: list[Value]) -> set[int]:
    """Of the weights and buffers that the values are yet to be computed from."""
    nodes = nodes_for(values, lambda value: value.is_source)
    inputs = (*values, *(value for node in nodes for value in node.inputs))
    tensors = [value.weight for value in inputs if value.weight is not None and value.real is None]
    tensors += [place[2] for node in nodes if node.call for place in node.call.state.tensors]
    return set(map(compat.storage_id, tensors))


class Writes:
    """`weights` has the current value of each weight that the glue has used."""

    def __init__(self, graph: Graph, host: Host, force: Callable[..., list[Tensor]]) -> None:
        self._graph, self._host, self._force = graph, host, force
        self.weights: dict[tuple[int, bool], Value] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # a weight and its copy, by storage
        self._readers: dict[int, list[tuple[Any, Any]]] = defaultdict(list)  # nodes, by storage
        self._listed = 0  # the nodes that `_readers` covers

    def make_real(self, lazy: Lazy) -> None:
        """Binds a lazy tensor and its aliases to real tensors that share memory as they do."""
        members, root = lazy.aliases.alive(), lazy.aliases.root
        root = root if members[1:] or root.weight is not None else lazy.value
        [real] = self._force([root])
        if root.weight is not None:
            self._copies[compat.storage_id(real)] = root.weight, real
        whole = Piece.whole(self._graph.samples)
        with torch.enable_grad():
            views = evaluate([each.value for each in members], whole, {root: real}.get)
        for member in members:
            member.bind(self._graph.source(views[member.value]))

    def note_numpy(self, lazy: Lazy) -> None:
        """NumPy has the forced tensor's memory, which the tensor's lazy aliases do not share."""
        real = lazy.value.real
        if real is not None and real.is_cpu and lazy.aliases.alive()[1:]:
            lazy.aliases.in_numpy = real.detach(), real.detach().clone()

    def check_numpy(self, lazy: Lazy) -> None:
        assert lazy.aliases.in_numpy is not None
        if not torch.allclose(*lazy.aliases.in_numpy, rtol=0, atol=0, equal_nan=True):
            raise ShoalError(
                "The step has written to a tensor through NumPy, and goes on to use the tensor.\n"
                "Write to the tensor itself, or to a copy of the array."
            )

    @contextmanager
    def writing(
        self, written: list[Tensor], live: list[Value] | None = None, is_in_place: bool = False
    ) -> Iterator[None]:
        """Wraps an operation that changes these real tensors.

        `is_in_place` says that the step's code writes to their memory, and gives them no other.
        An optimizer changes too much to copy it all. So given the `live` values, only what those
        are yet to be computed from is copied. Any other node that has read the tensors expires.
        """
        needed = None if live is None else _storages_for(live)
        storages = set(map(compat.storage_id, written))
        copied = [each for storage in storages for each in self._keep_for_nodes(storage)]
        versions = [compat.version_counter(real) for _, real, _ in copied]
        for tensor in written:
            is_needed = needed is None or compat.storage_id(tensor) in needed
            self.keep_state(tensor, is_needed, is_in_place)
        yield
        for (value, real, lazy), version in zip(copied, versions, strict=True):
            if lazy is not None:
                lazy.bind(self._graph.source(real))
            is_unseen = value.weight is not None or version == compat.version_counter(real)
            if is_in_place and is_unseen and self._note_write(self._reading(value)):
                follow(value.real, real)  # type: ignore[arg-type]
        for weight, copy in filter(None, map(self._copies.get, storages)):
            self.store(weight, copy, is_in_place)

    def store(self, weight: Tensor, values: Tensor, is_in_place: bool = False) -> None:
        self.keep_state(weight, is_in_place=is_in_place)
        self._host.store(weight, values.detach())

    def _reading(self, value: Value) -> list[Node]:
        """The nodes that read the value, or a view of it."""
        views, found = {value}, []
        for node in self._graph.nodes:
            if not views.isdisjoint(node.inputs):
                found.append(node)
                views.update(node.outputs if node.is_view or node.name == "cut" else ())
        return found

    def _note_write(self, readers: list[Node]) -> bool:
        """Returns whether any of them has a backward pass."""
        saving = [node for node in readers if any(value.requires_grad for value in node.outputs)]
        for node in saving:
            node.later_writes += 1
        return bool(saving)

    def _keep_for_nodes(self, storage: int) -> Iterator[tuple[Value, Tensor, Lazy | None]]:
        """Yields each value that gets a copy, its tensor, and any lazy one to bind to that."""
        for value in self._graph.by_storage.pop(storage, ()):
            real = value.real
            lazy: Any = value.lazy and value.lazy()
            is_bound = type(lazy) is Lazy and lazy.value is value
            assert real is not None
            if value.weight is not None:
                self._copies[storage] = value.weight, real
            elif is_bound and (lazy.aliases.alive()[1:] or lazy.aliases.root.weight is not None):
                raise ShoalError(
                    "The step reads the values of a view, and then writes to a view of that.\n"
                    "Write to a clone, or do the write first."
                )
            if value.version is None:  # no node has read it
                self._graph.resolve(value, real)
                continue
            with torch.enable_grad():
                self._graph.resolve(value, real.clone())
            yield value, real, lazy if is_bound else None

    def keep_state(self, tensor: Tensor, is_needed: bool = True, is_in_place: bool = False) -> None:
        """Gives the old contents of a weight or buffer to the recorded calls that use it."""
        for node in self._graph.nodes[self._listed :]:
            for place in node.call.state.tensors if node.call else ():
                self._readers[compat.storage_id(place[2])].append((node, place))
        self._listed, storage = len(self._graph.nodes), compat.storage_id(tensor)
        before: dict[int, Tensor | None] = {}

        def copy_of(own: Tensor) -> Tensor | None:
            if id(own) not in before:
                before[id(own)] = self._host.copy_of(own)
            return before[id(own)]

        readers = []
        for node, (table, name, own) in self._readers.pop(storage, ()):
            readers.append(node)
            node.call.has_expired |= not is_needed
            node.head = None  # a fused loss would make its logits from the new weight
            if is_needed and (copy := copy_of(own)) is not None:
                node.call.replaced.append((table, name, copy))
        for key, value in list(self.weights.items()):
            if value.weight is not None and compat.storage_id(value.weight) == storage:
                is_read, value.has_expired = value.version is not None, not is_needed
                value.weight_before = copy_of(value.weight) if is_read and is_needed else None
                readers += self._reading(value) if is_read and is_in_place else []
                del self.weights[key]
        if is_in_place and self._note_write(readers):
            for copy in (copy for copy in before.values() if copy is not None):
                follow(copy, torch.empty(0))  # `as_before` will have the weight as a pass uses it
