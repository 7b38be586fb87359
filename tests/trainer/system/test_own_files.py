"""No command replaces a file that Shoal did not write."""

import json
import shutil
from pathlib import Path

import pytest
from commands import TINY, shoal, train

from shoal.strategies.errors import ShoalError
from shoal.trainer.launcher.run_folder import RunFolder
from shoal.trainer.system import own_files

pytestmark = pytest.mark.usefixtures("scratch")

SUMMARY = json.dumps({"format_version": 1, "status": "finished", "steps": 1})
STORED = Path(__file__).parents[1] / "checkpoints" / "stored_v1"


def mine(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")


def contents(folder):
    return {str(p): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def test_only_shoals_own_file_is_replaced():
    mine("summary.json")
    Path("summary-2.json").symlink_to("absent")
    for steps in "12":
        assert own_files.publish(Path("summary.json"), SUMMARY + steps) == Path("summary-3.json")
    assert contents(".") == {"summary.json": b"mine", "summary-3.json": f"{SUMMARY}2".encode()}


def test_a_file_that_appears_while_shoals_is_written_stays(monkeypatch):
    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda *args: (mine("summary.json"), write(*args)))
    assert own_files.publish(Path("summary.json"), SUMMARY).read_text() == SUMMARY
    assert Path("summary.json").read_text() == "mine"


@pytest.mark.parametrize("may_continue", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        *("summary.json", "train.log", "logs/rank0.log", "logs", "checkpoints", ".lock"),
        *("profile/fit-rank0.txt", "config.yaml train.log"),
    ],
)
def test_a_folder_with_the_users_file_in_the_way_is_refused_and_unchanged(names, may_continue):
    mine(*(f"run/{name}" for name in names.split()))
    before = contents("run")
    with pytest.raises(ShoalError, match="another run_dir"):  # noqa: SIM117
        with RunFolder(Path("run"), may_rename=False, may_continue=may_continue) as folder:
            folder.latest_valid_checkpoint()
    assert {k: v for k, v in contents("run").items() if v} == before


def test_a_released_runs_config_is_known():
    assert own_files.is_own(STORED / "config.yaml")


@pytest.mark.parametrize(
    ("line", "name"),
    [("plan plan.file=out/data.json", "data.json"), ("train -m run_dir=out", "multirun.yaml")],
)
def test_a_plan_and_a_sweep_refuse_before_they_start(line, name):
    mine(f"out/{name}")
    assert f"out/{name}, and never changes" in shoal(line).err
    assert contents("out") == {f"out/{name}": b"mine"}


def test_a_report_leaves_the_users_and_replaces_its_own():
    shutil.copytree(STORED, "runs/one")
    Path("runs/one/summary.json").write_text(SUMMARY)
    mine("runs/report.csv")
    for _ in range(2):
        assert "Shoal's is report-2.csv" in shoal("report runs").out
    reports = sorted(path.name for path in Path("runs").glob("report*"))
    assert reports == ["report-2.csv", "report.csv", "report.html"]
    assert Path("runs/report.csv").read_text() == "mine"


@pytest.mark.slow
def test_files_that_appear_during_a_run_stay_and_a_resumed_run_knows_its_own():
    names = ["summary.json", "timeline.json", "timeline.png", "metrics.csv", "config.yaml"]
    callback = f"+callbacks.a._target_=mishaps.Meanwhile +callbacks.a.names=[{','.join(names)}]"
    line = f"{TINY} trainer.max_steps=1 timeline=true logger=csv run_dir=run {callback}"
    mine("run/hparams.yaml")
    assert train(line).code == 0
    assert "run/metrics.csv, and never changes" in train("resume=run trainer.max_steps=2").err
    assert {Path("run", name).read_text() for name in (*names, "hparams.yaml")} == {"mine"}
    Path("run/metrics-2.csv").replace("run/metrics.csv")
    assert train("resume=run trainer.max_steps=2").code == 0
    assert json.loads(Path("run/summary-2.json").read_text())["steps"] == 2
    numbered = sorted(path.name for path in Path("run").glob("*-[0-9].*"))
    assert numbered == [
        *("config-2.yaml", "hparams-2.yaml", "summary-2.json"),
        *("timeline-2.json", "timeline-2.png"),
    ]
    assert "train/loss" in Path("run/metrics_earlier.csv").read_text()


def test_an_option_of_the_users_that_shoals_would_hide_is_refused():
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/sgd.yaml").write_text("lr: 1")
    assert "Rename yours, and give optimizer= the new name" in train("optimizer=sgd").err


def test_other_weights_for_a_resumed_run_are_refused():
    shutil.copytree(STORED, "run")
    assert "init_from=other has no effect" in train("resume=run init_from=other").err
