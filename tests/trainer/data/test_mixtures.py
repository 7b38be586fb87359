"""`data.weights`, and data sets on the hub."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import chats
import mock_hub
import pytest
import torch
from commands import at_step, finish, scalars, shell, shoal, summary_of, train

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.data.sampler import ShuffleSampler
from shoal.trainer.data.text import load_text

pytestmark = pytest.mark.usefixtures("scratch")
TINY = "model.layers=1 model.dim=16 data.batch_size=8 trainer.precision=64-true"


def test_an_epoch_has_each_sources_share_and_the_next_goes_on():
    sampler, seen = ShuffleSampler(40, 0, [(30, 10), (10, 30)]), Counter()
    for epoch in range(3):
        sampler.set_epoch(epoch)
        seen.update(order := list(sampler))
        assert sum(index < 30 for index in order) == 10
        assert 0 < sum(index < 30 for index in order[:20]) < 10
    assert seen == {index: 1 if index < 30 else 9 for index in range(40)}


@pytest.mark.parametrize(("weights", "text"), [([1], "one for each"), ([1, 1e-9], "leaves b none")])
def test_weights_that_cannot_be_met_are_refused(weights, text):
    for name in "ab":
        Path(f"{name}.txt").write_text(name * 100)
    with pytest.raises(ShoalError, match=text):
        load_text(["a.txt", "b.txt"], seq_len=4, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["chat", "text"])
def test_each_source_has_its_loss_and_a_run_resumes_under_another_split(data):
    for name, count in (("a", 30), ("b", 12)):
        chats.write_chats(f"{name}.jsonl", count, count)
        Path(f"{name}.txt").write_text(" ".join(f"{name}{i}" for i in range(5 * count)))
    end, length = ("jsonl", 80) if data == "chat" else ("txt", 16)
    line = (
        f"{TINY} data={data} data.path=[a.{end},b.{end}] data.weights=[1,3] data.seq_len={length}"
    )
    line += " trainer.max_steps=8"
    whole = finish(f"{line} monitor=val_loss_b callbacks=early_stopping", "whole")
    train(f"{line} {at_step(3)} run_dir=run")
    finish("resume=run callbacks=none strategy=pipe chunks=2")
    torch.testing.assert_close(load_weights("run"), load_weights("whole"), atol=1e-9, rtol=0)
    assert (
        shoal(f"eval run data.weights=null data.path=[b.{end}] data.val_path=null run_dir=b").code
        == 0
    )
    assert whole["val_loss_b"] == pytest.approx(summary_of("b")["val_loss"], rel=1e-9)
    assert (
        whole["val_loss_a"]
        != whole["val_loss_b"]
        == pytest.approx(scalars("whole")["val/loss_b"][8])
    )


@pytest.mark.slow
def test_a_data_set_on_the_hub_gives_what_its_files_do(scratch):
    Path("notes/data").mkdir(parents=True)
    for seed, split in enumerate(("train", "validation", "test")):
        chats.write_chats(f"notes/data/{split}-00000-of-00001.jsonl", 16, seed)
    line = f"train {TINY} data=chat trainer.max_steps=2"
    with mock_hub.serving("notes") as url:
        environment = os.environ | {
            "HF_ENDPOINT": url,
            "HF_HOME": str(scratch / "hf"),
            "HF_HUB_CACHE": str(scratch / "hf/hub"),
        }
        command = [
            sys.executable,
            "-c",
            "from shoal.trainer.cli import main; main()",
            *line.split(),
        ]
        found = shell(
            *command, f"data.path=hf://datasets/{mock_hub.NAME}", "run_dir=hub", env=environment
        )
        absent = shell(*command, "data.path=hf://datasets/someone/else", env=environment)
    assert (found.code, absent.code, "Check the name" in absent.err) == (0, 1, True), found.err
    assert finish(f"{line[6:]} data.path=notes")["val_loss"] == summary_of("hub")["val_loss"]
    torch.testing.assert_close(load_weights("hub"), load_weights("run"), atol=0, rtol=0)
    stored = json.loads(Path("hub/checkpoints/step_2/checkpoint.json").read_text())
    assert stored["config"]["revisions"] == [f"datasets/{mock_hub.NAME}@main:{mock_hub.COMMIT}"]
