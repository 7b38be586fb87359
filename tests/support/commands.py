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
import torch
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from shoal.trainer import cli

ROOT = Path(__file__).resolve().parents[2]
TINY = "model.layers=2 model.dim=16 data.seq_len=16 data.batch_size=8 trainer.limit_val_batches=2"


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def shoal(line, *more):
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["shoal", *line.split(), *more]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            code = stop.code or 0
    if isinstance(code, str):
        return Outcome(1, out.getvalue(), f"{err.getvalue()}{code}\n")
    return Outcome(code, out.getvalue(), err.getvalue())


def train(line, *more):
    return shoal(f"train {line}", *more)


def at_step(step, what="stop"):
    settings = {"_target_": "users.AtStep", "step": step, "what": what}
    return " ".join(f"+callbacks.at.{key}={value}" for key, value in settings.items())


def scalars(folder):
    """As TensorBoard shows them. No step may have two points."""
    events = EventAccumulator(str(folder), {"tensors": 0})
    events.Reload()
    points = {tag: events.Tensors(tag) for tag in events.PluginTagToContent("scalars")}
    curves = {
        t: {e.step: make_ndarray(e.tensor_proto).item() for e in p} for t, p in points.items()
    }
    assert all(len(curves[tag]) == len(points[tag]) for tag in points)
    return curves


def make_photos(folder, classes="ab", count=14):
    generator = torch.Generator().manual_seed(0)
    for number in range(count):
        path = Path(folder, classes[number % len(classes)], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (40, 30 + number, 3), generator=generator, dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(path)


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def steps_in(run):
    return sorted(int(folder.name[5:]) for folder in Path(run).glob("checkpoints/step_*"))


def finish(line, folder="run"):
    outcome = train(f"{line} run_dir={folder}")
    assert (outcome.code, outcome.err) == (0, ""), outcome.err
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
