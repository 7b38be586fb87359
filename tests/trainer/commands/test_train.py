"""Whole runs from the command line, and what they leave."""

import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from cases import assert_same_weights
from commands import TINY, finish, make_photos, scalars, summary_of, train

from shoal.models import TransformerLM
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.data.text import load_text

pytestmark = pytest.mark.usefixtures("scratch")

EXACT = (
    f"{TINY} model.tie_embeddings=true trainer.precision=64-true trainer.max_steps=4 "
    "trainer.accumulate_grad_batches=2 trainer.gradient_clip_val=0.5 scheduler.warmup_steps=2 "
    "trainer.log_every_n_steps=1 trainer.val_check_interval=6 trainer.num_sanity_val_steps=1"
)
OWN = "model._target_=users.net task=regression data.batch_size=8 trainer.precision=64-true"


@pytest.mark.slow
def test_one_override_changes_the_strategy_and_not_the_result():
    expected, curves = finish(EXACT, "single"), scalars("single")
    assert list(curves["val/loss"]) == [0, 3, 4]
    assert list(curves["train/lr"].values()) == pytest.approx([0.0015, 0.003, 0.003, 0.0003])
    ways = [
        "strategy=pipe chunks=3 checkpoint=always data.num_workers=1",
        "strategy=pipe schedule=zbv trainer.devices=3",
        "strategy=pipe trainer.devices=4 strategy.stages=2 strategy.balance=[1,5]",
        "strategy=ddp trainer.devices=3 chunks=2 checkpoint=except_last",
    ]
    for number, way in enumerate(ways):
        summary = finish(f"{EXACT} {way}", f"pipe{number}")
        assert_same_weights([load_weights(f"pipe{number}")], load_weights("single"))
        for key in ("steps", "parameters", "train_loss", "val_loss", "val_samples"):
            assert summary[key] == pytest.approx(expected[key], abs=1e-9)
        for tag in ("train/loss", "train/grad_norm", "train/lr", "val/loss"):
            assert scalars(f"pipe{number}")[tag] == pytest.approx(curves[tag], rel=1e-6)


@pytest.mark.slow
def test_what_a_run_shows_and_leaves():
    line = f"{TINY} strategy=pipe chunks=4 trainer.max_steps=12 trainer.limit_val_batches=1.0"
    line += " data.val_batch_size=1000"
    outcome = train(f"{line} schedule=1f1b run_dir=run")
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out == Path("run/train.log").read_text()
    assert "\x1b" not in outcome.out
    starts = [text.split()[0] for text in outcome.out.splitlines()]
    assert " ".join(starts) == (
        "TransformerLM, strategy=pipe stage 0 1 step step step saved validation "
        "Finished last validation speed peak run"
    )
    assert re.search(r"step 12/12  [\d,]+ tokens/s  loss [\d.]+  perplexity [\d.]+", outcome.out)

    summary, curves = summary_of("run"), scalars("run")
    assert (summary["format_version"], summary["status"], summary["steps"]) == (1, "finished", 12)
    assert summary["tokens_per_s"] == pytest.approx(16 * summary["samples_per_s"])
    assert (sum(summary["balance"]), len(summary["peak_memory_bytes"])) == (6, 2)
    assert set(curves) == {
        *("train/loss", "train/lr", "train/grad_norm", "val/loss"),
        *("perf/samples_per_s", "perf/tokens_per_s", "perf/step_s", "perf/data_wait_s"),
        *("memory/peak_bytes/rank0", "memory/peak_bytes/rank1"),
    }
    assert list(curves["train/loss"]) == [1, 10, 12]
    assert (summary["idle_share"], list(Path("run").glob("timeline*"))) == (None, [])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["vocab_size"] == 256

    model = TransformerLM(256, 16, layers=2, dim=16)
    model.load_state_dict(load_weights("run"))
    held_out = load_text(seq_len=16)[1]
    input, target = torch.utils.data.default_collate([held_out[i] for i in range(len(held_out))])
    loss = torch.nn.functional.cross_entropy(model(input).flatten(0, 1), target.flatten())
    assert summary["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert summary["val_loss"] < math.log(256)
    assert summary["val_samples"] == len(held_out)

    files = sorted(Path("run").rglob("*"))
    assert train("--config-path run run_dir=again").code == 0
    assert_same_weights([load_weights("again")], load_weights("run"), tolerance=1e-6)
    assert sorted(Path("run").rglob("*")) == files
    assert scalars("again").keys() == curves.keys()


@pytest.mark.slow
def test_a_resumed_runs_settings_start_a_new_run():
    finish(f"{TINY} trainer.max_steps=1")
    assert train("resume=run trainer.max_steps=2").code == 0
    outcome = train("--config-path run run_dir=again")
    assert (outcome.code, "Resuming" in outcome.out) == (0, False)
    assert "step 1/2" in outcome.out


def test_a_run_never_overwrites_another():
    before = finish(f"{TINY} trainer.max_steps=1")
    outcome = train(f"{TINY} trainer.max_steps=2 run_dir=run")
    assert outcome.code == 1
    assert "Try another run_dir" in outcome.err
    assert summary_of("run") == before


def test_settings_that_mean_nothing_to_the_strategy_get_a_notice_each():
    line = f"{TINY} trainer.max_steps=1 schedule=zbv strategy.stages=2 trainer.devices=2"
    notices = [text for text in train(line).out.splitlines() if text.startswith("Note")]
    assert notices == [
        f"Note: {setting} has no effect under strategy=single."
        for setting in ("strategy.stages=2", "schedule=zbv", "trainer.devices=2")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "steps", "val_samples"),
    [
        ("data._target_=users.points", 12, 5),
        ("data._target_=users.Points", 14, 50),
        ("data._target_=users.Stream scheduler=constant", 14, None),
    ],
)
def test_any_kind_of_data_trains_alike_under_every_strategy(data, steps, val_samples):
    for strategy in ("single", "pipe", "ddp"):
        summary = finish(f"{OWN} {data} trainer.max_epochs=2 strategy={strategy}", strategy)
        assert (summary["steps"], summary["val_samples"]) == (steps, val_samples)
    assert_same_weights([load_weights("pipe"), load_weights("ddp")], load_weights("single"))


@pytest.mark.slow
def test_dict_batches_reach_a_models_arguments_and_a_plain_function_is_a_loss():
    line = "model._target_=users.TwoInputs data._target_=users.records chunks=3 optimizer.lr=0.1"
    summary = finish(f"{line} task._target_=torch.nn.functional.mse_loss trainer.max_steps=80")
    assert summary["val_loss"] < 0.01


def test_the_users_own_output_appears_once_and_as_it_is():
    line = f"{OWN} data._target_=users.points +model.fault=talk strategy=pipe trainer.max_steps=5"
    out = train(f"{line} +callbacks.talker._target_=users.Talker").out
    assert out.count("[red]hello[/red] :smile:") == out.count("a [bold]warning") == 1


@pytest.mark.slow
def test_early_stopping_ends_a_run_that_is_then_saved():
    line = f"{TINY} strategy=pipe callbacks=early_stopping callbacks.early_stopping.min_delta=99"
    summary = finish(f"{line} trainer.val_check_interval=2 logger=csv")
    assert (summary["status"], summary["steps"]) == ("finished", 8)
    assert Path("run/checkpoints/step_8/checkpoint.json").exists()
    assert "train/loss" in Path("run/metrics.csv").read_text()


def test_a_stream_that_runs_dry_ends_the_run():
    outcome = train(f"{OWN} data._target_=users.Once strategy=ddp run_dir=run")
    assert "The data ran out after 7 steps." in outcome.out
    assert (summary_of("run")["status"], summary_of("run")["steps"]) == ("finished", 7)


def test_torchs_warning_about_a_loss_reaches_the_user():
    line = f"{OWN} data._target_=users.flat_targets task._target_=torch.nn.MSELoss"
    assert "incorrect results due to broadcasting" in train(f"{line} trainer.max_steps=1").out


@pytest.mark.slow
def test_augmented_images_train_alike_under_every_strategy():
    make_photos("photos")
    line = (
        "model=mobilenet_v2 model.dropout=0 data=image_folder data.path=photos data.image_size=33 "
        "data.batch_size=7 chunks=2 optimizer=sgd optimizer.lr=1e-4 trainer.max_steps=2 "
        "trainer.precision=64-true"
    )
    expected = finish(line, "single")
    assert (expected["classes"], expected["val_samples"]) == (["a", "b"], 4)
    assert "val_top5" not in expected
    for way in (
        "ddp_syncbn trainer.devices=3 data.num_workers=1",
        "pipe strategy.balance=[8,12] schedule=1f1b",
    ):
        summary = finish(f"{line} strategy={way}", way[:3])
        assert_same_weights([load_weights(way[:3])], load_weights("single"))
        for key in ("val_loss", "val_accuracy", "val_samples"):
            assert summary[key] == pytest.approx(expected[key], abs=1e-9)
    assert scalars("ddp")["val/accuracy"] == {2: expected["val_accuracy"]}
