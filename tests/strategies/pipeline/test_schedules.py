"""The order of each rank's work, which needs no process group."""

import itertools

import pytest
from cases import SCHEDULES, layout
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.strategies.pipeline.balance import Cost, simulate
from shoal.strategies.pipeline.schedules import order_for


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
