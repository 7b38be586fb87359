"""Ctrl-C, SIGTERM, SIGHUP and SLURM's SIGUSR1: each asks a run to save, and stop.

A terminal and SLURM send them to every process of a job, so the ranks and their loader workers
must outlive them too. Imports no torch.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_ECHO_S = 1.0  # wrappers such as `timeout` pass on a Ctrl-C that has arrived already
_PR_SET_PDEATHSIG = 1


class _Request:
    """This process's wish to stop."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.can_wait = False  # before training there is nothing to save
        self._time = 0.0

    def note(self, number: int, frame: Any = None) -> None:
        if self.signal is None:
            self.signal, self._time = number, time.monotonic()

    def note_or_raise(self, number: int, frame: Any) -> None:
        self.note(number)
        insists = number == signal.SIGINT and time.monotonic() - self._time > _ECHO_S
        if insists or not self.can_wait:
            raise KeyboardInterrupt

    def is_made(self) -> bool:
        return self.signal is not None


request = _Request()


@contextlib.contextmanager
def in_launcher() -> Iterator[None]:
    request.signal, request.can_wait = None, False
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    heard = (number for number in STOPS if not (under_nohup and number == signal.SIGHUP))
    before = {number: signal.signal(number, request.note_or_raise) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def in_worker() -> None:
    for number in STOPS:
        signal.signal(number, request.note)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # only the launcher knows about nohup
    # The user's own subprocesses must still end when they are told to.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def in_loader_worker(own_init: Callable[[int], None] | None, worker: int) -> None:
    """A `worker_init_fn`. The worker ends with its rank, and not before."""
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if own_init is not None:
        own_init(worker)
