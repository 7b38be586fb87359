"""Four ranks' parts of a batch, against torch's BatchNorm on the whole of it."""

from dataclasses import replace
from types import SimpleNamespace

import fused_kernels
import pytest
import syncbn_jobs
import torch
from batchnorm_jobs import small
from cases import assert_same_weights
from ranks import run_on
from syncbn_jobs import Trial, passes

from shoal.strategies import convert_sync_batchnorm, revert_sync_batchnorm
from shoal.strategies.parallel.batchnorm import fused
from shoal.strategies.parallel.batchnorm.exchange import Exchange
from shoal.strategies.parallel.batchnorm.patching import patch_batch_norms
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FAR = Trial((16, 0, 8, 8), (8, 96, 96), dtype=torch.float32, offset=1000)
TRIALS = {
    "1d": Trial(shape=(5,)),
    "1d with length": Trial(shape=(5, 7)),
    "2d": Trial(),
    "3d": Trial(shape=(5, 2, 4, 3)),
    "channels-last": Trial(channels_last=True),
    "empty ranks": Trial((0, 4, 0, 3)),
    "one value each": Trial((1, 1, 1, 1), (5,)),
    "not affine": Trial(options=(("affine", False),)),
    "cumulative": Trial(options=(("momentum", None),)),
    "no running statistics": Trial(options=(("track_running_stats", False),)),
    "subclass": Trial(subclass=True),
    "groups": Trial(group_size=2),
    "groups over gloo": Trial((0, 2, 5, 1), group_size=2, shared_memory=False),
    "bf16": Trial(dtype=torch.bfloat16, channels_last=True),
    "float16": Trial((0, 4, 1, 3), dtype=torch.float16),
    "bf16 layer": Trial((0, 301, 1, 3), (64,), dtype=torch.bfloat16, autocast=False),
    "float32, empty ranks": Trial((0, 0, 9, 1), (64,), dtype=torch.float32),
    "cumulative, empty ranks": Trial((0, 4, 1, 0), (5,), options=(("momentum", None),)),
    "hardly any eps": Trial((1, 1, 1, 1), (5,), options=(("eps", 1e-50),), dtype=torch.float32),
    "far from zero": FAR,
    "far from zero, channels-last": replace(FAR, channels_last=True),
}
TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@pytest.fixture(scope="module")
def ranks():
    return run_on(4, syncbn_jobs.everything, list(TRIALS.values()))


def assert_as_one_batch(results, trial):
    """Errors are measured against float64, as shares of each tensor's largest value."""
    for first in range(0, len(results), trial.group_size):
        group = results[first : first + trial.group_size]
        x, grad = (part[trial.rows(first, trial.group_size)].double() for part in trial.data())
        expected = passes(trial.layer().double(), x, grad)
        pairs = [
            (torch.cat([r[key] for r in group]), expected[key]) for key in ("output", "input_grad")
        ]
        assert {actual.dtype for actual, _ in pairs} == {trial.dtype}
        pairs += [
            (sum(r["grads"][name] for r in group), g) for name, g in expected["grads"].items()
        ]
        pairs += [(r["buffers"][name], b) for r in group for name, b in expected["buffers"].items()]
        for result in group[1:]:
            torch.testing.assert_close(result["buffers"], group[0]["buffers"], rtol=0, atol=0)
        for actual, wanted in pairs:
            limit = TOLERANCES[trial.dtype] * wanted.abs().max().item()
            torch.testing.assert_close(actual.double(), wanted.double(), rtol=0, atol=limit)


@pytest.mark.parametrize("kernels", ["trials", "fused"])
@pytest.mark.parametrize("name", TRIALS)
def test_equals_batch_norm_on_the_groups_samples(ranks, name, kernels):
    assert_as_one_batch([rank[kernels][list(TRIALS).index(name)] for rank in ranks], TRIALS[name])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("samples", [0, 1])
def test_too_few_values_leave_the_running_statistics(device, is_fused, is_pooled, samples):
    layer, pool = torch.nn.BatchNorm1d(2, momentum=0.5, device=device), PendingUpdates()
    exchange = object.__new__(Exchange)
    exchange.size = 1
    kernel = SyncKernel(exchange, is_fused)
    with (
        fused_kernels.as_on_cuda(),
        patch_batch_norms([layer], kernel, pool if is_pooled else None),
    ):
        layer(torch.full((samples, 2), 4.0, device=device))
    pool.finish()
    assert layer.running_mean.tolist() == [2.0 * samples] * 2
    assert layer.running_var.tolist() == [1.0] * 2


@pytest.mark.parametrize("device", DEVICES)
def test_the_fused_merge_takes_an_empty_first_rank_and_counts_beyond_32_bits(device):
    others = torch.tensor([[mean, 1.0, 2.0**30] for mean in (2, 4, 2, 4)], device=device)
    exchange = SimpleNamespace(gather=lambda row: torch.cat([row[None], others]))
    _, moments = fused.statistics(others[:0, :1], torch.float32, 1e-9, None, exchange)
    assert [each.item() for each in moments[:3]] == pytest.approx([3, 2, 2**32])


@pytest.mark.gpu
def test_equals_batch_norm_on_nccl():
    trials = [
        replace(t, sizes=(t.sizes[0], sum(t.sizes[1:])), group_size=2) for t in TRIALS.values()
    ]
    by_rank = run_on(2, syncbn_jobs.run_trials, trials, backend="nccl")
    for trial, results in zip(trials, zip(*by_rank, strict=True), strict=True):
        assert_as_one_batch(results, trial)


def test_one_message_in_each_pass_and_none_in_eval_mode(ranks):
    ways = ("board", "all_to_all_single")
    assert ranks[0]["messages"] == [[{way: 3}, {way: 6}, {}] for way in ways]


def test_shared_memory_holds_up_when_ranks_run_unevenly(ranks):
    assert [rank["delays"] for rank in ranks] == [True] * 4


def test_the_plugin_under_lightnings_own_ddp(ranks):
    assert_same_weights([rank["stock"] for rank in ranks], syncbn_jobs.under_stock_ddp())


def test_a_copied_or_pickled_layer_is_a_layer_of_its_own(ranks):
    assert [rank["copies"] for rank in ranks] == [[1.5, 11.5, 11.5]] * 4


def test_a_peer_that_strays_stalls_or_dies_is_named_and_not_waited_for():
    strays, stalls, leaves = run_on(2, syncbn_jobs.lose_the_peer, timeout=60)[0]
    assert strays.startswith("RuntimeError: Rank 1 is at another BatchNorm layer")
    assert stalls.startswith("TimeoutError: Rank 1 did not reach")
    assert leaves.startswith("ConnectionError: Rank 1 has gone")


def test_converting_changes_neither_keys_nor_classes_nor_one_process():
    model, x = small(), torch.randn(4, 3, 8, 8)
    before = (list(model.state_dict()), [type(part) for part in model.modules()])
    expected = model(x)
    convert_sync_batchnorm(model)
    assert (list(model.state_dict()), [type(part) for part in model.modules()]) == before
    torch.testing.assert_close(model(x), expected)
    assert not any("forward" in vars(part) for part in revert_sync_batchnorm(model).modules())
