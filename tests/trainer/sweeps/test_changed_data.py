"""A sweep that is run again on other data neither reuses its old results nor loses them."""

import csv
import json
import os
from pathlib import Path

import pytest
from commands import shoal, summary_of, train

from shoal.trainer.sweeps import data_version, jobs
from shoal.trainer.sweeps.runs import find_runs

pytestmark = pytest.mark.usefixtures("scratch")

FINISHED = {"format_version": 1, "status": "finished", "steps": 1}


@pytest.fixture(autouse=True)
def books(scratch):
    Path("books/part").mkdir(parents=True)
    Path("books/part/a.txt").write_text("first")
    Path("sweep").mkdir()


def run(chunks="1", swept=None, status="finished", knows_data=True):
    """Returns the job's folder, and whether it was skipped."""
    data = data_version.of({"path": "books"}, jobs.data_versions(Path("sweep")))
    record = jobs.Record(
        overrides={"chunks": chunks},
        settings={"data.path": "books"},
        launch=os.urandom(4).hex(),
        data=data if knows_data else None,
    )
    slot = jobs.claim(Path("sweep/0"), record, swept)
    (slot.folder / "config.yaml").touch()
    (slot.folder / "summary.json").write_text(json.dumps(FINISHED | {"status": status}))
    return slot.folder.name, slot.finished is not None


def statuses():
    return [each.results.status for each in find_runs(Path("sweep"))]


@pytest.mark.parametrize("swept", [None, {"chunks"}])
def test_a_job_runs_again_in_a_new_folder_and_the_old_rows_are_stale(swept):
    assert [run("1"), run("2")] == [("0", False), ("1", False)]
    Path("books/part/a.txt").write_text("other")
    assert statuses() == ["stale", "stale"]
    assert [run("1", swept), run("1", swept)] == [("2", False), ("2", True)]
    assert statuses() == ["stale", "stale", "finished"]
    Path("books/part/a.txt").write_text("first")
    assert run("2", swept) == ("1", True)
    assert statuses() == ["finished", "finished", "stale"]


def test_an_unfinished_job_goes_on_with_other_data_only_if_it_is_resumed():
    run(status="interrupted")
    Path("books/b.txt").write_text("more")
    assert run(swept=set(), status="interrupted") == ("0", False)
    Path("books/b.txt").unlink()
    assert run() == ("1", False)


def test_a_touch_a_cache_and_a_run_among_the_data_are_no_change():
    data = {"path": ["books", "b*/*/*.txt"], "cache_dir": "books/cache"}
    before = data_version.of(data, [])
    os.utime("books/part/a.txt", (1, 1))
    for name in ("cache/tokens", "run/summary.json"):
        Path("books", name).parent.mkdir()
        Path("books", name).write_text(json.dumps(FINISHED))
    assert data_version.of(data, [before]).is_same(before)


@pytest.mark.parametrize(("age", "expected"), [(60, ("0", True)), (-60, ("1", False))])
def test_a_released_sweep_goes_by_the_files_times(age, expected):
    run(knows_data=False)
    time = Path("sweep/0/config.yaml").stat().st_mtime - age
    os.utime("books/part/a.txt", (time, time))
    assert run() == expected


@pytest.mark.slow
def test_data_that_only_the_users_code_names_is_compared_too():
    line = "-m model._target_=users.net data._target_=mishaps.from_fixed_file task=regression"
    line += " data.batch_size=2 trainer.max_steps=1 logger=none keep_checkpoints=0 run_dir=sweep"
    Path("numbers").write_text("1" * 30)
    assert train(line).code == 0
    before = summary_of("sweep/0")
    assert "has finished before" in train(line).out
    Path("numbers").write_text("9" * 30)
    assert "The old results stay in sweep/0" in train(line).out
    assert summary_of("sweep/0") == before
    assert summary_of("sweep/1")["train_loss"] != before["train_loss"]
    assert shoal("report sweep").code == 0
    rows = csv.DictReader(Path("sweep/report.csv").read_text().splitlines())
    assert [row["status"] for row in rows] == ["stale", "finished"]
