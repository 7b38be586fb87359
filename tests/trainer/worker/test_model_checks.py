"""A model says what it needs through optional methods, whoever wrote it."""

import shutil
from pathlib import Path

import pytest
import torch
from commands import finish, shoal, summary_of, train
from configs import run_spec

from shoal.strategies import ShoalError
from shoal.trainer.checkpoints import load_weights

pytestmark = pytest.mark.usefixtures("scratch")

TOY = "model._target_=toys.Pretrained +model.folder=toy trainer.limit_val_batches=1"


@pytest.fixture
def table(scratch):
    Path("toy").mkdir()
    Path("toy/shape.json").write_text('{"width": 6}')
    torch.save(values := torch.randn(256, 6), "toy/table.pt")
    return values


def test_a_pretrained_model_from_outside_trains_resumes_and_exports(table):
    summary = finish(f"{TOY} strategy=pipe trainer.max_steps=2")
    assert summary["tokens_per_s"] == pytest.approx(4 * summary["samples_per_s"])
    assert torch.equal(load_weights("run")["0.weight"], table)  # at its own rate, which is 0

    shutil.rmtree("toy")  # the checkpoint has all that is needed
    assert train("resume=run optimizer.lr=0.1 trainer.max_steps=3").code == 0
    trained = load_weights("run")["0.weight"]
    assert not torch.equal(trained, table)
    assert shoal("eval run run_dir=scored").code == 0
    assert summary_of("scored")["val_loss"] == pytest.approx(summary_of("run")["val_loss"])
    assert shoal("export run exported").code == 0
    assert torch.equal(torch.load("exported/table.pt"), trained)


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("line", "lr", "seq_len"),
    [
        ("", 0.0, 4),
        ("optimizer.lr=0.003 data.seq_len=128", 0.003, 128),  # Shoal's defaults, but asked for
        ("optimizer=adam", 0.0, 4),
        ("experiment=mine", 0.5, 8),
    ],
)
def test_its_defaults_replace_only_shoals_own(line, lr, seq_len):
    Path("conf/experiment").mkdir(parents=True)
    text = "# @package _global_\noptimizer: {lr: 0.5}\ndata: {seq_len: 8}\n"
    Path("conf/experiment/mine.yaml").write_text(text)
    config = run_spec(f"{TOY} {line}", notices := []).config
    assert (config.optimizer["lr"], config.data.node["seq_len"]) == (lr, seq_len)
    assert config.optimizer["amsgrad"]  # which the option's file does not list
    assert any("optimizer.lr=0.0 data.seq_len=4" in text for text in notices) == (lr == 0)


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("method", "result", "words"),
    [
        ("config_defaults", {"seed": 1}, "cannot set seed"),
        ("pretrained_weights", {"embed.weight": None}, "names embed.weight"),
        ("assets", {"../outside": "text"}, "by their plain names"),
    ],
)
def test_a_method_that_breaks_its_contract_is_named(method, result, words, monkeypatch):
    monkeypatch.setattr(f"toys.Pretrained.{method}", lambda self: result)
    with pytest.raises(ShoalError, match=words) as caught:
        run_spec(TOY)
    assert f"Pretrained.{method}()" in str(caught.value)


@pytest.mark.usefixtures("table")
def test_a_layer_with_the_name_of_an_optional_method_is_only_a_layer(monkeypatch):
    monkeypatch.setattr("toys.Pretrained.assets", torch.nn.Embedding(3, 3))
    assert run_spec(TOY).parameters == 256 * 6 + 256 * 7
