"""Both kinds of sharding against one process, tensor by tensor."""

import contextlib
import functools
import tempfile

import pytest
import torch
from cases import ALL_CASES, FEATURES, MODES, SCHEDULES, WORLDS, assert_same_weights
from ranks import run_on
from sharding_jobs import run_all

pytestmark = pytest.mark.slow

# "everything" has the others at once.
ALONE = ("plain", "uneven_chunks", "frozen_middle_and_end", "tuples", "awkward_layers", "mean_loss")
ALONE += ("clip_value", "fused_head", "everything")
BOTH = [
    *(FEATURES if ALL_CASES else ALONE),
    "nanogpt",
    "resnet",
    "experts",
    "thawed",
    "hooks",
    "averaged",
    "resumed",
]
BOTH += ["unfreezes", "32-true", "bf16-mixed", "bf16-true"]
EXACT = {
    "optimizer": [*BOTH, "muon", "adafactor", "clamps"],
    "all": [
        *BOTH,
        "unusual",
        "looks_ahead",
        "busy_glue",
        "side_doors",
        "siamese",
        "gradient_penalty",
        "reporting",
        "skipping",
        "complex",
        "marked",
        "clamps",
    ],
}
# The weights move by about 0.1. Muon works in bfloat16, whatever their type.
TOLERANCES = {"32-true": 1e-5, "bf16-mixed": 1e-2, "bf16-true": 4e-2}
REFUSALS = {
    ("muon", "all"): "Muon needs whole tensors for its update",
    ("adafactor", "all"): "Try strategy.shard=optimizer",
    ("keeps_view", "all"): "KeepsView.row is a view of blocks.0.weight",
    ("normalised", "optimizer"): "Normalised needs all the weights",
    ("looks_ahead", "optimizer"): "A hook reads the optimizer's state",
}


def replicas(shard, turn=0, **more):
    return {
        "ddp": True,
        "shard": shard,
        "chunks": 1 + turn % 2,
        "checkpoint": (*MODES, "selective")[turn % 4],
    } | more


def jobs(world):
    """By the name of the test, the job and the strategy's arguments."""
    found = {}
    for offset, (shard, names) in enumerate(EXACT.items()):
        for i, name in enumerate(names):
            if ALL_CASES or WORLDS[(i + offset) % 3] == world:
                more = {"sync_bn": True, "chunks": 1} if name == "resnet" else {}
                found[f"{name} {shard}"] = name, replicas(shard, i // 3 + world, **more)
    if world == 4:
        for schedule in SCHEDULES if ALL_CASES else ("1f1b", "zbv"):
            split = {"stages": 2, "chunks": 2, "schedule": schedule, "shard": "optimizer"}
            found[f"everything {schedule}"] = "everything", split
        found["resumed pipeline"] = "resumed", split
        found["everything stage groups"] = "everything", split | {"shard_group_size": 1}
        for i, name in enumerate(("everything", "unusual", "hooks", "resumed", "skipping")):
            found[f"{name} 2 x 2"] = name, replicas("all", i + 1, shard_group_size=2)
        found["resumed optimizer 2 x 2"] = "resumed", replicas("optimizer", shard_group_size=2)
        found["everything herring"] = "everything", replicas("optimizer", reduce="herring")
    return found


OTHERS = {
    2: {key: (key[0], replicas(key[1])) for key in REFUSALS}
    | {name: (name, replicas("all", checkpoint="never")) for name in ("llama_costs", "first_loss")},
    3: {shard: ("random", replicas(shard, 1)) for shard in ("none", "all")},
    4: {shard: ("peak", replicas(shard, 2)) for shard in ("none", "optimizer", "all")}
    | {"frozen": ("frozen_peak", replicas("all", 2)), "copies": ("copies", replicas("all"))}
    | {"compiled": ("frozen_peak", replicas("all", 2, compile={"backend": "aot_eager"}))}
    | {"own_rows": ("own_rows", replicas("all", shard_group_size=2))},
}


_results = {}


def results(world, backend="gloo"):
    if (key := (world, backend)) not in _results:
        _results[key] = {}  # so that a failure is not run again for every test
        every = jobs(world) | (OTHERS[world] if backend == "gloo" else {})
        by_rank = run_on(world, run_all, list(every.values()), backend=backend, timeout=500)
        _results[key] = dict(zip(every, zip(*by_rank, strict=True), strict=True))
    return _results[key]


@functools.cache
def one_process(name):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return run_all([(name, {})])[0]


def assert_matches(ranks, name):
    assert not isinstance(ranks[0], str), ranks[0]
    expected = one_process(name)
    is_logged = {
        key for key, value in expected.items() if value.dtype == torch.float32 and not value.dim()
    }
    assert_same_weights(
        [{k: v for k, v in rank.items() if k not in is_logged} for rank in ranks],
        {k: v for k, v in expected.items() if k not in is_logged},
        TOLERANCES.get(name, 1e-9),
    )
    for key in is_logged:
        assert [rank[key].item() for rank in ranks] == [pytest.approx(expected[key].item())] * len(
            ranks
        )


@pytest.mark.parametrize(("world", "test"), [(w, test) for w in WORLDS for test in jobs(w)])
def test_matches_one_process(world, test):
    assert_matches(results(world)[test], test.split()[0])


@pytest.mark.gpu
@pytest.mark.parametrize("test", [test for test in jobs(2) if not test.startswith("bf16")])
def test_matches_one_process_on_nccl(test):
    assert_matches(results(2, "nccl")[test], test.split()[0])


@pytest.mark.parametrize("key", REFUSALS)
def test_what_cannot_be_exact_is_refused_on_every_rank(key):
    assert [REFUSALS[key] in rank for rank in results(2)[key]] == [True, True]


def test_ranks_that_drop_other_layers_in_every_pass_give_what_whole_replicas_do():
    assert_same_weights(results(3)["all"], results(3)["none"][0])


def test_a_rank_holds_only_its_share_from_building_to_the_last_step():
    peaks = {name: max(results(4)[name]) for name in OTHERS[4]}
    assert peaks["none"] > 4  # weights, gradients and two moments
    assert peaks["none"] - peaks["optimizer"] > 1  # 1.5, less the buckets that it sends
    assert peaks["all"] < 1.3
    assert peaks["frozen"] < 0.5  # so the graph keeps neither the weights nor autocast's copies
    assert peaks["compiled"] < 0.5
    assert peaks["copies"] == 0.25


def test_mixed_precision_gathers_16_bits_in_each_pass_and_reduces_32():
    for rank in results(2)["llama_costs"]:
        assert 3.5 < rank["allgather"] < 4
        assert rank["reduce_scatter"] == 4


def test_a_weight_that_is_read_in_float32_is_gathered_so():
    assert results(2)["first_loss"] == pytest.approx([one_process("first_loss")] * 2, rel=2e-3)


def test_one_group_saves_the_shards_and_each_rank_reads_only_its_own():
    assert results(4)["own_rows"] == ((1, 1, True),) * 2 + ((1, 0, True),) * 2
