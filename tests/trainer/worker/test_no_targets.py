"""A mean over no targets is no loss: neither one of 0, nor divergence."""

import math
from pathlib import Path

import pytest
from commands import scalars, shoal, summary_of, train

from shoal.trainer.checkpoints import catalog
from shoal.trainer.commands.hydra_job import _objective_value

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.slow]

JOB = (
    "model.layers=2 model.dim=16 model.vocab_size=16 model.max_len=8 data._target_=mishaps.answers "
    "data.batch_size=2 data.shuffle=false trainer.log_every_n_steps=1 run_dir=run"
)


@pytest.mark.parametrize("strategy", ["strategy=pipe chunks=2", "strategy=fsdp"])
def test_steps_and_validation_batches_without_targets_are_left_out(strategy):
    outcome = train(f"{JOB} {strategy} +data.train=nnynnn +data.held=nnyn trainer.max_steps=3")
    assert (outcome.code, outcome.out.count("/s  no targets")) == (0, 2), outcome.err
    summary, losses = summary_of("run"), scalars("run")["train/loss"]
    assert losses == {2: pytest.approx(summary["train_loss"])}
    assert [summary["train_loss"], summary["val_loss"]] == pytest.approx(
        [math.log(16)] * 2, abs=0.5
    )
    assert catalog.find("run").metadata.train_loss is None


def test_validation_data_without_targets_gives_no_score():
    outcome = train(f"{JOB} +data.train=yy +data.held=nn trainer.max_steps=1")
    summary = summary_of("run")
    assert (outcome.code, summary["val_loss"], summary["best"]) == (0, None, None)
    assert ("val/loss" in scalars("run"), catalog.best(Path("run"))) == (False, None)
    assert math.isnan(_objective_value(summary, None))
    assert "validation data has no targets" in shoal("eval run").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("+data.train=yy +data.held=nn callbacks=early_stopping", "validation data has no targets"),
        ("+data.train=yy +data.held=nn scheduler=plateau", "validation data has no targets"),
        ("+data.train=nn +data.held=yy", "nothing is learnt"),
    ],
)
def test_a_run_that_needs_them_is_refused(line, cause):
    assert cause in train(f"{JOB} {line} trainer.max_steps=3 logger=none").err
