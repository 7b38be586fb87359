"""Handles Ctrl-C, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2: each asks a run to save, and stop.

A terminal and SLURM send them to every process of a job, so the ranks and their DataLoader workers
must survive them too. Imports no torch.
"""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # of a time limit; submitit uses the second
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *REQUEUE_SIGNALS)
_DUPLICATE_S = 1.0  # wrappers such as `timeout` forward a Ctrl-C that has arrived already
_PR_SET_PDEATHSIG = 1


class _StopRequest:
    """Records whether a signal has asked this process to stop, and which came first."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.can_defer = False  # whether to stop only after a checkpoint; not before training
        self._time = 0.0

    def record(self, number: int, frame: Any = None) -> None:
        if self.signal is None:
            self.signal, self._time = number, time.monotonic()

    def record_or_raise(self, number: int, frame: Any) -> None:
        """Records the signal. Raises on a second Ctrl-C, or if the stop cannot be deferred."""
        self.record(number)
        is_repeated = number == signal.SIGINT and time.monotonic() - self._time > _DUPLICATE_S
        if is_repeated or not self.can_defer:
            raise KeyboardInterrupt

    def is_set(self) -> bool:
        return self.signal is not None


stop_request = _StopRequest()


@contextlib.contextmanager
def launcher_handlers() -> Iterator[None]:
    """Installs the launcher's signal handlers for the block. Under nohup, SIGHUP stays ignored."""
    stop_request.signal, stop_request.can_defer = None, False
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    handled = (number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP))
    before = {number: signal.signal(number, stop_request.record_or_raise) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def saving_first() -> Iterator[None]:
    """For a job in the process of a Hydra launcher plugin, which has signal handlers of its own.

    submitit's requeues the job and exits at once. It gets the signal after the run has saved.
    """
    is_ours = signal.getsignal(signal.SIGTERM) == stop_request.record_or_raise
    if is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        with launcher_handlers():
            yield
    except KeyboardInterrupt:
        if stop_request.signal is not None:
            signal.raise_signal(stop_request.signal)
        raise


def continue_when_closed(pipe: int) -> None:
    """Has Linux wake this process, if it is stopped, when the pipe's other end is closed."""
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def install_worker_handlers() -> None:
    """Makes a worker only record stop signals, so that it can save before it stops."""
    for number in STOP_SIGNALS:
        signal.signal(number, stop_request.record)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # only the launcher knows about nohup
    # The user's own subprocesses must still end when they are told to.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _is_orphan() -> bool:
    starter = multiprocessing.parent_process()
    if starter is None or starter.pid == os.getppid():
        return False
    return starter.pid != psutil.Process(os.getppid()).ppid()  # a fork server may stand between


def init_loader_worker(own_init: Callable[[int], None] | None, worker: int) -> None:
    """A `worker_init_fn` that makes a DataLoader worker ignore stop signals, and die with its rank.

    `own_init` is the loader's original `worker_init_fn`.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if _is_orphan():  # neither that nor torch's watchdog notices a rank that has died already
        os._exit(1)
    if own_init is not None:
        own_init(worker)
