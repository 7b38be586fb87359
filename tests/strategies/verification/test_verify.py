"""`verify` passes what is exact, and names the cause of what is not."""

import pytest
import torch
from ranks import run_on
from verify_jobs import Net, check, check_all

from shoal.strategies import ShoalError, SingleStrategy, verify
from shoal.strategies.verification.trace import distance, sketch


def causes(verdict):
    return [cause.part for cause in verdict.causes]


@pytest.mark.parametrize("kind", ["plain", "dropout", "centre", "contrastive", "inject", "median"])
def test_an_exact_job_agrees(kind):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    verdict = check(kind, {"chunks": 5, "checkpoint": "always"}, **options)
    assert verdict
    assert verdict.largest.size < 1e-12
    assert "for 3 steps in float64" in str(verdict)
    assert "6 gradients, 6 weights, 1 validation metric" in str(verdict)


@pytest.mark.parametrize(
    ("kind", "first", "cause", "words"),
    [
        ("capacity", (1, "loss", ""), "chunks", "net.1 (Capacity) mixes the samples"),
        ("batch_norm", (1, "loss", ""), "chunks", "one micro-batch, first in net.1"),
        ("noise", (1, "loss", ""), "randomness", "draws random numbers"),
    ],
)
def test_a_difference_is_named(kind, first, cause, words):
    verdict = check(kind, {"chunks": 3})
    assert not verdict
    assert (verdict.largest.key, causes(verdict)) == (first, [cause])
    assert words in str(verdict)


def test_a_model_that_float64_breaks_runs_in_float32():
    verdict = check("float32", {"chunks": 3})
    assert (verdict.agrees, verdict.tolerance) == (True, 1e-3)
    assert "It does not run in float64" in str(verdict)


def test_the_script_goes_on_as_it_was():
    module, batches = Net("dropout"), [(torch.ones(4, 3), torch.zeros(4).long())] * 3
    before, rng = [p.clone() for p in module.parameters()], torch.get_rng_state()
    loader = torch.utils.data.DataLoader(batches, None)
    assert verify(module, loader, strategy=SingleStrategy(2), accelerator="cpu")
    assert all(map(torch.equal, module.parameters(), before))
    assert torch.equal(torch.get_rng_state(), rng)
    assert torch.nn.functional.dropout(torch.ones(99)).min() == 0


def test_a_loss_that_is_not_finite_does_not_pass():
    with pytest.raises(ShoalError, match="not finite in step 1"):
        check("nan", {"chunks": 2})


def test_another_kind_of_strategy_is_refused():
    with pytest.raises(ShoalError, match="one of Shoal's strategies"):
        verify(Net("plain"), strategy="ddp")


def test_a_sketch_sees_one_element_in_two_million():
    tensor = torch.ones(2_000_001)
    changed = tensor.clone()
    changed[-1] += 100
    exact = float((changed - tensor).norm() / tensor.norm())
    assert exact / 100 < distance(sketch(changed), sketch(tensor)) < 5 * exact
    assert distance(sketch(1.001 * tensor), sketch(tensor)) == pytest.approx(1e-3, rel=0.01)


PIPE, DDP, SPLIT = {"chunks": 3}, {"ddp": True}, {"against": "split"}
ON_RANKS = {
    2: [
        ("plain", PIPE | {"checkpoint": "always"}, {}, []),
        ("dropout", DDP | {"chunks": 2}, {"accumulate_grad_batches": 2}, []),
        ("batch_norm", DDP, {}, []),
        ("batch_norm", DDP | {"sync_bn": False}, {}, ["replicas"]),
        ("capacity", DDP | {"chunks": 2}, {}, ["chunks", "replicas"]),
        ("normalised", PIPE, {}, ["stages"]),
        ("forgets", DDP | {"shard": "optimizer"}, {}, ["sharding"]),
        ("forgets", DDP | {"shard": "all"}, {}, []),
        ("plain", PIPE, SPLIT, []),
        ("capacity", PIPE, SPLIT, ["chunks"]),
        ("normalised", PIPE | {"balance": [2, 1]}, SPLIT, ["stages"]),
    ],
    4: [
        ("batch_norm", {"stages": 2, "chunks": 1, "sync_bn": False}, {}, ["replicas"]),
        ("normalised", {"stages": 2, "chunks": 2}, {}, ["stages"]),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "backend"),
    [
        *((world, "gloo") for world in ON_RANKS),
        pytest.param(2, "nccl", marks=pytest.mark.gpu),
    ],
)
def test_every_rank_learns_which_part_of_the_split_is_the_cause(world, backend):
    jobs = ON_RANKS[world]
    for verdicts in run_on(world, check_all, [job[:3] for job in jobs], backend=backend):
        assert [causes(verdict) for verdict in verdicts] == [job[3] for job in jobs]
        assert list(map(bool, verdicts)) == [not job[3] for job in jobs]
