"""However a run ends, it says why once, and leaves no process."""

import signal
import sys
from pathlib import Path

import psutil
import pytest
from commands import ROOT, TINY, started, summary_of, train

pytestmark = pytest.mark.usefixtures("scratch")

FAULTY = (
    "model._target_=users.net data._target_=users.points task=regression strategy=pipe chunks=2"
)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", ["Rank 1 failed", "KeyError: 'broken on rank 1'", "users.py"]),
        ("die", ["Rank 1 failed", "killed by SIGKILL"]),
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


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_launcher_leaves_no_worker(sent):
    line = f"{TINY} strategy=pipe data.num_workers=1 trainer.max_steps=99999 run_dir=run"
    with started(sys.executable, ROOT / "train.py", *line.split()) as process:
        next(text for text in process.stdout if text.startswith("step 10/"))
        family = process.children(recursive=True)
        assert len(family) >= 4
        process.send_signal(sent)
        out, err = process.communicate(timeout=30)
        alive = psutil.wait_procs(family, timeout=3)[1]
        assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    if sent != signal.SIGKILL:
        assert (process.returncode, err) == (130, "")
        assert "Interrupted after" in out
        assert summary_of("run")["status"] == "interrupted"
