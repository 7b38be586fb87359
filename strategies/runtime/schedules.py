"""Pipeline schedules: the order of each rank's passes, for any number of micro-batches.

F is a forward pass, B a backward pass, and a dot the pipeline bubble. Zero bubble splits B into I,
the input gradient, which the previous stage is waiting for, and W, the weight gradient, which can
wait. On two ranks with three micro-batches:

    gpipe        F0 F1 F2 .  .  B2 B1 B0
                 .  F0 F1 F2 B2 B1 B0

    1f1b         F0 F1 .  B0 F2 B1 .  B2
                 .  F0 B0 F1 B1 F2 B2

    zero_bubble  F0 F1 .  I0 W0 F2 I1 W1 .  I2 W2
                 .  F0 I0 F1 I1 W0 .  F2 I2 W1 W2

The interleaved and zero-bubble orders are torch's. Its GPipe and 1F1B classes run their own loops
instead of an order, so those two are written here.
"""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

from torch import nn

from shoal.strategies import compat
from shoal.strategies.parallel.layout import Layout

_FROM_TORCH = {
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
}

_TORCH_LOGGER = logging.getLogger("torch.distributed.pipelining.schedules")


@contextmanager
def _quiet_schedules() -> Iterator[None]:
    """Silences torch's schedules, which warn of bubbles."""
    before, _TORCH_LOGGER.disabled = _TORCH_LOGGER.disabled, True
    try:
        yield
    finally:
        _TORCH_LOGGER.disabled = before


class Action(NamedTuple):
    """One pass of one stage over micro-batch number `chunk`, or one of its messages."""

    stage: int
    kind: str  # F, B, I or W; or SEND_F, RECV_F, SEND_B or RECV_B
    chunk: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.chunk}"

    @classmethod
    def parse(cls, text: str) -> "Action":
        stage, kind, chunk = re.split(r"(\D+)", text)
        return cls(int(stage), kind, int(chunk))


Order = tuple[tuple[Action, ...], ...]  # by rank


def _gpipe(rank: int, ranks: int, chunks: int) -> list[Action]:
    forward = [Action(rank, "F", chunk) for chunk in range(chunks)]
    return forward + [Action(rank, "B", chunk) for chunk in reversed(range(chunks))]


def _one_f_one_b(rank: int, ranks: int, chunks: int) -> list[Action]:
    warmup = ranks - 1 - rank
    slots = ((Action(rank, "F", i), Action(rank, "B", i - warmup)) for i in range(chunks + warmup))
    return [action for slot in slots for action in slot if 0 <= action.chunk < chunks]


def _from_torch(layout: Layout, chunks: int) -> list[list[Action]]:
    from torch.distributed import pipelining  # it is slow to import, and only a pipeline needs it

    # torch needs the micro-batches to form equal rounds. An order stays valid when whole
    # micro-batches are removed, so ask for the next count that it accepts, and drop the extra ones.
    padded = next(n for n in itertools.count(chunks) if n % max(1, n // layout.ranks) == 0)
    stages = [
        SimpleNamespace(
            num_stages=layout.stages, group_size=layout.ranks, group_rank=0, submod=nn.Module()
        )
        for _ in range(layout.stages_per_rank)
    ]
    with _quiet_schedules():
        order = getattr(pipelining, _FROM_TORCH[layout.schedule])(stages, padded).pipeline_order
    return [
        [
            Action(action.stage_index, action.computation_type.value, action.microbatch_index)
            for action in order[rank]
            if action is not None and action.microbatch_index < chunks
        ]
        for rank in range(layout.ranks)
    ]


@functools.lru_cache(maxsize=64)
def order_for(layout: Layout, chunks: int) -> Order:
    """Returns each rank's actions. `chunks` is the layout's own, or fewer for a short batch."""
    if layout.schedule in _FROM_TORCH:
        return tuple(map(tuple, _from_torch(layout, chunks)))
    build = {"gpipe": _gpipe, "1f1b": _one_f_one_b}[layout.schedule]
    return tuple(tuple(build(rank, layout.ranks, chunks)) for rank in range(layout.ranks))


def _receiving_ahead(actions: Iterable[Action]) -> tuple[Action, ...]:
    """Posts each receive a pass earlier, to overlap with it, where that overtakes no message."""
    moved: list[Action] = []
    for action in actions:
        overtakes = action.kind.startswith("RECV") and bool(moved) and "_" not in moved[-1].kind
        moved.insert(len(moved) - overtakes, action)
    return tuple(moved)


@functools.lru_cache(maxsize=64)
def with_messages(order: Order, training: bool) -> Order:
    """Adds the sends and receives, in an order that cannot deadlock even if each of them blocks."""
    if len(order) == 1:
        return (tuple(action for action in order[0] if training or action.kind == "F"),)
    rank_of = {action.stage: rank for rank, own in enumerate(order) for action in own}
    added = compat.add_sends_and_receives([list(map(str, own)) for own in order], rank_of)
    return tuple(
        _receiving_ahead(a for a in map(Action.parse, own) if training or a.kind.endswith("F"))
        for own in added
    )


def first_backward(order: Order, stage: int) -> int:
    """The micro-batch whose backward pass `stage` runs first."""
    return next(
        a.chunk for actions in order for a in actions if a.stage == stage and a.kind in "BI"
    )


@functools.lru_cache(maxsize=64)
def acknowledged_grads(order: Order, stage: int) -> dict[int, list[int]]:
    """Finds when `stage`'s gradient sends are known to be complete, so that they can be freed.

    Maps each micro-batch to those whose gradients the previous stage has received between sending
    its preceding activations and sending this one's.
    """
    taken: dict[int, list[int]] = {}
    since: list[int] = []
    for action in (action for actions in order for action in actions if action.stage == stage - 1):
        if action.kind == "F":
            taken[action.chunk], since = since, []
        elif action.kind != "W":
            since.append(action.chunk)
    return taken
