"""What one rank sends, receives and adds up, to reduce one slice of a bucket.

    1. inside a machine    every rank -> the owner of each part     the owner adds them up
    2. across machines     each owner -> the server of each shard   the server adds them up
    3. across machines     each server -> the owners
    4. inside a machine    each owner -> every rank

Each machine cuts the slice into a part for each of its servers, and the job cuts it into a shard
for each of all the servers. The two variants differ only in who is a server: a machine's first
rank, or all its ranks. Machines of different sizes just cut at different places.

Only one rank adds up any value, in a fixed order, so every rank ends with the same bits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.strategies.step.batches import even_ranges

PHASES = 4

Messages = list[tuple[int, Tensor]]  # a peer, and what goes to it or comes from it


class Phase(NamedTuple):
    sends: Messages
    receives: Messages
    finish: Callable[[], None] = lambda: None  # once the receives have arrived


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _view(tensor: Tensor, span: range, origin: int = 0) -> Tensor:
    return tensor[span.start - origin : span.stop - origin]


class Route:
    """For slices of `size` values. A rank's spans are empty where it has no such role."""

    def __init__(
        self, machines: Sequence[Sequence[int]], per_device: bool, rank: int, size: int
    ) -> None:
        servers = [machine if per_device else machine[:1] for machine in machines]
        parts = {
            owner: part
            for owners in servers
            for owner, part in zip(owners, even_ranges(range(size), len(owners)), strict=True)
        }
        # A part's shards lie on all the machines, so that each rank's link carries as much.
        places = sorted((i / len(own), r) for own in servers for i, r in enumerate(own))
        ranked = [server for _, server in places]
        shards = dict(zip(ranked, even_ranges(range(size), len(ranked)), strict=True))

        self._rank = rank
        self._crosses = len(machines) > 1
        self._neighbours = [r for own in machines if rank in own for r in own if r != rank]
        self._part, self._shard = parts.get(rank, range(0)), shards.get(rank, range(0))
        self._other_parts = {r: parts[r] for r in self._neighbours if parts.get(r)}
        self._served_by = {r: s for r, span in shards.items() if (s := _overlap(span, self._part))}
        self._serves = {r: s for r, span in parts.items() if (s := _overlap(span, self._shard))}

    def phases(self, data: Tensor, scale: float, wire_dtype: torch.dtype | None) -> list[Phase]:
        """They turn `data` into `scale` times its sum over the ranks.

        Receives may be posted at once, even those into `data`: nothing is sent back to a place
        before what was there has arrived.
        """
        part = _view(data, self._part)
        helpers = self._neighbours if self._part else []
        inbox = [(rank, torch.empty_like(part)) for rank in helpers]
        others = [(owner, _view(data, span)) for owner, span in self._other_parts.items()]
        dtype = wire_dtype if wire_dtype and self._crosses else data.dtype
        wire = part if dtype == data.dtype else torch.empty_like(part, dtype=dtype)

        def add_machine() -> None:
            part.mul_(scale)  # before the sum, which could overflow in half precision
            for _, values in inbox:
                part.add_(values, alpha=scale)
            if wire is not part:
                wire.copy_(part)

        def unpack() -> None:
            if wire is not part:
                part.copy_(wire)

        across = self._across(wire, data.dtype) if self._crosses else [Phase([], [])] * 2
        return [
            Phase(others, inbox, add_machine),
            across[0],
            across[1]._replace(finish=unpack),
            Phase([(rank, part) for rank in helpers], others),
        ]

    def _across(self, wire: Tensor, dtype: torch.dtype) -> list[Phase]:
        origin = self._part.start
        pieces = {server: _view(wire, span, origin) for server, span in self._served_by.items()}
        own = pieces.pop(self._rank, None)
        inbox = {r: wire.new_empty(len(s)) for r, s in self._serves.items() if r != self._rank}
        result = wire.new_empty(len(self._shard))
        replies = {r: _view(result, span, self._shard.start) for r, span in self._serves.items()}
        own_reply = replies.pop(self._rank, None)

        def add_machines() -> None:
            total = result.zero_() if dtype == wire.dtype else torch.zeros_like(result, dtype=dtype)
            for owner, span in self._serves.items():
                values = own if owner == self._rank else inbox[owner]
                assert values is not None
                _view(total, span, self._shard.start).add_(values)
            if total is not result:
                result.copy_(total)
            if own is not None and own_reply is not None:
                own.copy_(own_reply)

        return [
            Phase(list(pieces.items()), list(inbox.items()), add_machines),
            Phase(list(replies.items()), list(pieces.items())),
        ]
