"""The pipeline against one process, tensor by tensor, in float64."""

import functools
import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from cases import (
    ALL_CASES,
    FEATURES,
    MODES,
    SCHEDULES,
    WORLDS,
    Case,
    assert_same_weights,
    is_due,
    train,
    train_all,
)
from herring_jobs import SERVERS
from ranks import run_on

from shoal.strategies import Herring

pytestmark = pytest.mark.slow

EVERY_WAY = list(itertools.product(SCHEDULES, MODES))
BF16 = Case(trainer=(("precision", "bf16-mixed"),))


def ways(world, turn=0):
    """The schedules and modes for a world. Between them, the worlds have every pair."""
    return [
        (schedule, mode)
        for schedule, mode in EVERY_WAY
        if ALL_CASES or world == WORLDS[(SCHEDULES.index(schedule) + MODES.index(mode) + turn) % 3]
    ]


EVERY_WORLDS_WAYS = [(world, *way) for world in WORLDS for way in ways(world)]
IN_BF16 = [(world, schedule) for world, schedule, mode in EVERY_WORLDS_WAYS if mode == "never"]


def cuts(world, schedule, seed):
    stages = world * (2 if schedule in ("interleaved", "zbv") else 1)
    ends = sorted(random.Random(seed + schedule).sample(range(1, 10), stages - 1))
    return [end - start for start, end in itertools.pairwise([0, *ends, 10])]


def matrix(world):
    """The features, with the schedules and the modes taking turns.

    The case that has most features at once meets every schedule in every mode.
    """
    jobs = {}
    for i, (feature, case) in enumerate(FEATURES.items()):
        is_in_world = ALL_CASES or world != WORLDS[i % 3]
        due = [s for s in SCHEDULES if is_in_world and is_due(world, i, s)]
        own = [(s, MODES[(i + SCHEDULES.index(s) + world) % 3]) for s in due]
        for schedule, mode in ways(world, 1) if feature == "everything" else own:
            settings = {"chunks": 4} | case.strategy | {"schedule": schedule, "checkpoint": mode}
            if (feature, mode) != ("everything", "always"):  # timing the layers is slow
                settings["balance"] = cuts(world, schedule, seed=feature + mode)
            jobs[feature, schedule, mode] = case.under(**settings)
    return jobs


@functools.cache
def piped(world):
    jobs = matrix(world)
    for schedule, mode in ways(world):
        settings = {"chunks": 4, "schedule": schedule, "checkpoint": mode}
        settings["balance"] = cuts(world, schedule, seed=mode)
        jobs["dropout", schedule, mode] = Case("dropout").under(**settings)
    for i, schedule in enumerate(SCHEDULES):
        if (world, schedule) in IN_BF16:
            jobs["bf16", schedule] = BF16.under(
                chunks=4, schedule=schedule, checkpoint=MODES[i % 3]
            )
    by_rank = run_on(world, train_all, list(jobs.values()), timeout=500)
    return dict(zip(jobs, zip(*by_rank, strict=True), strict=True))


@functools.cache
def single(case, chunks=1):
    return train(replace(case, strategy={"chunks": chunks}))


def assert_same_run(ranks, expected):
    assert_same_weights([rank["weights"] for rank in ranks], expected["weights"])
    for rank in ranks:
        assert rank["losses"] == pytest.approx(expected["losses"], abs=1e-9)
        # Lightning keeps logged values in float32.
        torch.testing.assert_close(rank["validations"], expected["validations"], rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("world", "job"),
    [pytest.param(w, job, id=f"{w}-{'-'.join(job)}") for w in WORLDS for job in matrix(w)],
)
def test_matches_one_process(world, job):
    assert_same_run(piped(world)[job], single(FEATURES[job[0]]))


@pytest.mark.parametrize(("world", "schedule", "mode"), EVERY_WORLDS_WAYS)
def test_dropout_masks_depend_on_neither_mode_nor_split(world, schedule, mode):
    assert_same_run(piped(world)["dropout", schedule, mode], single(Case("dropout"), chunks=4))


@pytest.mark.parametrize(("world", "schedule", "mode"), EVERY_WORLDS_WAYS)
def test_each_mode_recomputes_what_it_says(world, schedule, mode):
    per_layer = {"always": 8, "except_last": 7, "never": 4}[mode]
    for step in zip(
        *(rank["calls"] for rank in piped(world)["dropout", schedule, mode]), strict=True
    ):
        assert list(sum(step, Counter()).values()) == [per_layer] * 10


@pytest.mark.parametrize(("world", "schedule"), IN_BF16)
def test_bf16_stays_near_one_process(world, schedule):
    ranks, expected = piped(world)["bf16", schedule], single(BF16)
    assert_same_weights([rank["weights"] for rank in ranks], expected["weights"], tolerance=2e-2)
    assert ranks[0]["losses"] == pytest.approx(expected["losses"], rel=2e-3)
    assert ranks[0]["losses"][0] != pytest.approx(single(Case())["losses"][0], abs=1e-6)


@pytest.mark.parametrize(("world", "schedule", "mode"), EVERY_WORLDS_WAYS)
def test_a_rank_holds_and_optimises_only_its_own_layers(world, schedule, mode):
    ranks = piped(world)["dropout", schedule, mode]
    for number, rank in enumerate(ranks):
        own = sum(stage.parameters for stage in rank["table"] if stage.rank == number)
        assert rank["elements"] == rank["moments"] == own
    assert sum(rank["elements"] for rank in ranks) == single(Case())["elements"]


def test_the_schedules_that_auto_chooses_from_give_the_same_bits():
    first, *others = (
        {name: tensor for rank in piped(world)[job] for name, tensor in rank["weights"].items()}
        for world, *way in EVERY_WORLDS_WAYS
        if "gpipe" not in (job := ("dropout", *way))
    )
    assert_same_weights(others, first, tolerance=0)


def test_layouts_beyond_the_defaults():
    case = replace(FEATURES["everything"], batches=((8, 6), (7, 9), (3, 4), (1, 5)))
    settings = [
        {"stages": 2, "schedule": "gpipe", "chunks": 3},
        {"stages": 2, "schedule": "zbv", "chunks": 3},
        {"stages": 1},
        {"stages": 1, "schedule": "zbv", "chunks": 2},
        {"balance": [1, 1, 1, 7], "chunks": 3, "fixed_shapes": False},
        {"stages": 2, "balance": [1, 2, 1, 3, 2, 1], "schedule": "interleaved", "chunks": 4},
        {"stages": 2, "balance": [4, 1, 1, 4], "schedule": "zero_bubble", "chunks": 3},
        {},
    ]
    by_rank = run_on(4, train_all, [case.under(**setting) for setting in settings])
    for ranks in zip(*by_rank, strict=True):
        assert_same_run(ranks, single(case))


def test_two_replicas_of_two_stages_reduced_by_herring():
    case = replace(FEATURES["everything"], batches=((8, 6), (7, 9), (3, 4), (1, 5)))
    herrings = [Herring(None, servers, 2, slice_bytes=999) for servers in SERVERS]
    jobs = [
        case.under(stages=2, chunks=3, schedule=s, checkpoint=MODES[i % 3], reduce=herrings[i % 2])
        for i, s in enumerate(SCHEDULES if ALL_CASES else ("1f1b", "interleaved", "zero_bubble"))
    ]
    for ranks in zip(*run_on(4, train_all, jobs), strict=True):
        assert_same_run(ranks, single(case))


@pytest.mark.gpu
def test_matches_one_process_on_nccl():
    jobs = matrix(2)
    by_rank = run_on(2, train_all, list(jobs.values()), backend="nccl", timeout=500)
    for job, ranks in zip(jobs, zip(*by_rank, strict=True), strict=True):
        assert_same_run(ranks, single(FEATURES[job[0]]))


@pytest.mark.gpu
def test_recomputation_replays_dropout_on_cuda():
    jobs = [Case("dropout").under(chunks=4, schedule="zbv", checkpoint=mode) for mode in MODES]
    [results] = run_on(1, train_all, jobs, backend="nccl")
    assert_same_weights([result["weights"] for result in results[:2]], results[2]["weights"])
