"""The strategy with Lightning's own callbacks and commands, and none of Shoal's trainer."""

import pytest
import stock_trainer_jobs
import torch
from cases import Case, Module, assert_same_weights, held_weights, loaders, make_trainer
from ranks import run_on

from shoal.strategies import ShoalError


@pytest.fixture(scope="module")
def ranks():
    return run_on(2, stock_trainer_jobs.everything)


@pytest.mark.slow
def test_model_checkpoint_saves_every_stage_and_its_optimizer_state(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, expected = ranks[0]["checkpoint"], stock_trainer_jobs.saved_checkpoint({})
    assert_same_weights([saved["state_dict"]], expected["state_dict"])
    states = (each["optimizer_states"][0]["state"] for each in (saved, expected))
    torch.testing.assert_close(*states, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_checkpoint_resumes_under_another_split(ranks):
    trainer = make_trainer(max_epochs=2)
    trainer.fit(Module(stock_trainer_jobs.TIED), *loaders(stock_trainer_jobs.TIED))
    assert_same_weights([rank["resumed"] for rank in ranks], held_weights(trainer))


@pytest.mark.slow
def test_a_shuffling_loader_gives_the_batches_of_one_process(ranks):
    assert_same_weights([rank["shuffled"] for rank in ranks], stock_trainer_jobs.shuffled({}))


@pytest.mark.slow
def test_testing_without_fitting(ranks):
    assert [rank["tested"] for rank in ranks] == [
        pytest.approx(stock_trainer_jobs.tested({}), rel=1e-6)
    ] * 2


@pytest.mark.slow
def test_early_stopping_stops_every_rank(ranks):
    assert [rank["stopped_early"] for rank in ranks] == [6, 6]


@pytest.mark.slow
def test_the_measured_balance_counts_the_loss(ranks):
    assert [rank["balance"] for rank in ranks] == [[5, 2], [5, 2]]


@pytest.mark.slow
def test_ranks_that_read_different_batches_are_stopped(ranks):
    assert all("read different batches" in rank["unlike_batches"] for rank in ranks)


@pytest.mark.slow
def test_one_ranks_part_does_not_pass_for_the_whole_model(ranks):
    assert all("trainer.save_checkpoint" in rank["whole_model"] for rank in ranks)


class Manual(Module):
    automatic_optimization = False


class NoLoss(Module):
    loss = None


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (Manual, {}, "Remove automatic_optimization = False from Manual"),
        (NoLoss, {}, "NoLoss has no training_step and no loss method"),
        (Module, {"precision": "16-true"}, "Try precision=16-mixed"),
    ],
)
def test_what_a_strategy_cannot_honour_is_refused(module, options, words):
    with pytest.raises(ShoalError, match=words):
        make_trainer(**options).fit(module(Case()), *loaders(Case()))
