"""Seeded draws of layers, losses, loaders, callbacks and splits, against stock Lightning.

A job is exact, or Shoal names the part of it that cannot be. `SHOAL_DRAWS=500` draws more.
"""

import os

import pytest
import torch
from cases import assert_same_weights
from drawn_jobs import draw, run, run_all
from ranks import run_on

pytestmark = pytest.mark.slow

DRAWS = int(os.environ.get("SHOAL_DRAWS", 60))
SEEDS = {1: range(DRAWS * 3 // 10), 2: range(DRAWS * 6 // 10), 4: range(DRAWS // 10)}
SAMPLE_STATE = ("moving_average", "reassigned_buffer", "running_maximum", "code_counts")


def what_may_be_said(job):
    """Words of the warnings that may excuse a difference. Any other job has to be exact."""
    words = {
        "batch_norm": "BatchNorm sees only",
        "running_median": "cannot merge over micro-batches",
        "contrastive": "ties the samples to each other",
        "two_counts": "not a sum or a mean over one count",
        "root": "not a sum or a mean over one count",
    }
    fed_back = ["and then uses it"] * (job.repeats_layer and job.layers[0] in SAMPLE_STATE)
    return [words[part] for part in (*job.layers, job.loss) if part in words] + fed_back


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
def test_is_exact_or_told(results, world, seed):
    job, ranks = draw(seed, world), results(world)[seed]
    if refusal := ranks[0].get("refusal"):
        assert all("refusal" in rank for rank in ranks)
        assert "schedule" in job.strategy, job
        reads_absent = job.callback == "logs_weights" and "lives on rank" in refusal
        assert reads_absent or (job.repeats_layer and "used on both sides" in refusal), job
        return
    if any(words in text for words in what_may_be_said(job) for text in ranks[0]["said"]):
        for rank in ranks[1:]:  # replicas still do not drift apart
            shared = rank["weights"].keys() & ranks[0]["weights"].keys()
            assert all(torch.equal(rank["weights"][k], ranks[0]["weights"][k]) for k in shared), job
        return
    expected = run(job, stock=True)
    assert_same_weights([rank["weights"] for rank in ranks], expected["weights"])
    for rank in ranks:
        assert rank["metrics"] == pytest.approx(expected["metrics"], rel=1e-6), job
