"""The check of a GPU machine, in its CPU mode."""

import json
import sys
import time

import check_gpu
import pytest
from commands import ROOT, shell


@pytest.mark.slow
@pytest.mark.timeout(1300)
def test_passes_on_two_cpu_ranks(scratch):
    line = [sys.executable, ROOT / "scripts/check_gpu.py", "--cpu", "--minutes=20", "--logs=logs"]
    outcome = shell(*line, timeout=1250)
    assert outcome.code == 0, outcome.out + outcome.err
    assert "23 of 23 passed" in outcome.out


def test_a_wrong_result_a_failed_job_and_a_hang_are_each_one_row(tmp_path):
    for name, summary in {"a": {"val_loss": 1}, "b": {"val_loss": 2}, "c": {}}.items():
        (tmp_path / name).mkdir()
        status = {"status": "finished"} if summary else {"status": "failed", "error": "No |\nluck"}
        (tmp_path / name / "summary.json").write_text(json.dumps(summary | status))
    machine = check_gpu.Machine("cpu", tmp_path)
    machine.deadline = time.monotonic() + 0.1
    checks = (
        lambda: check_gpu.loss_gap(tmp_path / "a", tmp_path / "b"),
        lambda: check_gpu.loss_gap(tmp_path / "c", tmp_path / "b"),
        lambda: machine.run("hang", ["sleep", "60"]),
    )
    assert list(map(check_gpu.attempt, checks)) == [
        (False, "FAILED: the validation loss differs by 50.0%"),
        (False, "FAILED: No / luck"),
        (False, "FAILED: out of time; see hang.log"),
    ]
