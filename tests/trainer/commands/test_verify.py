"""`shoal verify`, as a user runs it."""

import pytest
from commands import TINY, shoal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

OWN = "model._target_=verify_jobs.layers data._target_=verify_jobs.points task=classification"


def test_a_built_in_model_agrees_and_nothing_is_left(scratch):
    outcome = shoal(f"verify {TINY} model.dropout=0.3 strategy=pipe chunks=3")
    assert (outcome.code, outcome.err) == (0, "")
    assert "with one plain process, for 3 steps in float64" in outcome.out
    assert "They agree, within 1e-06" in outcome.out
    assert [path.name for path in scratch.iterdir()] == [".cache"]


def test_a_model_too_large_for_one_process_is_compared_with_another_split():
    outcome = shoal(
        f"verify {TINY} strategy=pipe chunks=2 strategy.balance=[3,3] memory_limit=100KB"
    )
    assert outcome.code == 0
    assert "with another split (chunks=4, balance=[2,4])" in outcome.out


def test_local_batch_norm_is_named_with_a_fix_that_works():
    line = f"verify {OWN} +model.kind=batch_norm data.batch_size=12 strategy=ddp"
    outcome = shoal(line, "strategy.sync_bn=false")
    assert outcome.code == 1
    assert "Cause: replicas." in outcome.out
    assert "first in 1. Try strategy.sync_bn=true." in outcome.out
    assert shoal(line, "strategy.sync_bn=true", "strategy.shard=all").code == 0


def test_a_difference_exits_with_1():
    outcome = shoal(f"verify {OWN} +model.kind=batch_norm data.batch_size=12 chunks=2")
    assert (outcome.code, outcome.err) == (1, "The split changes this job's result.\n")
    assert "They DIFFER" in outcome.out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("chunkz=2", "chunkz"),
        ("strategy=pip", "pip"),
        ("verify.steps=0", "verify.steps"),
        ("resume=auto", "does not take resume"),
        ("--config-path missing", "missing"),
        ("data.path=missing.txt", "missing.txt"),
        ("model.dim=10 model.heads=4", "model.heads"),
    ],
)
def test_bad_input_exits_with_2(line, cause):
    outcome = shoal(f"verify {line}")
    assert outcome.code == 2
    assert cause in outcome.err
    assert "Traceback" not in outcome.err
