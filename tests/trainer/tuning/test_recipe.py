"""Freezing, groups, schedulers, mixup and the monitored metric."""

import csv
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import assert_same_weights
from commands import TINY, at_step, finish, make_photos, scalars, shoal, summary_of, train
from configs import parsed, run_spec
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import materialize
from shoal.trainer.checkpoints import catalog, load_weights
from shoal.trainer.tasks import Classification
from shoal.trainer.tuning.freezing import freeze
from shoal.trainer.worker.builders import build_model, build_optimization

pytestmark = pytest.mark.usefixtures("scratch")

PHOTOS = (
    "model=mobilenet_v2 data=image_folder data.path=photos data.image_size=32 data.batch_size=6"
)


def optimization(line):
    spec = run_spec(f"{TINY} {line}")
    model = build_model(spec.config, None, None)
    return model, build_optimization(spec.config, model, model.parameters(), 10)


def test_each_parameter_gets_its_first_rule_and_norms_and_biases_no_decay():
    rules = "param_groups=[{match:head.norm,lr:0.5},{match:head,lr:1e-1,weight_decay:0.2}]"
    model, built = optimization(f"{rules} decay_norms_and_biases=false scheduler=constant")
    groups = built["optimizer"].param_groups
    own = {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    assert own == {
        p: (
            0.5 if "head.norm" in name else 0.1 if "head" in name else 0.003,
            0 if p.dim() == 1 else 0.2 if "head" in name else 0.01,
        )
        for name, p in model.named_parameters()
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("freeze=embd", "Try freeze=embed"),
        ("freeze=*", "no parameter to train"),
        ("param_groups=[{match:head,lrr:1}]", "sets lrr"),
        ("param_groups=[{lr:1}]", "needs a pattern"),
        ("param_groups=[{match:head,lr:1},{match:head.norm,lr:2}]", "narrower rule first"),
        ("+scheduler.interval=epoch", "Try scheduler.interval=step"),
        ("scheduler=plateau trainer.limit_val_batches=0", "not validated"),
        ("monitor=accuracy", "Try monitor=val_accuracy"),
        ("monitor=val_score", "Try monitor_mode=max"),
    ],
)
def test_a_mistake_is_refused(line, words):
    with pytest.raises(ShoalError, match=words):
        run_spec(f"{TINY} {line}")


def test_monitor_reaches_early_stopping_and_the_plateau_scheduler():
    stopping = parsed("monitor=val_accuracy callbacks=early_stopping").callbacks["early_stopping"]
    assert (stopping["monitor"], stopping["mode"]) == ("val_accuracy", "max")
    _, built = optimization("monitor=val_accuracy scheduler=plateau")
    assert built["lr_scheduler"]["scheduler"].mode == "max"


def test_mixup_is_the_loss_of_mixed_labels_and_top5_needs_six_classes():
    task, labels = Classification(label_smoothing=0.1, mixup=1.0), torch.tensor([0, 1, 2, 3, 4, 0])
    soft, target = task.mix_batch((F.one_hot(labels).float(), labels), seed=0)
    logits = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    assert (soft.max(1).values < 1).any()
    expected = F.cross_entropy(logits, soft, label_smoothing=0.1)
    torch.testing.assert_close(torch.div(*task.loss(logits, target)), expected)
    assert list(task.metrics(logits, labels)) == ["accuracy"]
    assert "top5" in task.metrics(F.pad(logits, (0, 1)), labels)


@pytest.mark.slow
def test_a_frozen_backbone_with_the_recipe_is_exact_and_predict_agrees_with_eval():
    make_photos("photos", "abc", 21)
    line = (
        f"{PHOTOS} freeze=[stem,block*,top] task.mixup=0.4 task.label_smoothing=0.1 model.dropout=0"
    )
    line += " scheduler=step scheduler.step_size=1 trainer.max_epochs=2 trainer.precision=64-true"
    line += (
        " decay_norms_and_biases=false callbacks=ema callbacks.ema.decay=0.5 monitor=val_accuracy"
    )
    finish(f"{line} trainer.log_every_n_steps=1", "one")
    assert list(scalars("one")["train/lr"].values()) == pytest.approx([3e-3] * 3 + [3e-4] * 3)
    start = materialize(build_model(run_spec(line).config, None, None)).double().state_dict()
    weights = load_weights("one")
    changed = {
        n.split(".")[0] for n in start if not torch.allclose(start[n], weights[n], rtol=1e-6)
    }
    assert changed == {"head"}
    assert train(f"{line} strategy=ddp {at_step(4)} run_dir=moved").code == 130
    assert train("resume=moved strategy=pipe chunks=2").err == ""
    assert_same_weights([load_weights("moved")], weights, 1e-9)

    assert shoal("eval one data.path=photos run_dir=scored").err == ""
    assert shoal("predict one data.path=photos out=labels.csv").err == ""
    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    right = [Path(row["input"]).parent.name == row["label"] for row in rows]
    assert sum(right) / 21 == summary_of("scored")["val_accuracy"]
    assert "is not overwritten" in shoal("predict one data.path=photos out=labels.csv").err


@pytest.mark.slow
def test_a_plateau_lowers_the_rate_across_a_resume_and_early_stopping_is_told():
    line = f"{TINY} scheduler=plateau scheduler.patience=0 trainer.val_check_interval=1"
    line += (
        " monitor=val_loss monitor_mode=max callbacks=early_stopping trainer.log_every_n_steps=1"
    )
    assert train(f"{line} {at_step(3)} run_dir=run").code == 130
    outcome, summary = train("resume=run"), summary_of("run")
    assert list(scalars("run")["train/lr"].values()) == pytest.approx([3e-3, 3e-3, 3e-4, 3e-5])
    assert (summary["stopped_by"], summary["best"]["step"]) == ("early stopping", 1)
    assert catalog.find("run/checkpoints/best").step == 1
    assert "stopped early by early stopping" in outcome.out
    assert "best         step 1  val_loss" in outcome.out


def test_a_batch_norm_without_parameters_is_frozen_with_its_surroundings():
    body, head = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)) for _ in range(2))
    freeze(nn.Sequential(body, head), body.parameters())
    assert (body[1].training, head[1].training) == (False, True)


@pytest.mark.slow
def test_a_metric_that_does_not_exist_is_refused_before_the_first_step():
    outcome = train(f"{TINY} monitor=val_los monitor_mode=min")
    assert ("Try monitor=val_loss" in outcome.err, "step 1" in outcome.out) == (True, False)
