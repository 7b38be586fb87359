"""The simulation of a schedule, and the balance that it leads to."""

import pytest
from cases import layout
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.strategies.profiling.balance import Cost, best_balance, simulate, stage_costs
from shoal.strategies.profiling.link import Link
from shoal.strategies.runtime.schedules import order_for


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


def test_the_balance_gives_up_equal_costs_to_spare_a_slow_link():
    costs = [Cost(1, 2, sent=size, tensors=1) for size in (1, 1, 1, 100, 100, 100, 100, 0)]
    order = order_for(layout(schedule="1f1b"), 8)
    assert best_balance(costs, order, 2) == [4, 4]
    assert best_balance(costs, order, 2, Link(send=0.1)) == [3, 5]
