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
from shoal.trainer.events import Event, Send
from shoal.trainer.tracebacks import describe

_WATCH_S = 0.25
_GRACE_S = 0.5  # for a dead rank to be noticed, once a peer has reported losing it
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


def process_context(spawn: bool = False) -> Any:
    """Workers are forked from a server that has done the slow imports once. CUDA needs `spawn`."""
    if spawn or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shoal.trainer.preload"])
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
    if pid := getattr(multiprocessing.forkserver._forkserver, "_forkserver_pid", None):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _follow_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    _kill_tree(os.getpid())


def _worker(
    function: str, args: Sequence[Any], channel: Connection, environ: dict[str, str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to act on
    os.environ.update(environ)
    threading.Thread(target=_follow_launcher, daemon=True).start()
    if sys.platform == "linux":  # as in a plain script, so that a data set need not pickle
        multiprocessing.set_start_method("fork", force=True)
    lock, pid = threading.Lock(), os.getpid()

    def send(message: Any) -> None:
        if os.getpid() == pid:  # and not in a loader's worker
            with lock:
                channel.send(message)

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
    name = signal.Signals(-code).name
    hint = ""
    if -code == signal.SIGKILL:
        hint = (
            " The system does that when memory runs out.\n"
            "If so, try more chunks, checkpoint=always, or a smaller data.batch_size."
        )
    return WorkerFailed(rank, f"It was killed by {name}.{hint}")


def _supervise(
    processes: list[Any], channels: list[Any], on_event: Send, watch: Callable[[], None]
) -> list[Any]:
    results: dict[int, Any] = {}
    sentinels = [process.sentinel for process in processes]

    def check_alive(seconds: float) -> None:
        for sentinel in wait(sentinels, seconds):
            rank = sentinels.index(sentinel)
            processes[rank].join()
            raise _death(rank, processes[rank].exitcode)

    watched = time.monotonic()
    while len(results) < len(processes):
        ready = wait([*channels, *sentinels], _WATCH_S)
        if time.monotonic() - watched >= _WATCH_S:
            watch()
            watched = time.monotonic()
        for rank, channel in enumerate(channels):
            if channel not in ready:
                continue
            try:
                message: Event | _Returned | _Raised = channel.recv()
            except (EOFError, OSError):
                processes[rank].join(_GRACE_S)
                raise _death(rank, processes[rank].exitcode) from None
            if isinstance(message, _Returned):
                results[rank] = message.value
            elif isinstance(message, _Raised):
                check_alive(0 if message.mistake else _GRACE_S)
                raise WorkerFailed(rank, message.message, message.details, message.mistake)
            else:
                on_event(message)
        check_alive(0)
    return [results[rank] for rank in range(len(processes))]


def launch(
    function: str,
    jobs: Sequence[Sequence[Any]],
    on_event: Send,
    spawn: bool = False,
    watch: Callable[[], None] = lambda: None,
) -> list[Any]:
    """The results of `function(*job, send)`, each from a process of its own.

    `function` is a name, as in "module:function", so that only the workers import it.
    `watch` is called several times a second, and ends them by raising.
    However this ends, no worker is left, nor any process that a worker started.
    """
    context = process_context(spawn)
    processes, channels = [], []
    try:
        for job in jobs:
            ours, theirs = context.Pipe(duplex=False)
            channels.append(ours)
            arguments = (function, job, theirs, dict(os.environ))
            process = context.Process(target=_worker, args=arguments)
            process.start()
            processes.append(process)
            theirs.close()
        return _supervise(processes, channels, on_event, watch)
    finally:
        for process in processes:
            if process.is_alive():
                _kill_tree(process.pid)
        for process in processes:
            process.join()
        for channel in channels:
            channel.close()
