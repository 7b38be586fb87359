"""What real projects do, under each strategy, against stock Lightning on one device."""

import functools

import pytest
import small_projects as projects
import torch
from cases import assert_same_weights
from ranks import run_on
from small_projects import PROJECTS, REFUSED

SPLITS = {
    "pipe": {"chunks": 2},
    "ddp": {"ddp": True, "shard": "optimizer"},
    "fsdp": {"ddp": True, "chunks": 2, "shard": "all"},
}
EXACT = [name for name in PROJECTS if name not in REFUSED]
RUNS = [(name, split) for name in EXACT for split in SPLITS]
RUNS.remove(("GradientPenalty", "pipe"))
RUNS.append(("PicklesItself", "ddp"))
RESUMED = [
    (name, split) for name in ("Gan", "LazyLayers", "TensorOutsideTheModule") for split in SPLITS
]
REFUSALS = [(name, split) for name in REFUSED for split in ("pipe", "fsdp")]
ON_FOUR = ["Dcgan", "TeacherInHook", "HooksDrawAndRead", "CallsOutsideSteps", "Padded"]
stock = functools.cache(projects.run)


@pytest.fixture(scope="module")
def on_two_ranks():
    jobs = [*(("run", *job) for job in RUNS + REFUSALS), *(("resume", *job) for job in RESUMED)]
    by_rank = run_on(2, projects.run_all, [(*job[:2], SPLITS[job[2]]) for job in jobs])
    return dict(zip(jobs, zip(*by_rank, strict=True), strict=True))


def check(name, ranks):
    assert [rank.get("refusal") or rank["warnings"] for rank in ranks] == [[]] * len(ranks)
    assert_same_weights([rank["weights"] for rank in ranks], stock(name)["weights"])
    for rank in ranks:
        torch.testing.assert_close(rank["notes"], stock(name)["notes"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("name", EXACT)
def test_one_device(name, chunks):
    check(name, [projects.run(name, {"chunks": chunks})])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "split"), RUNS)
def test_two_ranks(on_two_ranks, name, split):
    check(name, on_two_ranks["run", name, split])


@pytest.mark.slow
def test_two_pipelines_of_two_ranks():
    jobs = [("run", name, {"chunks": 2, "stages": 2, "schedule": "zbv"}) for name in ON_FOUR]
    for name, *ranks in zip(ON_FOUR, *run_on(4, projects.run_all, jobs), strict=True):
        check(name, ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "split"), RESUMED)
def test_resuming(on_two_ranks, name, split):
    parts = [rank["weights"] for rank in on_two_ranks["resume", name, split]]
    assert_same_weights(parts, projects.resume(name)["weights"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "split"), REFUSALS)
def test_every_rank_refuses(on_two_ranks, name, split):
    assert all(REFUSED[name] in rank["refusal"] for rank in on_two_ranks["run", name, split])


@pytest.mark.slow
def test_a_replica_loads_its_own_samples_once_the_collate_fn_is_known_to_pad(on_two_ranks):
    def loads(name):
        return [rank["loads"] for rank in on_two_ranks["run", name, "ddp"]]

    assert loads("Padded") == [11, 11]  # of 21, with a dummy for the last batch
    assert loads("PaddedAndSorted") == [21, 21]
