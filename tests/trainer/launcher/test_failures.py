"""However a run ends, it says why once, and leaves no process."""

import itertools
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from commands import ROOT, TINY, Outcome, at_step, shell, started, steps_in, summary_of, train

from shoal.trainer.checkpoints import load_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

FAULTY = (
    "model._target_=users.net data._target_=users.points task=regression strategy=pipe chunks=2"
)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", ["Rank 1 failed", "KeyError: 'broken on rank 1'", "users.py"]),
        ("die", ["Rank 1 failed", "killed by SIGKILL"]),
        ("greed", ["Rank 1 failed", "Memory has run out.", "activations are", "Try chunks=4"]),
        ("nan", ["The loss is nan at step 5", "optimizer.lr"]),
    ],
)
def test_one_ranks_failure_ends_the_job_and_is_shown_once(fault, words):
    line = f"{FAULTY} +model.fault={fault} data.num_workers=1 trainer.limit_val_batches=0"
    outcome = train(f"{line} run_dir=run")
    assert outcome.code == 1
    assert [outcome.err.count(word) for word in words] == [1] * len(words)
    assert "site-packages" not in outcome.err
    assert words[0] in Path("run/train.log").read_text()
    assert (summary_of("run")["status"], summary_of("run")["steps"]) == ("failed", 4)
    servers = psutil.Process().children()
    assert [worker for server in servers for worker in server.children()] == []


@pytest.mark.parametrize(
    ("fault", "words"), [("hang", "time.sleep(600)"), ("freeze", "does not answer at all")]
)
def test_a_stuck_rank_is_named(fault, words):
    outcome = train(f"{FAULTY} +model.fault={fault} strategy.timeout_s=3 run_dir=run")
    assert outcome.code == 1
    assert outcome.err.startswith("Rank 1 is stuck.")
    assert words in outcome.err


def test_weights_that_are_not_finite_are_never_saved():
    line = f"{FAULTY} +model.fault=nan_gradient save_every_n_steps=1 trainer.limit_val_batches=0"
    outcome = train(f"{line} run_dir=run")
    assert outcome.code == 1
    assert "is not finite after step 5" in outcome.err
    assert steps_in("run") == [2, 3, 4]
    assert all(tensor.isfinite().all() for tensor in load_weights("run").values())


def test_a_full_disk_leaves_the_checkpoint_before():
    line = f"{TINY} strategy=pipe save_every_n_steps=2 {at_step(3, 'fill_disk')} run_dir=run"
    outcome = train(f"{line} save_retry_s=0")
    assert outcome.code == 1
    assert outcome.err.startswith("Cannot save step 4 in")
    assert "step_2 is whole, and resume=run continues" in outcome.err
    assert [folder.name for folder in Path("run/checkpoints").iterdir()] == ["step_2"]
    assert load_weights("run")


LONG = f"{TINY} strategy=pipe data.num_workers=1 trainer.max_steps=99999"


def stop_with(sent, **options):
    """Sends it to the whole job, as a terminal and SLURM do; or SIGKILL to the launcher alone."""
    with started(sys.executable, ROOT / "train.py", *LONG.split(), **options) as process:
        seen = "".join(itertools.takewhile(lambda t: not t.startswith("step 10/"), process.stdout))
        family = process.children(recursive=True)
        assert len(family) >= 4
        if sent == signal.SIGKILL:
            next(rank for server in process.children() for rank in server.children()).suspend()
        process.kill() if sent == signal.SIGKILL else os.killpg(process.pid, sent)
        out, err = process.communicate(timeout=30)
        alive = psutil.wait_procs(family, timeout=3)[1]
        assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    return Outcome(process.returncode, seen + out, err)


def test_a_killed_launcher_leaves_no_worker_even_if_one_is_stopped():
    assert stop_with(signal.SIGKILL).code == -signal.SIGKILL


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(sent):
    outcome = stop_with(sent)
    [run] = Path("runs").iterdir()
    assert (outcome.code, outcome.err) == (130, "")
    assert f"to continue  resume={run}" in outcome.out
    assert summary_of(run)["status"] == "interrupted"
    assert steps_in(run) == [summary_of(run)["steps"]]


def test_slurms_signal_saves_and_requeues_and_the_job_goes_on_in_its_folder(monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    assert stop_with(signal.SIGUSR1).code == 130
    assert Path("asked").read_text() == "requeue 77\n"
    [run] = Path("runs").iterdir()
    [step] = steps_in(run)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with started(sys.executable, ROOT / "train.py", *LONG.split()) as process:
        assert f"Resuming from {run}/checkpoints/step_{step}\n" in process.stdout
        other = train(f"resume={run}")
    assert (other.code, other.err.startswith("Another run is live")) == (1, True)
    assert list(Path("runs").iterdir()) == [run]


def test_random_kills_lose_nothing():
    line = "schedule=1f1b --kills 2 --steps 20 --strategies pipe"
    outcome = shell(sys.executable, ROOT / "scripts/kill_test.py", *line.split())
    assert outcome.code == 0, outcome.out + outcome.err
    assert "2 kills" in outcome.out
