"""What a worker has left to do when its job ends elsewhere. It is killed, without `atexit`."""

import contextlib
from collections.abc import Callable

tasks: list[Callable[[], object]] = []


def run() -> None:
    """Runs on another thread than the worker's own, which may be stuck in a collective."""
    for task in list(tasks):
        with contextlib.suppress(Exception):
            task()
