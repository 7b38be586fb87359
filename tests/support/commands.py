"""Runs the command line: in this process, where workers start at once, or as a user would."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from shoal.trainer import cli

ROOT = Path(__file__).resolve().parents[2]
TINY = "model.layers=2 model.dim=16 data.seq_len=16 data.batch_size=8 trainer.limit_val_batches=2"


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def train(line, *more):
    out, err, code = io.StringIO(), io.StringIO(), 0
    handler = signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.object(sys, "argv", ["train.py", *line.split(), *more]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.train()
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            signal.signal(signal.SIGTERM, handler)
    if isinstance(code, str):
        return Outcome(1, out.getvalue(), f"{err.getvalue()}{code}\n")
    return Outcome(code, out.getvalue(), err.getvalue())


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def finish(line, folder="run"):
    outcome = train(f"{line} run_dir={folder}")
    assert (outcome.code, outcome.err) == (0, "")
    return summary_of(folder)


@contextlib.contextmanager
def started(*command, **options):
    """A process with piped output, of which nothing is left after the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(
        [str(word) for word in command], start_new_session=True, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def shell(*command, timeout=240, **options):
    with started(*command, **options) as process:
        out, err = process.communicate(timeout=timeout)
        return Outcome(process.returncode, out, err)
