"""A pipeline's shape from its settings, which needs no process group."""

import pytest
from cases import layout

from shoal.strategies import ShoalError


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
