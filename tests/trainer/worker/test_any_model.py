"""Users' models, steps and batches as they are, from the command line."""

import csv
import math

import pytest
import torch
import toys
from cases import assert_same_weights
from commands import finish, shoal, summary_of, train
from configs import run_spec

from shoal.models import TransformerLM
from shoal.strategies import ShoalError
from shoal.trainer import tasks
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.worker import model_inputs
from shoal.trainer.worker.lightning_module import build_module

pytestmark = pytest.mark.usefixtures("scratch")

COUNTING = "data._target_=toys.counting data.batch_size=6 trainer.precision=64-true"
REPORTING = "model._target_=any_models.Plateau data._target_=any_models.points data.batch_size=8"


@pytest.mark.parametrize(
    "wrap", [lambda x: (x, None), lambda x: {"hidden": x[:1], "logits": x}, lambda x: [x[0, 0], x]]
)
def test_a_task_finds_the_predictions_in_any_output(wrap):
    logits, labels, task = torch.randn(4, 3), torch.arange(4) % 3, tasks.Classification()
    assert task.loss(wrap(logits), labels) == task.loss(logits, labels)
    assert task.metrics(wrap(logits), labels) == task.metrics(logits, labels)


@pytest.mark.parametrize("form", ["aligned", "unlabelled", "shifted_dict"])
def test_a_language_models_targets_are_the_next_tokens_in_any_form(form):
    batch = torch.utils.data.default_collate(toys.counting(form)[:2])
    input, target = model_inputs.split(TransformerLM(7, 7), tasks.LanguageModel(), batch, None)
    assert input[target >= 0].tolist() == [0, 1, 2, 3] * 2
    assert target[target >= 0].tolist() == [1, 2, 3, 4] * 2


def test_padding_on_the_left_is_refused_for_a_model_that_takes_no_mask():
    batch = {"input_ids": torch.ones(1, 3).long(), "attention_mask": torch.tensor([[0, 1, 1]])}
    with pytest.raises(ShoalError, match="padded on the left"):
        model_inputs.split(TransformerLM(7, 7), tasks.LanguageModel(), batch, None)


@pytest.mark.parametrize(
    ("model", "argument"), [("any_models.GPT", "targets"), ("toys.TakesTargetsForNothing", None)]
)
def test_only_a_model_that_computes_a_loss_gets_the_target(model, argument):
    assert run_spec(f"model._target_={model} {COUNTING}").target_argument == argument


def test_a_loss_beside_the_predictions_is_not_dropped():
    module, model = build_module(run_spec(f"model._target_=toys.WithAux {COUNTING}"))
    output = torch.ones(2, 3, 7, requires_grad=True), torch.ones((), requires_grad=True)
    with pytest.raises(ShoalError, match=r"WithAux gives output\[1\] beside its predictions"):
        module.loss(output, torch.zeros(2, 3).long())
    assert module.layers is model


@pytest.mark.slow
def test_a_model_with_its_own_loss_gives_one_result_under_every_strategy():
    line = f"model._target_=any_models.GPT {COUNTING} +data.form=aligned trainer.max_steps=30"
    splits = (
        "chunks=1",
        "strategy=pipe chunks=4 timeline=true",
        "strategy=ddp chunks=2 checkpoint=always",
    )
    for i, split in enumerate(splits):
        assert (
            shoal(f"train {line} optimizer.lr=0.03 optimizer.eps=1e-3 {split} run_dir=run{i}").code
            == 0
        )
        assert_same_weights([load_weights(f"run{i}")], load_weights("run0"), tolerance=1e-8)
    assert summary_of("run1")["val_loss"] < math.log(2)
    assert "transformer.h.0.qkv.weight" in load_weights("run1")


@pytest.mark.slow
def test_a_lightning_module_runs_its_own_steps_and_optimizer_and_resumes():
    line = f"{REPORTING} trainer.precision=64-true trainer.log_every_n_steps=1 logger=csv"
    whole = train(f"{line} trainer.max_epochs=4 optimizer.lr=123 run_dir=run")
    assert (whole.code, whole.err) == (0, "")
    assert "optimizer.lr has no effect: Plateau.configure_optimizers is used" in whole.out
    assert "accuracy" in next(text for text in whole.out.splitlines() if text.startswith("step 1"))
    with open("run/metrics.csv") as file:
        rates = [float(row["rate"]) for row in csv.DictReader(file) if row["rate"]]
    assert sorted(set(rates)) == pytest.approx([0.05, 0.1, 0.2])

    assert (
        shoal(f"train {line} trainer.max_epochs=3 strategy=pipe chunks=3 run_dir=split").code == 0
    )
    assert shoal("train resume=split strategy=ddp trainer.max_epochs=4").code == 0
    assert_same_weights([load_weights("split")], load_weights("run"))
    assert shoal("eval split strategy=pipe run_dir=scored").code == 0
    for key in ("val_loss", "val_auroc", "val_right"):
        for run in ("split", "scored"):
            assert summary_of(run)[key] == pytest.approx(summary_of("run")[key], abs=1e-6)


@pytest.mark.slow
def test_a_gan_of_the_old_package_resumes_with_both_optimizers_under_other_strategies():
    line = "model._target_=small_projects.old_gan data._target_=small_projects.OldData"
    line += " trainer.precision=64-true +callbacks.timer._target_=pytorch_lightning.callbacks.Timer"
    assert finish(f"{line} trainer.max_epochs=4", "whole")["steps"] == 4 * 3 * 2
    finish(f"{line} trainer.max_steps=8 strategy=pipe chunks=2")
    for more in ("strategy=fsdp trainer.max_steps=14", "strategy=ddp trainer.max_steps=24"):
        assert (outcome := train(f"resume=run {more}")).code == 0, outcome.err
    assert_same_weights([load_weights("run")], load_weights("whole"))


@pytest.mark.slow
def test_the_planner_lists_pipelines_of_a_model_with_its_own_forward():
    outcome = shoal(f"plan {REPORTING} plan.seconds=0.1 plan.top=99")
    assert (outcome.code, outcome.err) == (0, "")
    assert "zero_bubble" in outcome.out


@pytest.mark.slow
def test_named_blocks_reach_the_strategy():
    line = f"model._target_=any_models.GPT {COUNTING} trainer.max_steps=1 strategy=pipe"
    assert sum(finish(f"{line} model.layers=6 strategy.blocks=[h.*]")["balance"]) == 6


def test_a_model_in_eval_mode_gets_a_notice():
    outcome = train(f"model._target_=any_models.in_eval_mode {COUNTING} trainer.max_steps=1")
    assert "GPT is in eval mode" in outcome.out
