"""Models with their own `forward` and steps, on real ranks, against stock Lightning in float64."""

import functools
import itertools

import pytest
import torch
from any_model_jobs import run, run_all
from cases import ALL_CASES, MODES, SCHEDULES, WORLDS, assert_same_weights, is_due
from ranks import run_on

pytestmark = pytest.mark.slow

MAIN = ("nanogpt", "resnet", "unet", "t5", "moe")
AWKWARD = (
    "busy_glue",
    "branching",
    "side_doors",
    "random",
    "own_checkpoints",
    "siamese",
    "reporting",
    "through_a_global",
)
WITH_DROPOUT = ("nanogpt_dropout", "t5_dropout")
ON_REPLICAS = ("nanogpt", "unet", "side_doors", "reporting")
ACCUMULATING = (("accumulate_grad_batches", 3), ("gradient_clip_val", 0.5))


def jobs(world):
    """The models, with the schedules and the modes taking turns."""
    found = {}
    for i, name in enumerate(MAIN + AWKWARD):
        for j, schedule in enumerate(SCHEDULES):
            if is_due(world, i, schedule) and (ALL_CASES or name in MAIN or world != 3 + i % 2):
                mode = MODES[(i // 3 + j + world * ALL_CASES) % 3]
                settings = {"chunks": 3, "schedule": schedule, "checkpoint": mode}
                found[name, f"{schedule}-{mode}"] = name, settings, {}
    for i, name in enumerate(WITH_DROPOUT):
        for mode in MODES if ALL_CASES else [MODES[(i + world) % 3]] * (world != 4 - i):
            found[name, mode] = name, {"chunks": 3, "checkpoint": mode}, {}
    splits = {"2x2": {"stages": 2}} if world == 4 else {}
    if ALL_CASES or world == 3:
        splits["ddp"] = {"ddp": True, "checkpoint": "always"}
    for name, (split, settings) in itertools.product(ON_REPLICAS, splits.items()):
        found[name, split] = name, settings | {"chunks": 2}, {}
        if name == "nanogpt":
            found[name, f"{split}-accumulating"] = (
                name,
                settings | {"chunks": 2},
                dict(ACCUMULATING),
            )
    if ALL_CASES or world == 2:
        found["resnet", "sync_bn"] = "resnet", {"ddp": True, "sync_bn": True, "chunks": 3}, {}
        found["nanogpt", "accumulating"] = "nanogpt", {"chunks": 3}, dict(ACCUMULATING)
        found["gradient_penalty", "ddp"] = "gradient_penalty", {"ddp": True, "chunks": 2}, {}
    return found


@pytest.fixture(scope="module")
def results():
    """By world. A fixture, so that a failure is not run again for every test."""
    return {world: run_jobs(world) for world in WORLDS}


def run_jobs(world):
    by_rank = run_on(world, run_all, list(jobs(world).values()), timeout=500)
    return dict(zip(jobs(world), zip(*by_rank, strict=True), strict=True))


@functools.cache
def single(name, chunks, options=()):
    """Only dropout's masks and BatchNorm's statistics depend on the chunks."""
    is_defined_otherwise = name in (*WITH_DROPOUT, "random", "own_checkpoints", "resnet")
    return run(name, {"chunks": chunks} if is_defined_otherwise else None, **dict(options))


@pytest.mark.parametrize(
    ("world", "job"),
    [pytest.param(w, job, id=f"{w}-{'-'.join(job)}") for w in WORLDS for job in jobs(w)],
)
def test_matches_one_process(results, world, job):
    name, settings, options = jobs(world)[job]
    ranks, expected = results[world][job], single(name, settings["chunks"], tuple(options.items()))
    assert_same_weights([rank["weights"] for rank in ranks], expected["weights"])
    for rank, key in itertools.product(ranks, expected.keys() - {"weights", "table"}):
        torch.testing.assert_close(rank[key], expected[key], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("world", WORLDS)
def test_no_rank_holds_the_whole_model(results, world):
    for (name, variant), ranks in results[world].items():
        if name in MAIN and variant.startswith(SCHEDULES):
            whole = single(name, 3)["weights"]
            assert all(rank["weights"].keys() < whole.keys() for rank in ranks)


def test_the_auxiliary_loss_and_the_dropout_change_the_weights():
    """Or the comparisons above would say nothing about them."""
    for name, other, key in (
        ("moe", "moe_without_aux", "layers.0.router.weight"),
        ("nanogpt_dropout", "nanogpt", "model.lm_head.weight"),
    ):
        assert (single(name, 3)["weights"][key] - single(other, 3)["weights"][key]).norm() > 1e-3


def test_what_cannot_be_cut_is_refused_on_every_rank_with_a_way_out():
    cases = {
        ("gradient_penalty", ()): "calls torch.autograd.grad through",
        ("one_block", ()): "OneBlock cannot be cut into 2 stages: its step makes only 1 call",
        ("unet", (("balance", (3, 3)),)): "adds up to 6, but the model makes 8 calls",
    }
    for refusals in run_on(2, run_all, [(name, dict(more), {}) for name, more in cases]):
        for words, refusal in zip(cases.values(), refusals, strict=True):
            assert words in refusal
            assert "Try strategy" in refusal


@pytest.mark.gpu
def test_matches_one_process_on_nccl():
    chosen = [
        job for job in jobs(2).values() if job[0] in ("nanogpt", "unet", "moe") and not job[2]
    ]
    for job, *ranks in zip(chosen, *run_on(2, run_all, chosen, backend="nccl"), strict=True):
        expected = single(job[0], job[1]["chunks"])["weights"]
        assert_same_weights([rank["weights"] for rank in ranks], expected)
