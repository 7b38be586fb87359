"""The order of each rank's work, which needs no process group."""

import itertools
from collections import deque

import pytest
from cases import SCHEDULES, layout
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.strategies.profiling.balance import Cost, simulate
from shoal.strategies.runtime.schedules import Action, order_for, with_messages


@pytest.mark.parametrize(
    ("schedule", "timeline"),
    [
        ("gpipe", ["F0 F1 F2 B2 B1 B0", "F0 F1 F2 B2 B1 B0"]),
        ("1f1b", ["F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2"]),
        ("zero_bubble", ["F0 F1 I0 W0 F2 I1 W1 I2 W2", "F0 I0 F1 I1 W0 F2 I2 W1 W2"]),
    ],
)
def test_orders_are_as_drawn(schedule, timeline):
    order = order_for(layout(schedule=schedule), 3)
    assert [" ".join(f"{w.kind}{w.chunk}" for w in works) for works in order] == timeline


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(SCHEDULES), st.integers(1, 8), st.integers(1, 24))
def test_any_order_does_all_its_work_once_and_finishes(schedule, ranks, chunks):
    planned = layout(schedule=schedule, world_size=ranks, layers=16)
    order = order_for(planned, chunks)
    every = list(itertools.product(range(planned.stages), range(chunks)))
    for kinds in ("F", "BI", "BW"):
        done = [(w.stage, w.chunk) for works in order for w in works if w.kind in kinds]
        assert sorted(done) == every
    assert simulate(order, [Cost(1, 1, 1)] * planned.stages) >= 3 * len(every) / ranks


def test_a_receive_is_posted_a_pass_ahead():
    order = with_messages(order_for(layout(schedule="1f1b"), 3), True)
    expected = "1RECV_F0 1RECV_F1 1F0 1B0 1SEND_B0 1RECV_F2 1F1 1B1 1SEND_B1 1F2 1B2 1SEND_B2"
    assert " ".join(map(str, order[1])) == expected


def is_stuck(order):
    """Replays the ranks as if a send and its receive each blocked until the other is next."""
    rank_of = {action.stage: rank for rank, own in enumerate(order) for action in own}
    queues = [deque(action for action in own if "_" in action.kind) for own in order]
    while any(queues):
        for own in queues:
            if own and own[0].kind.startswith("SEND"):
                stage, kind, chunk = own[0]
                peer = stage + (1 if kind == "SEND_F" else -1)
                theirs = queues[rank_of[peer]]
                if theirs and theirs[0] == Action(peer, kind.replace("SEND", "RECV"), chunk):
                    own.popleft(), theirs.popleft()
                    break
        else:
            return True
    return False


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_order_deadlocks_when_every_message_blocks(schedule):
    """NCCL may run a rank's messages strictly in turn."""
    for ranks, chunks in itertools.product((2, 3, 4, 5, 8), (1, 2, 3, 4, 5, 7, 8, 12, 17)):
        planned = layout(schedule=schedule, world_size=ranks, layers=16)
        for training in (True, False):
            order = with_messages(order_for(planned, chunks), training)
            sends = sum(action.kind.startswith("SEND") for own in order for action in own)
            assert sends >= (ranks - 1) * chunks * (1 + training)
            assert not is_stuck(order), (ranks, chunks, training)


def test_the_replay_finds_two_ranks_that_both_send_first():
    order = [["0SEND_F1", "0RECV_B0"], ["1SEND_B0", "1RECV_F1"]]
    assert is_stuck([list(map(Action.parse, own)) for own in order])
