"""`shoal.train`, and debuggers."""

import contextlib
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from commands import TINY, shell, started, summary_of, train

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.slow]

STOPS = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
    def forward(self, x):
        breakpoint()
        return super().forward(x)
"""
JOB = "task=regression data._target_=users.points trainer.max_steps=1 trainer.limit_val_batches=0"


def test_a_script_with_no_guard_trains_on_two_ranks_and_gets_errors_raised():
    Path("script.py").write_text(
        "import shoal\nprint('top')\n"
        f"summary = shoal.train('{TINY} strategy=ddp trainer.max_steps=2 run_dir=run'.split())\n"
        "print('got', summary['val_loss'])\nshoal.train(['chunks=0'])\n"
    )
    outcome = shell(sys.executable, "script.py")
    assert (outcome.out.count("top\n"), "2 CPU ranks" in outcome.out) == (1, True)
    assert outcome.out.endswith(f"got {summary_of('run')['val_loss']}\n")
    assert "ShoalError: chunks=0" in outcome.err


def test_a_breakpoint_works_in_process_even_in_the_scripts_own_model():
    line = f"{JOB} model._target_=__main__.Net in_process=true run_dir=run"
    Path("script.py").write_text(f"{STOPS}\nimport shoal\nprint(shoal.train('{line}')['status'])")
    Path("keys").write_text("p 'width', x.shape[1]\nc\n")
    support = str(Path(__file__).parents[2] / "support")
    with Path("keys").open() as keys:
        outcome = shell(
            "env",
            f"PYTHONPATH={support}:{':'.join(sys.path)}",
            sys.executable,
            "script.py",
            stdin=keys,
        )
    assert "('width', 3)" in outcome.out
    assert outcome.out.endswith("finished\n"), outcome.err


def test_a_breakpoint_in_a_rank_says_what_to_do():
    Path("stops.py").write_text(STOPS)
    outcome = train(f"{JOB} model._target_=stops.Net")
    assert outcome.code == 0
    assert "stops.py:7 is passed over" in outcome.out
    assert "Try strategy=single" in train(f"{TINY} in_process=true strategy=ddp").err


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_saves_and_ends_with_its_caller(number):
    Path("script.py").write_text(
        "import shoal, signal, sys\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit())\n"
        f"shoal.train('{TINY} trainer.max_steps=999999 logger=none run_dir=run')\n"
    )
    with started(sys.executable, "script.py") as script:
        next(line for line in script.stdout if line.startswith("step "))
        [launcher] = script.children()
        script.send_signal(number)
        deadline = time.monotonic() + 30
        with contextlib.suppress(psutil.NoSuchProcess):
            while launcher.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.1)
    summary = summary_of("run")
    assert (summary["status"], summary["saved_step"]) == ("interrupted", summary["steps"])
