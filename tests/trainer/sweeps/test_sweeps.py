"""Sweeps, and the report over their runs."""

import csv
import json
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import psutil
import pytest
import yaml
from commands import ROOT, TINY, at_step, finish, shell, shoal, summary_of, train

from shoal.trainer.sweeps import jobs

pytestmark = pytest.mark.usefixtures("scratch")

OWN = "model._target_=users.net data._target_=users.points task=regression data.batch_size=8"


def rows(folder="sweep"):
    return list(csv.DictReader(Path(folder, "report.csv").read_text("utf-8-sig").splitlines()))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value.split(";")[0] for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_every_job_becomes_a_row_and_none_leaves_a_process():
    line = f"-m {OWN} trainer.max_steps=12 strategy=ddp timeline=true run_dir=sweep"
    outcome = train(f"{line} chunks=99,1 +model.fault=greed,raise,none")
    assert outcome.code == 1
    assert [(row["chunks"], row["model.fault"], row["status"]) for row in rows()][2:] == [
        ("99", "none", "refused"),
        ("1", "greed", "out of memory"),
        ("1", "raise", "failed"),
        ("1", "none", "finished"),
    ]
    assert "chunks=99 is more" in rows()[0]["reason"]
    assert "broken on rank" in rows()[4]["reason"]
    assert float(rows()[5]["samples_per_s"]) == summary_of("sweep/5")["samples_per_s"]
    assert int(rows()[5]["peak_memory_bytes"]) == max(summary_of("sweep/5")["peak_memory_bytes"])
    assert not [it for child in psutil.Process().children() for it in child.children()]
    page = Page("sweep/report.html")
    assert page.sources[:3] == ["data:image/svg+xml"] * 2 + ["data:image/png"]
    assert all(source.startswith("data:") for source in page.sources)
    Path("sweep/report.html").unlink()
    again = shoal("report sweep")
    assert (again.code, Path("sweep/report.html").exists()) == (0, True)
    assert outcome.out.endswith(again.out)


@pytest.mark.slow
def test_a_sweep_that_is_run_again_does_only_what_is_missing():
    line = f"-m {TINY} trainer.max_steps=3 run_dir=sweep"
    assert train(f"{line} chunks=2,4").code == 0
    before = [summary_of(f"sweep/{job}") for job in (0, 1)]
    outcome = train(f"{line} chunks=1,4,2,2")
    assert (outcome.code, outcome.out.count("has finished before")) == (0, 2)
    assert [summary_of(f"sweep/{job}") for job in (0, 1)] == before
    assert [row["chunks"] for row in rows()] == ["2", "4", "1", "2"]
    assert sorted(path.name for path in Path("sweep").glob("*/")) == list("0123")

    assert train(f"{line} chunks=2,4 resume=auto trainer.max_steps=4").code == 0
    assert [row["steps"] for row in rows()] == ["4", "4", "3", "3"]
    assert train(f"{line} chunks=1 resume=auto trainer.max_steps=5 objective=step_s").code == 0
    assert [row["steps"] for row in rows()] == ["4", "4", "5", "3"]


@pytest.mark.slow
def test_an_interrupted_job_goes_on_from_its_checkpoint():
    line = f"-m {TINY} trainer.max_steps=4 {at_step(2)} run_dir=sweep"
    assert train(line).code == 130
    assert train(line).code == 0
    assert summary_of("sweep/0")["resumed_from"].endswith("sweep/0/checkpoints/step_2")


def test_runs_of_no_sweep_are_compared_by_their_configs_and_text_stays_text():
    finish(f"{TINY} trainer.max_steps=2", "runs/plain")
    nasty = "=<script>$x^$ [red]é"
    config = yaml.safe_load(
        Path(shutil.copytree("runs/plain", f"runs/{nasty}"), "config.yaml").read_text()
    )
    config["data"]["field"] = "@<img src=x>"
    Path("runs", nasty, "config.yaml").write_text(yaml.safe_dump(config), "utf-16")
    Path(shutil.copytree("runs/plain", "runs/torn"), "summary.json").write_text('{"format_v')
    Path(shutil.copytree("runs/plain", "runs/young"), "summary.json").write_text(
        json.dumps({"format_version": 99, "status": "finished"})
    )
    outcome = shoal("report runs")
    assert outcome.code == 0
    assert nasty in outcome.out
    assert [(row["run"], row["data.field"], row["status"]) for row in rows("runs")] == [
        (f"'{nasty}", "'@<img src=x>", "finished"),
        ("plain", "text", "finished"),
        ("torn", "text", "unreadable"),
        ("young", "text", "unreadable"),
    ]
    page = Page("runs/report.html")
    assert ("script" in page.tags, "x" in page.sources, nasty in page.text) == (False, False, True)


def test_a_folder_with_no_run_is_refused():
    Path("empty").mkdir()
    for folder, cause in (("empty", "There is no run"), ("absent", "is not a folder")):
        outcome = shoal(f"report {folder}")
        assert (outcome.code, cause in outcome.err) == (1, True)


@pytest.mark.slow
def test_optuna_gets_the_objective_from_jobs_that_submitit_runs():
    line = (
        f"-m {TINY} trainer.max_steps=2 run_dir=sweep objective=peak_memory_bytes "
        "hydra/launcher=submitit_local hydra.launcher.timeout_min=5 hydra/sweeper=optuna "
        "hydra/sweeper/sampler=grid hydra.sweeper.n_trials=2 hydra.sweeper.n_jobs=2 "
        "chunks=choice(2,99)"
    )
    outcome = shell(sys.executable, ROOT / "train.py", *line.split())
    assert outcome.code == 1, outcome.err
    by_chunks = {row["chunks"]: row for row in rows()}
    assert [by_chunks[chunks]["status"] for chunks in ("2", "99")] == ["finished", "refused"]
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert best["best_params"] == {"chunks": 2}
    assert best["best_value"] == int(by_chunks["2"]["peak_memory_bytes"])


@pytest.mark.parametrize("swept", [None, {"chunks"}])
def test_a_requeued_job_finds_its_folder_and_an_equal_trial_gets_its_own(swept, tmp_path):
    def claim(number):
        record = jobs.Record(overrides={"chunks": "2"}, settings={}, launch="a", number=number)
        slot = jobs.claim(tmp_path / str(number), record, swept)
        return slot.folder.name, slot.is_restart

    assert [claim(0), claim(1), claim(1)] == [("0", False), ("1", False), ("1", True)]
