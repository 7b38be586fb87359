"""Steps whose samples meet, or that keep state, against stock Lightning on the whole batch."""

import functools
import inspect

import any_models
import pytest
import torch
import whole_steps
from cases import assert_same_weights, held_weights, make_trainer
from ranks import run_on
from whole_steps import PASSES, REFUSED, run, run_all

SPLITS = {
    "pipe": {"chunks": 3},
    "ddp": {"ddp": True, "chunks": 2},
    "fsdp": {"ddp": True, "chunks": 2, "shard": "all"},
}
JOBS = [(name, split) for name in PASSES for split in SPLITS]
stock = functools.cache(run)


@pytest.fixture(scope="module")
def on_two_ranks():
    jobs = [*JOBS, *((name, "pipe") for name in REFUSED)]
    by_rank = run_on(2, run_all, [(name, SPLITS[split]) for name, split in jobs])
    return dict(zip(jobs, zip(*by_rank, strict=True), strict=True))


def check(name, ranks):
    assert [rank.get("refusal") for rank in ranks] == [None] * len(ranks)
    assert_same_weights([rank["weights"] for rank in ranks], stock(name)["weights"])
    for rank in ranks:
        for key, tolerance in (("attributes", 1e-9), ("logged", 1e-6)):
            torch.testing.assert_close(rank[key], stock(name)[key], rtol=0, atol=tolerance)
    assert ranks[0]["passes"] == PASSES[name] or name == "one_rank_reads"
    assert len(ranks[0]["said"]) == PASSES[name] - 1


@pytest.mark.parametrize("name", PASSES)
def test_one_device_with_chunks(name):
    check(name, [run(name, {"chunks": 4})])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "split"), JOBS)
def test_two_ranks(on_two_ranks, name, split):
    check(name, on_two_ranks[name, split])


def test_a_second_pass_is_told_once_with_the_operation_and_the_line():
    lines, first = inspect.getsourcelines(whole_steps.worst_samples)
    [said] = run("worst_samples", {"chunks": 2})["said"]
    assert f"sort at {whole_steps.__file__}:{first + len(lines) - 1} needs the whole batch" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_every_rank_refuses_before_a_weight_changes(on_two_ranks, name):
    for rank in on_two_ranks[name, "pipe"]:
        assert REFUSED[name] in rank["refusal"]
        assert rank["steps"] == 0


def test_a_kept_view_of_a_weight_is_refused_once_it_would_be_stale():
    found = run("keeps_a_view", {"chunks": 2})
    assert "a view of a weight that an earlier step has kept" in found["refusal"]
    assert found["steps"] == 1


def test_a_gradient_that_was_not_kept_is_refused_with_the_line():
    found = run("reads_late", {"chunks": 2})
    assert f"the gradient of a weight at {whole_steps.__file__}:" in found["refusal"]
    assert found["steps"] == 2


def test_a_closure_that_is_called_again_adds_to_the_accumulated_gradients():
    assert_same_weights([run("lbfgs", {"chunks": 2})["weights"]], stock("lbfgs")["weights"])


def test_a_gradient_penalty_takes_a_batch_of_one_sample():
    results, batches = (
        [],
        [(torch.randn(n, 8, dtype=torch.float64), torch.zeros(n)) for n in (4, 1)],
    )
    for options in ({"stock": True}, {"strategy": {"chunks": 2, "checkpoint": "always"}}):
        torch.manual_seed(0)
        trainer = make_trainer(**options, limit_val_batches=0)
        trainer.fit(any_models.GradientPenalty(), torch.utils.data.DataLoader(batches, None))
        results.append(held_weights(trainer))
    assert_same_weights(results[1:], results[0])
