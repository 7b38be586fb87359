"""Metrics, averaged weights and other state, from the command line and across splits."""

import pytest
import stateful
import torch
from cases import assert_same_weights
from commands import at_step, finish, shoal, summary_of, train
from safetensors.torch import load_file
from torchmetrics.functional import auroc, f1_score

from shoal.trainer.checkpoints import catalog, load_weights
from shoal.trainer.checkpoints.weights import initialise

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

MODEL = "model._target_=stateful.net trainer.precision=64-true optimizer.lr=0.05 optimizer.eps=1e-3"
JOB = f"{MODEL} data._target_=stateful.both data.batch_size=10"
CALLBACKS = "+callbacks.average._target_=lightning.pytorch.callbacks"


def outputs_of(weights):
    model, (x, y) = stateful.net().double(), stateful.both()[1].tensors
    model.load_state_dict(weights)
    return model(x.double()).detach(), y


@pytest.mark.parametrize("split", ["strategy=pipe chunks=5", "strategy=ddp chunks=2"])
def test_a_tasks_metrics_are_those_of_the_whole_evaluation(split):
    line = f"{JOB} task._target_=stateful.Scored trainer.max_steps=6 data.val_batch_size=12"
    summary = finish(f"{line} {split}")
    out, y = outputs_of(load_weights("run"))
    options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
    assert summary["val_auroc"] == pytest.approx(float(auroc(out.softmax(1), y, **options)))
    assert summary["val_f1"] == pytest.approx(float(f1_score(out, y, **options)))
    medians = 12 * out[:12].median() + 11 * out[12:].median()  # a plain value is of each batch
    assert summary["val_median"] == pytest.approx(float(medians) / 23)


def test_torchs_own_loss_divides_by_the_whole_batchs_class_weights():
    line = f"{JOB} task._target_=stateful.weighted_loss trainer.max_steps=4"
    finish(line, "whole")
    summary = finish(f"{line} strategy=pipe chunks=5")
    assert_same_weights([load_weights("run")], load_weights("whole"))
    expected = stateful.weighted_loss().double()(*outputs_of(load_weights("run")))
    assert summary["val_loss"] == pytest.approx(float(expected))


@pytest.mark.parametrize(
    "callback",
    [
        f"{CALLBACKS}.EMAWeightAveraging +callbacks.average.decay=0.8",
        f"{CALLBACKS}.StochasticWeightAveraging +callbacks.average.swa_lrs=0.02 "
        "+callbacks.average.swa_epoch_start=2 scheduler=constant",
    ],
    ids=["ema", "swa"],
)
def test_averaged_weights_are_saved_resumed_under_another_split_and_exported(callback):
    line = f"{JOB} task=classification trainer.max_epochs=4 {callback}"
    expected = finish(line, "whole")
    assert train(f"{line} strategy=pipe chunks=3 run_dir=run {at_step(8)}").code == 130
    assert train(f"resume=run strategy=fsdp {at_step(10)}").code == 130
    assert train("resume=run strategy=ddp").code == 0
    assert shoal("export run run.safetensors").code == 0
    exported = load_file("run.safetensors")
    assert_same_weights([exported], load_weights("whole"))
    loss = torch.nn.functional.cross_entropy(*outputs_of(exported))
    assert summary_of("run")["val_loss"] == pytest.approx(float(loss))
    assert expected["val_loss"] == pytest.approx(float(loss))


def test_a_data_modules_state_is_restored():
    line = f"{MODEL} data._target_=stateful.Curriculum task=classification trainer.max_steps=8"
    finish(line, "whole")
    assert train(f"{line} strategy=ddp run_dir=run {at_step(3)}").code == 130
    assert train("resume=run strategy=single").code == 0
    assert_same_weights([load_weights("run")], load_weights("whole"))


def test_lightnings_warning_about_the_users_code_reaches_the_terminal():
    line = "model._target_=stateful.WithTypo data._target_=stateful.both trainer.max_steps=1"
    notes = [text for text in train(line).out.splitlines() if "Lightning warns" in text]
    assert len(notes) == 1
    assert "unsupported keys in the optimizer configuration: {'scheduler'}" in notes[0]


def test_a_mean_loss_resumes_to_the_bit_with_rare_buffers_and_growing_extra_state():
    line = "model._target_=stateful.Journalled data._target_=stateful.both data.batch_size=10"
    line += " strategy=ddp trainer.limit_val_batches=0 trainer.max_steps=4 save_every_n_steps=2"
    finish(line, "whole")
    assert train("resume=whole/checkpoints/step_2 run_dir=run").code == 0
    found, expected = load_weights("run"), load_weights("whole")
    assert {key: found[key].tolist() for key in found} == {
        k: t.tolist() for k, t in expected.items()
    }
    model = stateful.Journalled()
    initialise(model, str(catalog.find("run").folder), None)
    assert model.net[1].steps == [0, 1, 2, 3]
