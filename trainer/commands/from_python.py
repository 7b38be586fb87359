"""`shoal.train`: the command `shoal train`, from a script or a notebook.

The launcher is a new interpreter. Started from the caller's, its ranks would run a script's top
level again, and would inherit a notebook's threads and its CUDA state.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.commands import train as command
from shoal.trainer.config import import_path

_SERVE = "import sys; from shoal.trainer.commands.from_python import serve; serve(*sys.argv[1:])"


def _run_here(words: Sequence[str]) -> command.Outcome:
    before, sys.argv = sys.argv, ["shoal train", *words]
    try:
        return command.outcome_of("train", prints_errors=False)
    finally:
        sys.argv = before


def serve(result: str, *words: str) -> None:
    Path(result).write_text(json.dumps(_run_here(words)))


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
            str(result := Path(scratch, "result")),
            *words,
        ]
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            line, env=environment, encoding="utf-8", errors="replace", **pipes
        ) as job:
            assert job.stdout is not None
            while True:
                with contextlib.suppress(KeyboardInterrupt):
                    for text in job.stdout:
                        print(text, end="", flush=True)
                    break
                job.send_signal(signal.SIGINT)  # it saves, and stops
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
        raise ShoalError(outcome.errors[0])
    return outcome.summaries if is_sweep else next(iter(outcome.summaries), None)
