"""Under 16-mixed, an overflow anywhere makes every rank skip that step, as one process does."""

import pytest
import torch
from cases import assert_same_weights
from lightning.pytorch.plugins import MixedPrecision
from overflow_jobs import train, train_all
from ranks import run_on

from shoal.strategies import Herring
from shoal.strategies.runtime.loss_scale import LossScale

PIPE, CLIPPED = {"chunks": 2, "balance": [5, 5]}, {"gradient_clip_val": 0.1}
JOBS = {
    2: [
        (PIPE | {"schedule": "1f1b"}, {}),
        (PIPE | {"schedule": "gpipe"}, {"layer": -1}),
        (PIPE | {"schedule": "zero_bubble", "checkpoint": "always"}, CLIPPED),
        (PIPE | {"schedule": "zbv", "balance": [3, 2, 2, 3]}, {"fused": True} | CLIPPED),
        ({"ddp": True, "chunks": 2}, CLIPPED),
        ({"ddp": True, "reduce": Herring(ranks_per_machine=1)}, {"fused": True}),
        ({"ddp": True, "shard": "optimizer"}, {"fused": True}),
        ({"ddp": True, "shard": "all"}, CLIPPED),
        ({"ddp": True, "shard": "all", "chunks": 2}, {"fused": True}),
    ],
    4: [(PIPE | {"stages": 2}, CLIPPED)],
}
FLOAT16 = 2e-4  # the weights move by a hundred times as much


def assert_skips(ranks, expected):
    for rank in (*ranks, expected):
        assert rank["stepped"] == [True, False, True, True]
        assert [scale / rank["scales"][0] for scale in rank["scales"]] == [1, 0.5, 0.5, 0.5]
    assert {rank["scales"][0] for rank in ranks} == {4096}
    assert_same_weights([rank["weights"] for rank in ranks], expected["weights"], FLOAT16)


@pytest.mark.parametrize("options", [{}, CLIPPED])
def test_micro_batches_skip_as_a_stock_trainer_does(options):
    assert_skips([train({"chunks": 2}, **options)], train({}, stock=True, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "backend"), [(2, "gloo"), (4, "gloo"), pytest.param(2, "nccl", marks=pytest.mark.gpu)]
)
def test_all_ranks_skip_the_same_step(world, backend):
    by_rank = run_on(world, train_all, JOBS[world], backend=backend)
    for (_, options), *ranks in zip(JOBS[world], *by_rank, strict=True):
        assert_skips(ranks, train({"chunks": 2}, **options))


def test_the_scale_of_a_summed_loss_in_an_older_checkpoint_is_not_taken_over():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4096.0))
    older = plugin.state_dict() | {"scale": 2.0}
    LossScale(plugin, torch.device("cpu"), lambda flag: flag)
    plugin.load_state_dict(older)
    assert plugin.scaler.get_scale() == 4096
    plugin.load_state_dict(plugin.state_dict() | {"scale": 8.0})
    assert plugin.scaler.get_scale() == 8
