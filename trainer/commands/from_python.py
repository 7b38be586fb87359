"""`shoal.train`: the command `shoal train`, from a script or a notebook.

The launcher is a new interpreter. Started from the caller's, its ranks would run a script's top
level again, and would inherit a notebook's threads and its CUDA state.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.commands import train as command
from shoal.trainer.config import import_path
from shoal.trainer.system.terminal import Escaping, escaping_streams, printable

_POLL_S = 0.25
_SAVING_S = 300.0  # for a run whose caller has gone to finish its step, and save
_SERVE = "import sys; from shoal.trainer.commands.from_python import serve; serve(*sys.argv[1:])"


def _run_here(words: Sequence[str]) -> command.Outcome:
    before, sys.argv = sys.argv, ["shoal train", *words]
    try:
        with escaping_streams():
            return command.outcome_of("train", prints_errors=False)
    finally:
        sys.argv = before


def _end_with(caller: int) -> None:
    """Waits until the caller has gone, however it ended, and then has the run save and stop."""
    while os.getppid() == caller:
        time.sleep(_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SAVING_S)
    os._exit(1)  # the ranks end with their launcher


def serve(caller: str, result: str, *words: str) -> None:
    threading.Thread(target=_end_with, args=(int(caller),), daemon=True).start()
    Path(result).write_text(json.dumps(_run_here(words)))
    if os.getppid() != int(caller):  # which would have removed it
        shutil.rmtree(Path(result).parent)


def _relay(job: subprocess.Popen[str]) -> None:
    """Prints the job's output until it ends. An interruption makes the job save and stop."""
    assert job.stdout is not None
    out = Escaping(sys.stdout)
    while True:
        try:
            for text in job.stdout:
                print(text, end="", file=out, flush=True)
            return
        except KeyboardInterrupt:
            job.send_signal(signal.SIGINT)
        except BaseException:  # as when the caller's own signal handler exits
            job.terminate()
            raise


def _run_elsewhere(words: Sequence[str]) -> command.Outcome:
    entries = [os.path.abspath(entry) for entry in sys.path]
    if import_path.opens_saved_files(words):
        entries = [entry for entry in entries if entry != os.getcwd()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(entries), "PYTHONIOENCODING": "utf-8"}
    for name in ("MPLBACKEND", "FORCE_COLOR"):  # a notebook sets them, and is no terminal
        environment.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="shoal-") as scratch:
        line = [
            sys.executable,
            "-P",
            "-u",
            "-c",
            _SERVE,
            str(os.getpid()),
            str(result := Path(scratch, "result")),
            *words,
        ]
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            line, env=environment, encoding="utf-8", errors="replace", **pipes
        ) as job:
            _relay(job)
        if not result.exists():
            raise ShoalError(f"The launcher ended with status {job.returncode}.\nSee its output.")
        return command.Outcome(*json.loads(result.read_text()))


def train(overrides: str | Sequence[str]) -> Any:
    words = shlex.split(overrides) if isinstance(overrides, str) else list(map(str, overrides))
    is_here = any(word.lower() == "in_process=true" for word in words)
    for word in (word for word in words if "_target_=__main__." in word and not is_here):
        raise ShoalError(
            f"{word} is defined in this script or notebook, which the ranks cannot import.\n"
            "Move it to a file, as %%writefile does in a notebook; or add in_process=true."
        )
    outcome = _run_here(words) if is_here else _run_elsewhere(words)
    if outcome.is_interrupted:
        raise KeyboardInterrupt
    is_sweep = "-m" in words or "--multirun" in words
    if outcome.errors and not (is_sweep and outcome.summaries):
        raise ShoalError(printable(outcome.errors[0]))
    return outcome.summaries if is_sweep else next(iter(outcome.summaries), None)
