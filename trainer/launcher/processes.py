"""Runs a function in fresh processes, and ends them all as soon as one fails.

Lightning's launcher starts each rank by replaying the command line, so in a sweep every rank would
run the whole sweep. These workers get one finished job instead.
"""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from shoal.strategies.errors import ShoalError
from shoal.trainer.protocol.events import Send
from shoal.trainer.system import hang_detection, signals
from shoal.trainer.system.tracebacks import describe

_WATCH_S = 0.25
_GRACE_S = 0.5  # for a dead rank to be noticed, once a peer has reported losing it
_ANSWER_S = 1.0  # for a rank to say where it is
_FOLLOW_S = 2.5  # for the ranks that only wait to fail too, once one has timed out
_STOP, _WHERE = "stop", "where"
# glibc caches the scraps that are left beside an aligned block. The block, once freed, is then just
# too small for the next tensor of its size, and the heap grows by a third. Read at start-up only.
_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


class WorkerFailed(ShoalError):
    def __init__(self, rank: int, message: str, details: str = "", mistake: bool = False) -> None:
        super().__init__(message)
        self.rank = rank
        self.details = details
        self.mistake = mistake  # the user's, so that the message says all there is to say


@dataclass(frozen=True)
class _Returned:
    value: Any


@dataclass(frozen=True)
class _Raised:
    message: str
    details: str
    mistake: bool


@dataclass(frozen=True)
class _Answer:
    stuck_location: str | None


class RankStuck(WorkerFailed):
    def __init__(self, rank: int, sign: str) -> None:
        fix = "If it is only slow, raise strategy.timeout_s."
        super().__init__(rank, f"The others have waited for it in vain. {sign}\n{fix}")


def process_context(spawn: bool = False) -> Any:
    """Workers are forked from a server that has done the slow imports once. CUDA needs `spawn`."""
    if spawn or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shoal.trainer.launcher.forkserver_preload"])
    own = os.environ.get("GLIBC_TUNABLES")
    os.environ["GLIBC_TUNABLES"] = own or _TUNABLES
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        if own is None:
            del os.environ["GLIBC_TUNABLES"]
    return context


@atexit.register
def _stop_server() -> None:
    """It would go by itself, but only after it has finished importing."""
    server = getattr(multiprocessing.forkserver, "_forkserver", None)
    if pid := getattr(server, "_forkserver_pid", None):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _obey(channel: Connection, send: Callable[[Any], None]) -> None:
    """Takes the launcher's orders, and does not outlive it."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    with contextlib.suppress(EOFError, OSError):
        while launcher.sentinel not in wait([launcher.sentinel, channel]):
            if channel.recv() == _STOP:
                signals.request.note(signal.SIGTERM)
            else:
                send(_Answer(hang_detection.stuck_location()))
    _kill_tree(os.getpid())


def _worker(
    function: str, args: Sequence[Any], channel: Connection, environ: dict[str, str]
) -> None:
    signals.in_worker()
    os.environ.update(environ)
    if sys.platform == "linux":  # as in a plain script, so that a data set need not pickle
        multiprocessing.set_start_method("fork", force=True)
    lock, pid = threading.Lock(), os.getpid()

    def send(message: Any) -> None:
        if os.getpid() == pid:  # and not in a loader's worker
            with lock:
                channel.send(message)

    threading.Thread(target=_obey, args=(channel, send), daemon=True).start()
    try:
        ending: Any = _Returned(pkgutil.resolve_name(function)(*args, send))
    except BaseException as error:
        message, mistake = describe(error)
        ending = _Raised(message, traceback.format_exc(), mistake)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    send(ending)
    # Leaving now would break the peers' connections, and bury this error under theirs.
    threading.Event().wait()


def _death(rank: int, code: int | None) -> WorkerFailed:
    if code is None or code >= 0:
        return WorkerFailed(rank, f"It exited early, with the code {code}.")
    return WorkerFailed(rank, f"It was killed by {signal.Signals(-code).name}.")


class _Supervisor:
    def __init__(self, processes: list[Any], channels: list[Any], on_event: Send) -> None:
        self._processes, self._channels, self._on_event = processes, channels, on_event
        self._results: dict[int, Any] = {}
        self._failures: dict[int, _Raised] = {}
        self._answers: dict[int, _Answer] = {}

    def _busy(self) -> list[int]:
        return [r for r in range(len(self._processes)) if r not in self._results | self._failures]

    def _order(self, word: str) -> None:
        for rank in self._busy():
            with contextlib.suppress(OSError):
                self._channels[rank].send(word)

    def _listen(self, seconds: float) -> None:
        """Until the first message. Raises if a rank has died."""
        ready = wait([*self._channels, *(process.sentinel for process in self._processes)], seconds)
        for rank, (process, channel) in enumerate(
            zip(self._processes, self._channels, strict=True)
        ):
            try:
                if process.sentinel in ready:
                    raise EOFError
                message = channel.recv() if channel in ready else None
            except (EOFError, OSError):
                process.join(_GRACE_S)
                raise _death(rank, process.exitcode) from None
            if isinstance(message, _Returned):
                self._results[rank] = message.value
            elif isinstance(message, _Raised):
                self._failures[rank] = message
            elif isinstance(message, _Answer):
                self._answers[rank] = message
            elif message is not None:
                self._on_event(message)

    def _linger(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not until() and (left := deadline - time.monotonic()) > 0:
            self._listen(left)

    def _find_stuck(self) -> None:
        """Once a rank has timed out, here or elsewhere, raises for the one that it waited for."""
        self._order(_WHERE)
        self._linger(_ANSWER_S, lambda: all(rank in self._answers for rank in self._busy()))
        for rank in self._busy():
            if sign := self._answers.get(
                rank, _Answer("It does not answer at all.")
            ).stuck_location:
                raise RankStuck(rank, sign)
        self._linger(_FOLLOW_S, lambda: not self._busy())
        for rank in self._busy():
            raise RankStuck(rank, "It has neither failed nor gone on.")

    def run(self, watch: Callable[[], bool]) -> list[Any]:
        watched, has_asked, timed_out = time.monotonic(), False, False
        while self._busy() and not self._failures and not timed_out:
            self._listen(_WATCH_S)
            if signals.request.is_made() and not has_asked:
                self._order(_STOP)
                has_asked = True
            if time.monotonic() - watched >= _WATCH_S:
                timed_out, watched = watch(), time.monotonic()
        if not all(failure.mistake for failure in self._failures.values()):
            self._linger(_GRACE_S, lambda: not self._busy())
        if timed_out or any(
            hang_detection.TIMED_OUT.search(f.message) for f in self._failures.values()
        ):
            self._find_stuck()
        for rank, failure in self._failures.items():
            raise WorkerFailed(rank, failure.message, failure.details, failure.mistake)
        return [self._results[rank] for rank in range(len(self._processes))]


def launch(
    function: str,
    jobs: Sequence[Sequence[Any]],
    on_event: Send,
    spawn: bool = False,
    watch: Callable[[], bool] = lambda: False,
) -> list[Any]:
    """The results of `function(*job, send)`, each from a process of its own.

    `function` is a name, as in "module:function", so that only the workers import it.
    `watch` is called several times a second, and ends them by raising. It returns whether a rank
    elsewhere has timed out.
    However this ends, no worker is left, nor any process that a worker started.
    """
    context = process_context(spawn)
    processes, channels = [], []
    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            channels.append(ours)
            arguments = (function, job, theirs, dict(os.environ))
            process = context.Process(target=_worker, args=arguments)
            process.start()
            processes.append(process)
            theirs.close()
        return _Supervisor(processes, channels, on_event).run(watch)
    finally:
        for process in processes:
            if process.is_alive():
                _kill_tree(process.pid)
        for process in processes:
            process.join()
        for channel in channels:
            channel.close()
