"""Runs Shoal as a user would, and prints tables of what it reports."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[1]


def run_shoal(overrides: Iterable[str]) -> dict[str, Any]:
    """The summary of `python train.py OVERRIDES`."""
    path = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, SCRIPTS.parent / "train.py", *overrides, f"run_dir={folder}"]
        command.append("keep_checkpoints=0")
        done = subprocess.run(
            command, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": path}
        )
        if done.returncode:
            sys.exit(done.returncode)
        return json.loads(Path(folder, "summary.json").read_text())


def describe_machine(summary: dict[str, Any]) -> str:
    hardware = summary["hardware"]
    devices = (
        ", ".join(hardware.get("gpus", [])) or f"{hardware['cores']} cores of {hardware['cpu']}"
    )
    return f"{devices}; torch {summary['versions']['torch']}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for the docs."""
    lines = [list(map(str, line)) for line in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    for line in [lines[0], ["-" * width for width in widths], *lines[1:]]:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    print(flush=True)
