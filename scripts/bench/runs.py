"""Runs Shoal's commands, lets contenders take turns, and prints tables."""

import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

from shoal.trainer import cli
from shoal.trainer.system import signals
from shoal.trainer.system.hardware import cpu_name, usable_cores

T = TypeVar("T")

SCRIPTS = Path(__file__).resolve().parents[1]


def shoal(*words: str) -> None:
    """The command, with this process as its launcher. The ranks are fresh processes as ever."""
    own, sys.argv = sys.argv, ["shoal", *words]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            cli.main()
    finally:
        sys.argv = own
    if signals.stop_request.is_set():  # too late to stop that job
        raise KeyboardInterrupt


def run_shoal(
    overrides: Iterable[str], also: Callable[[Path], dict[str, Any]] = lambda folder: {}
) -> dict[str, Any]:
    """The summary of `python train.py OVERRIDES`, with what `also` reads from its folder."""
    with tempfile.TemporaryDirectory() as folder:
        shoal("train", "keep_checkpoints=0", *overrides, f"run_dir={folder}")
        return json.loads(Path(folder, "summary.json").read_text()) | also(Path(folder))


def run_counting(overrides: Iterable[str]) -> dict[str, Any]:
    """With each rank's `peak_tensor_bytes`. They are counted in the steps that warm up."""

    def read(folder: Path) -> dict[str, Any]:
        files = sorted(folder.glob("tensors_*"), key=lambda file: int(file.name[8:]))
        return {"peak_tensor_bytes": [int(file.read_text()) for file in files]}

    callback = "+callbacks.live._target_=bench.live_tensors.PeakTensors"
    return run_shoal([*overrides, callback], read)


def peak_resident(command: Sequence[Any]) -> int:
    """Runs a command, and returns the most bytes that any one of its processes had resident."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, *(it.memory_info().rss for it in [job, *job.children(True)]))
            time.sleep(0.02)
    if job.returncode:
        sys.exit(job.returncode)
    return peak


def plan(overrides: Iterable[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        shoal("plan", *overrides, f"plan.file={folder}/plan.json")
        return json.loads(Path(folder, "plan.json").read_text())


def take_turns(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each round runs every contender once, and every other round in reverse."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(result := contenders[name]())
            shown = f"{result:,.1f}" if isinstance(result, float) else "done"
            print(f"round {number + 1}: {name}: {shown}", file=sys.stderr, flush=True)
    return results


def mib(counts: Iterable[float]) -> str:
    return ", ".join(f"{count / 2**20:,.0f}" for count in counts)


def describe_machine(summary: dict[str, Any]) -> str:
    hardware = summary["hardware"]
    devices = ", ".join(hardware.get("gpus", [])) or describe_cpu()
    return f"{devices}; torch {summary['versions']['torch']}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for the docs."""
    for line in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, line)) + " |")
    print(flush=True)


def with_range(values: Sequence[float], digits: str = ".2f") -> str:
    """The median, and in brackets the least and the greatest."""
    figures = (statistics.median(values), min(values), max(values))
    return "{} ({} to {})".format(*(format(figure, digits) for figure in figures))


def ratio(first: Sequence[float], second: Sequence[float]) -> str:
    """The median and the range of the rounds' own ratios."""
    return with_range([a / b for a, b in zip(first, second, strict=True)])


def with_interval(values: Sequence[float], digits: str = ".2f") -> str:
    """The median, and in brackets its 95% confidence interval, from the order statistics."""
    ordered, outside = sorted(values), max(0, int(len(values) / 2 - 0.98 * len(values) ** 0.5))
    return with_range(ordered[outside : len(ordered) - outside], digits)


def describe_cpu() -> str:
    return f"{usable_cores()} cores of {cpu_name()}"
