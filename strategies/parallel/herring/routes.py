"""What one rank sends, receives and adds up, to reduce one slice of a bucket.

    1. inside a machine    every rank -> the owner of each part     the owner adds them up
    2. across machines     each owner -> the server of each shard   the server adds them up
    3. across machines     each server -> the owners
    4. inside a machine    each owner -> every rank

The slice is split in two ways. Each machine splits it into parts, one for each of its owners: its
first rank, or every rank. The job splits it into shards, one for each server. The servers are those
owners, or else dedicated ranks that have no values of their own. Machines of different sizes just
have different part boundaries.

Only one rank adds up any value, in a fixed order, so every rank ends with the same bits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.strategies.data.batches import even_ranges

PHASES = 4
CACHED_ROUTES = 1024  # sizes of slices, whose routes a rank keeps

Messages = list[tuple[int, Tensor]]  # a peer, and what goes to it or comes from it


class Phase(NamedTuple):
    """The messages of one of the four phases, and the computation that follows them."""

    sends: Messages
    receives: Messages
    finish: Callable[[], None] = lambda: None  # once the receives have arrived


def slice_spans(size: int, count: int) -> Sequence[range]:
    """Cuts `size` values into `count` equal slices, or fewer if there are too few values."""
    return even_ranges(range(size), max(1, min(count, size)))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _view(tensor: Tensor, span: range, origin: int = 0) -> Tensor:
    return tensor[span.start - origin : span.stop - origin]


class Route:
    """One rank's messages for reducing a slice of `size` values.

    Its part is an empty range if it is no owner, and its shard if it is no server.
    """

    def __init__(
        self,
        machines: Sequence[Sequence[int]],
        per_device: bool,
        rank: int,
        size: int,
        dedicated: Sequence[int] = (),
    ) -> None:
        owners = [machine if per_device else machine[:1] for machine in machines]
        parts = {
            owner: part
            for own in owners
            for owner, part in zip(own, even_ranges(range(size), len(own)), strict=True)
        }
        # A part's shards lie on all the machines, so that all ranks' links carry the same load.
        interleaved = sorted((i / len(own), r) for own in owners for i, r in enumerate(own))
        ranked = dedicated or [server for _, server in interleaved]
        shards = dict(zip(ranked, even_ranges(range(size), len(ranked)), strict=True))

        self._rank = rank
        self._neighbours = [r for own in machines if rank in own for r in own if r != rank]
        self._part, self._shard = parts.get(rank, range(0)), shards.get(rank, range(0))
        self._other_parts = {r: parts[r] for r in self._neighbours if parts.get(r)}
        self._served_by = {r: s for r, span in shards.items() if (s := _overlap(span, self._part))}
        self._serves = {r: s for r, span in parts.items() if (s := _overlap(span, self._shard))}

    def phases(
        self, data: Tensor, scale: float, wire_dtype: torch.dtype | None, via_host: bool = False
    ) -> list[Phase]:
        """Returns the four phases that turn `data` into `scale` times its sum over the ranks.

        All receives may be posted at once, even those into `data`: no result is sent back to a
        range before that range's own values have been delivered.

        With `via_host`, phases 2 and 3 use a copy in the host's memory. A GPU makes it after
        phase 1, and the caller must wait for that.
        """
        part = _view(data, self._part)
        local_peers = self._neighbours if self._part else []
        inbox = [(rank, torch.empty_like(part)) for rank in local_peers]
        others = [(owner, _view(data, span)) for owner, span in self._other_parts.items()]
        payload, dtype = part, wire_dtype or data.dtype
        if via_host:
            payload = torch.empty(len(part), dtype=dtype, device="cpu", pin_memory=data.is_cuda)
        elif dtype != data.dtype:
            payload = torch.empty_like(part, dtype=dtype)

        def add_machine() -> None:
            part.mul_(scale)  # before the sum, which could overflow in half precision
            for _, values in inbox:
                part.add_(values, alpha=scale)
            if payload is not part:
                payload.copy_(part, non_blocking=data.is_cuda)

        def unpack() -> None:
            if payload is not part:
                part.copy_(payload, non_blocking=data.is_cuda)

        across = self._across(payload, data.dtype)
        return [
            Phase(others, inbox, add_machine),
            across[0],
            across[1]._replace(finish=unpack),
            Phase([(rank, part) for rank in local_peers], others),
        ]

    def _across(self, payload: Tensor, dtype: torch.dtype) -> list[Phase]:
        """Returns phases 2 and 3, between machines. The servers sum in `dtype`."""
        origin = self._part.start
        pieces = {server: _view(payload, span, origin) for server, span in self._served_by.items()}
        own = pieces.pop(self._rank, None)
        inbox = {r: payload.new_empty(len(s)) for r, s in self._serves.items() if r != self._rank}
        result = payload.new_empty(len(self._shard))
        replies = {r: _view(result, span, self._shard.start) for r, span in self._serves.items()}
        own_reply = replies.pop(self._rank, None)

        def add_machines() -> None:
            total = (
                result.zero_() if dtype == payload.dtype else torch.zeros_like(result, dtype=dtype)
            )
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
