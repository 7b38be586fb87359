"""`compile=True` against the same job without it."""

from dataclasses import replace

import pytest
import torch
from cases import MODES, SCHEDULES, Case, assert_same_weights, train, train_all
from ranks import run_on

from shoal.strategies import ShoalError

UNEVEN = Case("dropout", ((7, 6), (8, 9), (11, 6), (14, 4), (9, 12)), padding=True, fused_head=True)


@pytest.fixture(autouse=True)
def no_graphs_yet():
    torch.compiler.reset()


@pytest.mark.slow
def test_a_repeated_block_is_compiled_once_and_new_shapes_once_more():
    graphs = []

    def backend(graph, inputs):
        graphs.append((torch.is_grad_enabled(), graph.code))
        return graph

    case = replace(UNEVEN, trainer=(("limit_val_batches", 0),)).under(chunks=3)
    found = train(case.under(compile={"backend": backend}))
    assert_same_weights([found["weights"]], train(case)["weights"])
    # For the first shape, for any number of samples, and for any length too.
    assert sum("scaled_dot_product" in code for _, code in graphs) == 3


def test_a_setting_that_is_not_one_is_refused():
    with pytest.raises(ShoalError, match="Try compile=True"):
        train(Case().under(compile="max-autotune"))


def test_a_failure_names_the_block_and_the_way_out():
    def backend(graph, inputs):
        raise OSError("no compiler")

    with pytest.raises(ShoalError, match=r"(?s)failed on embed.*no compiler.*Try compile=false"):
        train(Case().under(compile={"backend": backend}))


@pytest.mark.slow
def test_every_strategy_and_schedule_gives_the_result_of_one_process():
    case = replace(UNEVEN, batches=((7, 6), (8, 6)), trainer=(("limit_val_batches", 1),))
    splits = [{"schedule": schedule} for schedule in SCHEDULES]
    jobs = [
        case.under(**split, chunks=3, checkpoint=MODES[i % 3], compile={"backend": "aot_eager"})
        for i, split in enumerate(splits)
    ]
    # Replicas draw other masks than one process.
    plain = replace(jobs[0], model="tied", strategy={"compile": {"backend": "aot_eager"}})
    jobs += [plain.under(ddp=True), plain.under(ddp=True, shard="all", checkpoint="always")]
    for job, *ranks in zip(jobs, *run_on(2, train_all, jobs, timeout=500), strict=True):
        expected = train(replace(job, strategy={"chunks": 3}))
        assert_same_weights([rank["weights"] for rank in ranks], expected["weights"])
        torch.testing.assert_close(ranks[0]["validations"], expected["validations"])
