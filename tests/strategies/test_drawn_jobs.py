"""Seeded draws of layers, losses, loaders, callbacks and splits, against stock Lightning.

A job is exact, and gets no warning. `SHOAL_DRAWS=500` draws more.
"""

import os

import pytest
from cases import assert_same_weights
from drawn_jobs import draw, run, run_all
from ranks import run_on

pytestmark = pytest.mark.slow

DRAWS = int(os.environ.get("SHOAL_DRAWS", 60))
SEEDS = {1: range(DRAWS * 3 // 10), 2: range(DRAWS * 6 // 10), 4: range(DRAWS // 10)}


@pytest.fixture(scope="module")
def results():
    found = {}

    def of(world):
        if world not in found:
            found[world] = None  # so that a failure is not run again for every test
            jobs = [draw(seed, world) for seed in SEEDS[world]]
            by_rank = (
                [run_all(jobs)] if world == 1 else run_on(world, run_all, jobs, timeout=8 * DRAWS)
            )
            found[world] = list(zip(*by_rank, strict=True))
        return found[world]

    return of


@pytest.mark.timeout(10 * DRAWS)
@pytest.mark.parametrize(("world", "seed"), [(w, seed) for w in SEEDS for seed in SEEDS[w]])
def test_is_exact(results, world, seed):
    job, ranks = draw(seed, world), results(world)[seed]
    if refusal := ranks[0].get("refusal"):
        assert all("refusal" in rank for rank in ranks)
        assert (job.callback, "lives on rank" in refusal) == ("logs_weights", True), job
        return
    expected = run(job, stock=True)
    assert_same_weights([rank["weights"] for rank in ranks], expected["weights"])
    for rank in ranks:
        assert rank["metrics"] == pytest.approx(expected["metrics"], rel=1e-6), job
        assert rank["said"] == [], job
