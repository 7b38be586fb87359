"""BatchNorm under every strategy: weights, running statistics and validation, in float64."""

import functools
from dataclasses import replace

import pytest
import torch
from batchnorm_jobs import Classifier, Job, efficientnet, images, small, train, train_all
from cases import ALL_CASES, MODES, SCHEDULES, assert_same_weights, is_due
from ranks import run_on

from shoal.strategies import Herring
from shoal.strategies.model.deferred_init import materialize

B0 = Job(efficientnet, size=33, samples=16)
SYNCED = {"ddp": True}


def jobs(world):
    named = {"b0 syncbn": replace(B0, strategy=SYNCED | {"chunks": 1})}
    for mode in MODES:
        for chunks in (1, 2) if ALL_CASES or world == 2 or mode == MODES[world % 3] else ():
            named[f"syncbn {chunks} {mode}"] = Job(
                strategy=SYNCED | {"chunks": chunks, "checkpoint": mode}
            )
        for i, schedule in enumerate(("gpipe", "zero_bubble", "zbv")):
            if ALL_CASES or mode == MODES[(i + world) % 3]:
                pipe = {"chunks": 3, "checkpoint": mode, "schedule": schedule}
                named[f"{schedule} {mode}"] = Job(strategy=pipe)
    for chunks in (1, 2):
        way = {"chunks": chunks, "checkpoint": MODES[(chunks + world) % 3]}
        named[f"fused {chunks}"] = Job(fused=True, strategy=SYNCED | way)
    named["herring"] = Job(strategy=SYNCED | {"chunks": 2, "reduce": Herring(ranks_per_machine=1)})
    replicas = {"stages": 2 if world == 4 else 1, "chunks": 2, "sync_bn": True}
    for i, schedule in enumerate(SCHEDULES):
        way = {"schedule": schedule, "checkpoint": MODES[(i + world) % 3]}
        if world == 4 or is_due(world, 0, schedule):
            named[f"replicas {schedule}"] = Job(strategy=replicas | way)
    pipe = {
        "chunks": 2,
        "checkpoint": MODES[world % 3],
        "balance": {2: [9, 10], 3: [3, 8, 8], 4: [1, 5, 6, 7]}[world],
    }
    named["b0 pipe"] = replace(B0, samples=11, strategy=pipe)
    turns = {"b0 syncbn": 3, "b0 pipe": 4}  # they are slow
    return {k: job for k, job in named.items() if ALL_CASES or turns.get(k, world) == world}


@functools.cache
def trained(world):
    named = jobs(world) | {"local": Job(strategy={"ddp": True, "sync_bn": False})}
    named["groups of one"] = Job(strategy=SYNCED | {"sync_bn_group_size": 1})
    local = {"stages": 2 if world == 4 else 1, "chunks": 1, "sync_bn": False}
    named["local replicas"] = Job(strategy=local)
    by_rank = run_on(world, train_all, list(named.values()))
    return dict(zip(named, zip(*by_rank, strict=True), strict=True))


@functools.cache
def single(job, chunks, mode="never"):
    return train(replace(job, strategy={"chunks": chunks, "checkpoint": mode}))


def assert_same_run(ranks, expected):
    assert_same_weights([rank["weights"] for rank in ranks], expected["weights"])
    for rank in ranks:
        torch.testing.assert_close(rank["scores"], expected["scores"], rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "name"), [(w, name) for w in (2, 3, 4) for name in jobs(w)])
def test_matches_one_process_with_the_same_chunks(world, name):
    job = jobs(world)[name]
    assert_same_run(trained(world)[name], single(job, job.strategy["chunks"]))


@pytest.mark.slow
@pytest.mark.gpu
def test_matches_one_process_on_nccl():
    by_rank = run_on(2, train_all, list(jobs(2).values()), backend="nccl")
    for job, ranks in zip(jobs(2).values(), zip(*by_rank, strict=True), strict=True):
        assert_same_run(ranks, single(job, job.strategy["chunks"]))


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3, 4])
def test_unsynchronised_ranks_differ_from_one_process_but_validate_one_model(world):
    ranks = trained(world)["local"]
    assert_same_run([*ranks, *trained(world)["groups of one"]], ranks[0])
    assert ranks[0]["scores"]["loss"][0] != pytest.approx(single(Job(), 1)["scores"]["loss"][0])
    assert ranks[0]["scores"]["loss"][1] == 7


@pytest.mark.slow
def test_unsynchronised_pipelines_do_as_data_parallel_ranks_do():
    for world, replicas in ((3, 3), (4, 2)):
        assert_same_run(trained(world)["local replicas"], trained(replicas)["local"][0])


@pytest.mark.parametrize("chunks", [1, 3])
def test_running_statistics_are_the_same_under_every_checkpoint_mode(chunks):
    assert_same_run([single(Job(), chunks, mode) for mode in MODES], single(Job(), chunks))


def test_chunks_are_normalised_alone_and_update_the_running_statistics_together():
    job = Job(samples=11)
    weights = single(job, 3)["weights"]
    module = materialize(Classifier(small)).double()
    norms = {i: layer for i, layer in enumerate(module.layers) if hasattr(layer, "running_mean")}
    seen = {i: [] for i in norms}
    for i, norm in norms.items():
        norm.register_forward_pre_hook(lambda _, args, i=i: seen[i].append(args[0].detach()))
    input, target = images(job, 11, 0).tensors
    loss, count = module.loss(torch.cat([module.layers(x) for x in input.split([4, 4, 3])]), target)
    (loss / count).backward()
    module.configure_optimizers().step()
    expected = dict(module.named_parameters())
    for (i, inputs), momentum in zip(seen.items(), [0.1, 0.3, 1.0, 0.1], strict=True):
        var, mean = torch.var_mean(torch.cat(inputs).transpose(0, 1).flatten(1), 1)
        expected[f"layers.{i}.running_mean"] = momentum * mean
        expected[f"layers.{i}.running_var"] = momentum * var + 1 - momentum
        expected[f"layers.{i}.num_batches_tracked"] = torch.tensor(1)
    assert_same_weights([weights], expected, tolerance=1e-12)


@pytest.mark.slow
def test_small_chunks_get_one_warning():
    [warning] = single(Job(), 3)["warnings"]
    assert warning.startswith("BatchNorm sees only 3 samples at a time")
    assert single(Job(), 1)["warnings"] == trained(2)["syncbn 1 never"][0]["warnings"] == []
