"""Config files and paths as people write them."""

from pathlib import Path

import pytest
from commands import TINY, summary_of, train
from configs import parsed

pytestmark = pytest.mark.usefixtures("scratch")

HEADER = "# @package _global_\n"


@pytest.mark.parametrize(
    "start", [HEADER, f"\ufeff{HEADER}", f"---\n{HEADER}", f"# Mine.\n\n{HEADER}", "", "---\n"]
)
def test_an_experiment_applies_however_its_file_begins(start):
    Path("conf/experiment").mkdir(parents=True)
    text = f"{start}defaults:\n  - override /strategy: ddp\nchunks: 3\n"
    Path("conf/experiment/mine.yaml").write_text(text, "utf-8", newline="\r\n")
    config = parsed("experiment=mine")
    assert (config.strategy.name, config.chunks) == ("ddp", 3)


@pytest.mark.slow
def test_a_tilde_in_run_dir_is_the_home_folder(scratch, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch / "home"))
    assert train(f"{TINY} trainer.max_steps=1 run_dir='~/x'").err == ""
    assert (summary_of("home/x")["steps"], Path("~").exists()) == (1, False)


def test_a_plus_sign_still_works_on_a_key_that_an_option_now_has():
    config = parsed("callbacks=early_stopping +callbacks.early_stopping.mode=max")
    assert config.callbacks["early_stopping"]["mode"] == "max"
