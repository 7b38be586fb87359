"""The check of a GPU machine, in its CPU mode."""

import json
import sys
import time
from concurrent.futures import Executor, Future

import check_gpu
import pytest
from cases import ALL_CASES
from commands import shoal
from configs import parsed


class Warm(check_gpu.Machine):
    """Runs Shoal's commands for one machine in this process, whose workers need no imports."""

    def run(self, name, command, environments=({},)):
        if name == "tests":  # collecting them all is slow
            command = [*command, "tests/trainer/test_gpu_setup.py"]
        if command[:3] != check_gpu.SHOAL or len(environments) > 1:
            return super().run(name, command, environments)
        outcome = shoal("", *command[3:])
        return outcome.code, outcome.out + outcome.err


class OnThisThread(Executor):
    def submit(self, function, *args):
        (future := Future()).set_result(function(*args))
        return future


@pytest.mark.slow
def test_passes_on_two_cpu_ranks(scratch, monkeypatch, capsys):
    """Other tests have each strategy, so this takes a row of each kind, or all if asked."""
    if not ALL_CASES:
        splits = {name: check_gpu.SPLITS[name] for name in ("pipe", "two_passes", "packed_lora")}
        monkeypatch.setattr(check_gpu, "SPLITS", splits)
        monkeypatch.delitem(check_gpu.MODELS, "convnet")
    monkeypatch.setattr(check_gpu, "Machine", Warm)
    monkeypatch.setattr(check_gpu, "ThreadPoolExecutor", lambda _: OnThisThread())
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "--cpu", "--minutes=9", "--logs=logs"])
    monkeypatch.setenv("PYTHONPATH", "")  # which the script sets
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # the C++ compiler would take minutes
    with pytest.raises(SystemExit, match="0"):
        check_gpu.main()
    count = 32 if ALL_CASES else 13
    assert f"{count} of {count} passed" in capsys.readouterr().out


@pytest.mark.parametrize("row", check_gpu.SPLITS)
def test_each_rows_settings_are_accepted(row):
    model, more = check_gpu.SPLITS[row]
    line = f"{check_gpu.SHORT} {check_gpu.MODELS[model].format(folder='.')} {more}"
    assert parsed(line).trainer.max_steps == 4


def test_a_missed_target_fails_on_a_gpu():
    rates = zip(["Shoal", *check_gpu.TARGETS], [120, 100, 100], strict=True)
    speeds = {
        n: (True, {"tokens_per_s": r, "peak_memory_bytes": [0], "mfu": 0.6}) for n, r in rates
    }
    rows = check_gpu.speed_rows(speeds, has_targets=True)
    assert [row[2::2] for row in rows[1:]] == [["50%", "1.20"], ["50%", "FAILED: 1.20, under 1.3"]]
    assert [passed for passed, _ in speeds.values()] == [True, True, False]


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
