"""Keeps the ranks' collectives in one order, although their passes may need different ones.

One rank may skip a block, send its samples to another expert, or have no samples. If each simply
started what it needs, they would hang, or take one block's weights for another's. So all follow a
plan: the collectives that any of them needed in the last such pass. A rank joins those that come
before the one that it needs, with zeros for gradients that it lacks. If the rest of the plan does
not have that one, or its pass is over, it finishes the plan and votes. All that has a vote is done,
until none has. A pass that keeps to the plan costs one vote, between the hosts.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.parallel.sharding.buckets import Bucket
from shoal.strategies.spans import Recorder


class Collective(NamedTuple):
    bucket: Bucket
    gathers: bool  # or else it reduces


class CollectiveOrder:
    """Every rank must `begin` and `end` each pass. `host_group` has them all, over gloo."""

    def __init__(self, buckets: Sequence[Bucket], host_group: Any, recorder: Recorder) -> None:
        self._all = [Collective(bucket, gathers) for gathers in (False, True) for bucket in buckets]
        self._host_group, self._recorder = host_group, recorder
        self._plans: dict[Hashable, list[Collective]] = {}
        self._prefetched: Callable[[], list[Tensor]] | None = None  # the plan's next all-gather
        self._reducing: Callable[[], None] | None = None

    def begin(self, kind: Hashable, flags: bytearray) -> None:
        """Passes of a `kind` share a plan. At the end, `flags` has what any rank has set in it."""
        self._kind, self._flags = kind, flags
        self._plan, self._done = self._plans.get(kind, []), 0
        self._needed, self._unplanned = bytearray(len(self._plan)), list[Collective]()

    def run(self, wanted: Collective) -> list[Tensor]:
        """Returns the whole weights, for an all-gather. A reduction is only started."""
        try:
            place = self._plan.index(wanted, self._done)
        except ValueError:
            self._follow(len(self._plan))
            return self._vote(wanted)
        self._needed[place] = True
        self._follow(place)
        return self._advance()

    def end(self) -> None:
        self._follow(len(self._plan))
        while True:
            before = len(self._unplanned)
            self._vote(None)
            if len(self._unplanned) == before:
                break
        self._finish_reducing()
        needed = (
            each for each, is_needed in zip(self._plan, self._needed, strict=True) if is_needed
        )
        self._plans[self._kind] = [*needed, *self._unplanned]

    def _follow(self, stop: int) -> None:
        while self._done < stop:
            self._advance()

    def _advance(self) -> list[Tensor]:
        collective, self._done = self._plan[self._done], self._done + 1
        weights = self._perform(collective)
        if collective.gathers:
            following = next((each for each in self._plan[self._done :] if each.gathers), None)
            self._prefetched = following.bucket.start_gather() if following else None
        return weights

    def _vote(self, wanted: Collective | None) -> list[Tensor]:
        own = bytearray(each == wanted for each in self._all) + self._needed + self._flags
        with self._recorder.span("weight exchange"):
            ballot = torch.frombuffer(own, dtype=torch.uint8)
            dist.all_reduce(ballot, dist.ReduceOp.MAX, self._host_group)
        votes, start = own[: len(self._all)], len(self._all) + len(self._needed)
        self._needed, self._flags[:], weights = own[len(votes) : start], own[start:], []
        for collective in (each for each, vote in zip(self._all, votes, strict=True) if vote):
            self._unplanned.append(collective)
            if collective == wanted:
                weights = self._perform(collective)
            else:
                self._perform(collective)
        return weights

    def _perform(self, collective: Collective) -> list[Tensor]:
        if collective.gathers:
            with self._recorder.span("weight exchange"):
                wait, self._prefetched = self._prefetched or collective.bucket.start_gather(), None
                return wait()
        self._finish_reducing()
        with self._recorder.span("gradient exchange"):
            self._reducing = collective.bucket.start_reduce()
        return []

    def _finish_reducing(self) -> None:
        if self._reducing is not None:
            with self._recorder.span("gradient exchange"):
                self._reducing()
            self._reducing = None
