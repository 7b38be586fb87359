"""Data parallelism against one process, tensor by tensor, in float64."""

import functools
import itertools
from collections import Counter
from dataclasses import replace

import ddp_jobs
import pytest
import torch
from cases import ALL_CASES, FEATURES, MODES, WORLDS, assert_same_weights, train, train_all
from ranks import run_on

from shoal.strategies import Herring

pytestmark = pytest.mark.slow

DUE = [
    (world, feature)
    for i, feature in enumerate(FEATURES)
    for world in WORLDS
    if ALL_CASES or feature == "everything" or world == WORLDS[i // 3 % 3]
]


@functools.cache
def trained(world, backend="gloo"):
    jobs = {
        feature: case.under(ddp=True, chunks=1 + (i + world) % 2, checkpoint=MODES[(i + world) % 3])
        for i, (feature, case) in enumerate(FEATURES.items())
        if backend == "nccl" or (world, feature) in DUE
    }
    by_rank = run_on(world, train_all, list(jobs.values()), backend=backend)
    return dict(zip(jobs, zip(*by_rank, strict=True), strict=True))


@functools.cache
def single(feature):
    return train(replace(FEATURES[feature], strategy={}))


def assert_matches(ranks, feature):
    for rank in ranks:
        assert_same_weights([rank["weights"]], single(feature)["weights"])
        # Lightning keeps logged values in float32.
        torch.testing.assert_close(
            rank["validations"], single(feature)["validations"], rtol=1e-6, atol=0
        )


@pytest.mark.parametrize(("world", "feature"), DUE)
def test_matches_one_process(world, feature):
    assert_matches(trained(world)[feature], feature)


def test_matches_one_process_under_herring():
    names = ("everything", "tuples", "accumulation", "frozen_start")
    ways = itertools.product(("per_machine", "per_device"), (2, (1, 3)))
    cases = [
        FEATURES[name].under(ddp=True, chunks=2, reduce=Herring(None, *way), bucket_cap_mb=0.002)
        for name, way in zip(names, ways, strict=True)
    ]
    for name, *ranks in zip(names, *run_on(4, train_all, cases), strict=True):
        assert_matches(ranks, name)


@pytest.mark.gpu
@pytest.mark.parametrize("feature", FEATURES)
def test_matches_one_process_on_nccl(feature):
    assert_matches(trained(2, "nccl")[feature], feature)


@pytest.fixture(scope="module")
def ranks():
    return run_on(3, ddp_jobs.everything)


@pytest.mark.parametrize("job", ["augmented", "in_workers", "piped", "replicated"])
def test_shuffling_and_augmentation_are_those_of_one_process(ranks, job):
    expected = ddp_jobs.augmented({})
    assert_same_weights([rank[job]["weights"] for rank in ranks], expected["weights"])
    assert [rank[job]["metrics"] for rank in ranks] == [pytest.approx(expected["metrics"])] * 3


def test_a_rank_loads_only_its_own_samples(ranks):
    loaded = sum((rank["augmented"]["loaded"] for rank in ranks), Counter())
    assert set(loaded) == set(range(22))
    assert loaded.total() == 2 * (22 + 2)  # two ranks load a stand-in for the last batch of one


def test_any_module_with_parameters_that_only_some_ranks_use(ranks):
    assert_same_weights([rank["branching"] for rank in ranks], ddp_jobs.branching({}))


def test_layers_that_are_unfrozen_on_the_way_are_reduced(ranks):
    assert_same_weights([rank["thawed"] for rank in ranks], ddp_jobs.thawed({}))


def test_accumulation_communicates_once_per_optimizer_step(ranks):
    _, idle, step, *later = ranks[0]["messages"]  # the first batch also has the blocks' trials
    # Lightning's check for SIGTERM; then the hosts compare their graphs, and add up the loss.
    assert idle == {"broadcast": 1, "all_to_all_single": 2}
    assert step.keys() - idle.keys() == {"all_reduce"}
    assert later == [idle, step]


def test_training_reduces_through_herring_once_per_step(ranks):
    assert [rank["herring"] for rank in ranks] == [{"ddp": 3, "replicas": 3}] * 3


def test_further_trainers_make_no_further_process_groups(ranks):
    assert [rank["groups"] for rank in ranks] == [[5, 0]] * 3  # 3 of them have one rank each


def test_a_distributed_sampler_is_refused(ranks):
    assert all("DistributedSampler" in rank["sharded"] for rank in ranks)
