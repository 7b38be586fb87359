"""Shoal trains one model under any parallelism strategy, and shows what each choice costs."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

__version__ = "0.1.0"


def train(overrides: str | Sequence[str] = ()) -> Any:
    """Runs `shoal train` with these arguments, and returns what its summary.json holds.

    A sweep returns a list, of the jobs that finished. A failure raises `ShoalError`.
    """
    return import_module("shoal.trainer.commands.from_python").train(overrides)
