"""Keeps the ranks in step. Before any message, they compare what each is about to compute.

All ranks run the same Python, so as a rule they agree, and that costs one small message. One rank
may also want a value for itself, as in `if self.global_rank == 0: print(loss.item())`. The others
then compute it with that rank, and wait. Steps that truly differ are an error, and never a hang.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.nodes import Graph, Value, nodes_for
from shoal.strategies.messages.meeting import meet
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.seeds import host_checksum


class Purpose(IntEnum):
    """If ranks differ, the first of these is served first."""

    READ = 1  # the step wants numbers
    FORCE = 2  # it wants tensors to go on with
    TRIAL = 3
    END = 4


class Request(NamedTuple):
    purpose: int
    subject: int  # a hash of what else must be the same, such as the loss
    wanted: list[int]
    optional: list[int]
    known: list[int]
    cause: str


class Agreed(NamedTuple):
    """`wanted` is to be computed by all. If `is_alone`, only this rank has asked for it."""

    wanted: list[Value]
    optional: Container[int]  # by their keys
    is_alone: bool = False


def check_same_batches(checksums: Sequence[float], first: int = 0) -> None:
    """Raises unless the batch checksums of ranks `first`, `first + 1`, ... are all equal."""
    if len(set(checksums)) > 1:
        other = next(rank for rank, value in enumerate(checksums) if value != checksums[0])
        raise ShoalError(
            f"Ranks {first} and {first + other} read different batches, but each is to take its "
            "part of the same one.\nCall lightning.seed_everything(0) before making the data, seed "
            "any generator of your own, and do not use a DistributedSampler."
        )


def _differ(requests: Sequence[Request]) -> ShoalError:
    rank, other = next((i, r) for i, r in enumerate(requests) if r[:3] != requests[0][:3])
    first = requests[0].cause
    place = (
        f"{first} by other operations" if other.cause == first else f"{other.cause} and to {first}"
    )
    return ShoalError(
        f"The step does something else on rank {rank} than on rank 0: they have come to {place}.\n"
        "Every rank runs it on the whole batch, so let it call the same blocks, with the same "
        "hooks, and return the same loss on all of them."
    )


class Agreement:
    """`checksums` are of the global batch, and of the contents of this rank's part.

    `serve` computes some values for another rank.
    """

    def __init__(
        self,
        mesh: Mesh,
        graph: Graph,
        checksums: tuple[int, int],
        serve: Callable[[list[Value]], object],
    ) -> None:
        self._mesh, self._graph, self._checksums = mesh, graph, checksums
        self._serve = serve
        self._random_state = host_checksum() if mesh.world_size > 1 else 0
        # Flags, which spread to all the ranks.
        self.wants_to_stop = self.has_hooks = self.uses_gradients = False

    def close(self) -> None:
        del self._serve, self._graph

    def _draws(self) -> int:
        """A checksum of the random state, if the step has drawn from it."""
        return 0 if (now := host_checksum()) == self._random_state else now

    def _is_same(self, key: int, is_end: bool) -> bool:
        flags = self.wants_to_stop, self.has_hooks, self.uses_gradients
        own = [key % 2**50, *self._checksums, self._draws() if is_end else -1, *flags]
        rows = meet(self._mesh.host, "a step", own)
        keys, batches, contents, draws, *set_by = zip(*rows, strict=True)
        check_same_batches(batches)
        for first in range(0, self._mesh.world_size, size := self._mesh.per_replica):
            check_same_batches(contents[first : first + size], first)
        self.wants_to_stop, self.has_hooks, self.uses_gradients = map(any, set_by)
        if min(draws) >= 0 and len(set(draws)) > 1:
            raise ShoalError(
                "The step draws random numbers, and the ranks' generators are not in the same "
                "state.\nCall lightning.seed_everything(0) on every rank, and give code that runs "
                "on one rank alone a generator of its own."
            )
        return len(set(keys)) == 1

    def agree(
        self,
        purpose: Purpose,
        cause: str,
        wanted: Sequence[Value] = (),
        optional: Iterable[Value] = (),
        subject: int = 0,
    ) -> Agreed:
        keys, others = [value.key for value in wanted], [value.key for value in optional]
        key = hash((int(purpose), subject, *keys, 0, *others))
        while self._mesh.world_size > 1 and not self._is_same(key, purpose is Purpose.END):
            own = Request(int(purpose), subject, keys, others, list(self._graph.by_key), cause)
            requests = self._mesh.gather_objects(own)
            if all(request[:3] == own[:3] for request in requests):
                return Agreed(
                    list(wanted), set(others).intersection(*(r.optional for r in requests))
                )
            first = min(request.purpose for request in requests)
            if first > Purpose.FORCE and (
                first != Purpose.END or len({r.subject for r in requests}) > 1
            ):
                raise _differ(requests)
            common = set(own.known).intersection(*(request.known for request in requests))
            shared = self._shared(wanted if purpose == first else (), common, requests)
            if first == Purpose.END:
                return Agreed(shared, ())
            if purpose == first:
                return Agreed(shared, (), is_alone=True)
            self._serve(shared)
        return Agreed(list(wanted), set(others))

    def _shared(
        self, wanted: Sequence[Value], common: set[int], requests: list[Request]
    ) -> list[Value]:
        """The values that all ranks know, from which each can compute what it wants by itself."""

        def is_known(value: Value) -> bool:
            return value.real is not None or value.key in common

        nodes = nodes_for(wanted, is_known)
        inputs = [*wanted, *(value for node in nodes for value in node.inputs)]
        inputs = [value for value in inputs if value.real is None and value.node not in nodes]
        is_own = any(node.is_costly for node in nodes) or not all(map(is_known, inputs))
        by_rank = self._mesh.gather_objects(None if is_own else [value.key for value in inputs])
        if None in by_rank:
            raise _differ(requests)
        own = {value.key: value for value in inputs}
        keys = dict.fromkeys(key for each in by_rank for key in each)
        return [own.get(key) or self._graph.by_key[key] for key in keys]
