"""Layouts, orders and balances, none of which needs a process group."""

import itertools

import pytest
from cases import SCHEDULES
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.strategies import ShoalError
from shoal.strategies.measuring.link import Link
from shoal.strategies.pipeline.balance import Cost, best_balance, simulate, stage_costs
from shoal.strategies.pipeline.layout import plan_layout
from shoal.strategies.pipeline.schedules import order_for

DEFAULTS = {"world_size": 2, "layers": 10, "batch_size": 32, "chunks": None}
DEFAULTS |= {"schedule": "auto", "balance": "auto", "stages": None}


def layout(**changes):
    return plan_layout(**DEFAULTS | changes)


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


@pytest.mark.parametrize(
    ("schedule", "idle"),
    [("gpipe", 1 / 9), ("1f1b", 1 / 9), ("interleaved", 1 / 17), ("zero_bubble", 1 / 25)],
)
def test_the_simulation_gives_the_known_idle_shares(schedule, idle):
    planned = layout(schedule=schedule)
    length = simulate(order_for(planned, 8), [Cost(1, 1, 1)] * planned.stages)
    assert 1 - 3 * 8 * planned.stages_per_rank / length == pytest.approx(idle)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=12))
def test_the_balance_of_two_stages_is_the_best_there_is(weights):
    costs, order = [Cost(w, 2 * w) for w in weights], order_for(layout(schedule="1f1b"), 8)
    cuts = [[n, len(costs) - n] for n in range(1, len(costs))]
    best = min(simulate(order, stage_costs(costs, cut)) for cut in cuts)
    assert simulate(order, stage_costs(costs, best_balance(costs, order, 2))) == best


@pytest.mark.parametrize(
    ("changes", "ranks", "replicas"),
    [
        ({"world_size": 1}, 1, 1),
        ({"world_size": 8}, 8, 1),
        ({"world_size": 8, "schedule": "zbv"}, 4, 2),
    ],
)
def test_a_pipeline_is_as_long_as_the_model_allows(changes, ranks, replicas):
    planned = layout(**changes)
    assert (planned.ranks, planned.replicas) == (ranks, replicas)


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"chunks": 0}, "Try chunks=4"),
        ({"chunks": 33}, "Try chunks=32, or batch_size=33."),
        ({"chunks": 20, "world_size": 4, "stages": 2}, "Try chunks=16, or batch_size=40."),
        ({"stages": 12, "world_size": 12}, "Try stages=10 devices=10"),
        ({"stages": 3, "world_size": 4}, "Try devices=3, or stages=2."),
        ({"stages": 6, "world_size": 6, "schedule": "zbv"}, "or schedule=1f1b"),
        ({"balance": [4, 4]}, "Try balance=[5,5]"),
        ({"balance": [5, 5], "schedule": "zbv"}, "Try balance=[3,3,2,2]"),
        ({"balance": [10, 0]}, "Try balance=auto."),
        ({"schedule": "gpip"}, "Try schedule=gpipe."),
    ],
)
def test_an_impossible_layout_is_refused_with_its_fix(changes, fix):
    with pytest.raises(ShoalError) as caught:
        layout(**changes)
    assert fix in str(caught.value)


def test_the_balance_gives_up_equal_costs_to_spare_a_slow_link():
    costs = [Cost(1, 2, sent=size, tensors=1) for size in (1, 1, 1, 100, 100, 100, 100, 0)]
    order = order_for(layout(schedule="1f1b"), 8)
    assert best_balance(costs, order, 2) == [4, 4]
    assert best_balance(costs, order, 2, Link(send=0.1)) == [3, 5]
