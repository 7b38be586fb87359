"""Runs a function in fresh processes, and ends them all as soon as one fails.

Lightning's launcher starts each rank by replaying the command line, so in a sweep every rank would
run the whole sweep. These workers are handed one fully resolved job instead.
"""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pdb
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from shoal.strategies.errors import ShoalError
from shoal.trainer.protocol.events import Event, NeedsTime, Notice, Send
from shoal.trainer.system import farewell, hang_detection, signals
from shoal.trainer.system.files import remove_partial_files
from shoal.trainer.system.output import Forgiving
from shoal.trainer.system.terminal import Escaping
from shoal.trainer.system.tracebacks import describe

_WATCH_S = 0.25
_DEATH_GRACE_S = 0.5  # to notice a dead rank, after a peer has reported a broken connection
_LOCATION_REPLY_S = 1.0  # for a rank to report where its main thread is
_PEER_TIMEOUT_S = 2.5  # after one rank times out, for the other waiting ranks to time out too
_STOP, _LOCATE = "stop", "where"  # the launcher's commands to a worker
# Turns off glibc's caches of small blocks, which keep the fragments beside an aligned block. That
# block, once freed, is just too small for the next tensor of its size, so the heap grows by a
# third. glibc reads this at start-up only.
_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
PRELOADED = ["shoal.trainer.launcher.forkserver_preload"]  # by the fork server
_SAFE_PATH = "PYTHONSAFEPATH"


class WorkerFailed(ShoalError):
    """A worker raised or died. `details` is its full traceback, if it raised."""

    def __init__(
        self, rank: int, message: str, details: str = "", is_user_error: bool = False
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.details = details
        self.is_user_error = is_user_error  # if so, the message needs no traceback


@dataclass(frozen=True)
class _Returned:
    value: Any


@dataclass(frozen=True)
class _Raised:
    message: str
    details: str
    is_user_error: bool


@dataclass(frozen=True)
class _Location:
    """A worker's reply to `_LOCATE`."""

    stuck_location: str | None


class RankStuck(WorkerFailed):
    """A rank hung, so that the others timed out waiting for it."""

    def __init__(self, rank: int, evidence: str) -> None:
        fix = "If it is only slow, raise strategy.timeout_s."
        super().__init__(rank, f"The others have waited for it in vain. {evidence}\n{fix}")


@contextlib.contextmanager
def _start_up_environment() -> Iterator[None]:
    """Sets the variables that a worker's interpreter reads as it starts, unless the user has."""
    own = {"GLIBC_TUNABLES": _TUNABLES}
    if os.getcwd() not in sys.path:  # `python -c` would put it first
        own[_SAFE_PATH] = "1"
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # so that changing shapes do not fragment a GPU
        own["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    added = own.keys() - os.environ.keys()
    os.environ.update({name: own[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def process_context(spawn: bool = False) -> Any:
    """Returns the multiprocessing context for workers, starting the fork server if it is used.

    On Linux, workers are forked from a server that has done the slow imports once. CUDA needs
    `spawn`.
    """
    if spawn or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with _start_up_environment():
        multiprocessing.forkserver.ensure_running()
    return context


@atexit.register
def _stop_forkserver() -> None:
    """Kills the fork server, which would exit by itself only after finishing its imports."""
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


def _serve_commands(channel: Connection, send: Callable[[Any], None]) -> None:
    """Handles the launcher's commands in a worker, and ends the worker when the launcher goes."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    signals.continue_when_closed(launcher.sentinel)
    with contextlib.suppress(EOFError, OSError):
        while launcher.sentinel not in wait([launcher.sentinel, channel]):
            if channel.recv() == _STOP:
                signals.stop_request.record(signal.SIGTERM)
            else:
                send(_Location(hang_detection.stuck_location()))
    with contextlib.suppress(OSError):
        remove_partial_files()
    farewell.run()
    _kill_tree(os.getpid())


def _pass_over_breakpoints(send: Send) -> None:
    """A worker has no terminal, so a debugger would read the end of its input and end the run."""

    def tell(*args: Any, **kwargs: Any) -> None:
        caller = traceback.extract_stack(limit=2)[0]
        send(
            Notice(
                f"The breakpoint at {caller.filename}:{caller.lineno} is passed over, since a rank "
                "has no terminal. To stop there, try in_process=true strategy=single."
            )
        )

    vars(pdb)["set_trace"] = tell
    if not os.environ.get("PYTHONBREAKPOINT"):  # which may name a remote debugger
        sys.breakpointhook = tell


def _worker(
    function: str, args: Sequence[Any], channel: Connection, environ: dict[str, str]
) -> None:
    signals.install_worker_handlers()
    os.environ.pop(_SAFE_PATH, None)
    os.environ.update(environ)
    sys.stdout, sys.stderr = (Forgiving(Escaping(s)) for s in (sys.stdout, sys.stderr))
    if sys.platform == "linux":  # as in a plain script, so that a data set need not be picklable
        multiprocessing.set_start_method("fork", force=True)
    lock, pid = threading.Lock(), os.getpid()

    def send(message: Any) -> None:
        if os.getpid() == pid:  # not from a forked DataLoader worker
            with lock:
                channel.send(message)

    threading.Thread(target=_serve_commands, args=(channel, send), daemon=True).start()
    _pass_over_breakpoints(send)
    try:
        outcome: Any = _Returned(pkgutil.resolve_name(function)(*args, send))
    except BaseException as error:
        message, is_user_error = describe(error)
        outcome = _Raised(message, traceback.format_exc(), is_user_error)
    with contextlib.suppress(ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    with contextlib.suppress(OSError):
        send(outcome)
    # Waits to be killed. Exiting would break the peers' connections, and bury this error in theirs.
    threading.Event().wait()


def _exit_error(rank: int, code: int | None) -> WorkerFailed:
    if code is None or code >= 0:
        return WorkerFailed(rank, f"It exited early, with the code {code}.")
    return WorkerFailed(rank, f"It was killed by {signal.Signals(-code).name}.")


class _Supervisor:
    """The launcher's loop over its workers: relays events, collects results and detects hangs."""

    def __init__(self, processes: list[Any], channels: list[Any], on_event: Send) -> None:
        self._processes, self._channels, self._on_event = processes, channels, on_event
        self._results: dict[int, Any] = {}
        self._failures: dict[int, _Raised] = {}
        self._locations: dict[int, _Location] = {}

    def _running(self) -> list[int]:
        return [r for r in range(len(self._processes)) if r not in self._results | self._failures]

    def _broadcast(self, command: str) -> None:
        for rank in self._running():
            with contextlib.suppress(OSError):
                self._channels[rank].send(command)

    def _listen(self, seconds: float) -> None:
        """Waits up to `seconds` for messages, and handles them. Raises if a worker has died."""
        ready = wait([*self._channels, *(process.sentinel for process in self._processes)], seconds)
        for rank, (process, channel) in enumerate(
            zip(self._processes, self._channels, strict=True)
        ):
            try:
                if process.sentinel in ready:
                    raise EOFError
                message = channel.recv() if channel in ready else None
            except (EOFError, OSError):
                process.join(_DEATH_GRACE_S)
                raise _exit_error(rank, process.exitcode) from None
            if isinstance(message, _Returned):
                self._results[rank] = message.value
            elif isinstance(message, _Raised):
                self._failures[rank] = message
            elif isinstance(message, _Location):
                self._locations[rank] = message
            elif message is not None:
                self._on_event(message)

    def _listen_until(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not until() and (left := deadline - time.monotonic()) > 0:
            self._listen(left)

    def _locate(self) -> None:
        """Raises RankStuck for a worker that is in the user's code, or does not answer."""
        self._broadcast(_LOCATE)
        self._listen_until(
            _LOCATION_REPLY_S, lambda: all(rank in self._locations for rank in self._running())
        )
        for rank in self._running():
            if evidence := self._locations.get(
                rank, _Location("It does not answer at all.")
            ).stuck_location:
                raise RankStuck(rank, evidence)

    def _find_stuck(self) -> None:
        """Raises RankStuck for the local rank, if any, that caused a timeout here or elsewhere."""
        self._locate()
        self._listen_until(_PEER_TIMEOUT_S, lambda: not self._running())
        for rank in self._running():
            raise RankStuck(rank, "It has neither failed nor gone on.")

    def run(self, watch: Callable[[], bool], may_idle: bool) -> list[Any]:
        last_watch, stop_sent, timed_out = time.monotonic(), False, False
        while self._running() and not self._failures and not timed_out:
            self._listen(_WATCH_S)
            if signals.stop_request.is_set() and not stop_sent:
                self._broadcast(_STOP)
                stop_sent = True
            if time.monotonic() - last_watch >= _WATCH_S:
                timed_out, last_watch = watch(), time.monotonic()
            if timed_out and may_idle:
                self._locate()
                timed_out = False
        if not all(failure.is_user_error for failure in self._failures.values()):
            self._listen_until(_DEATH_GRACE_S, lambda: not self._running())
        if timed_out or any(
            hang_detection.TIMED_OUT.search(f.message) for f in self._failures.values()
        ):
            self._find_stuck()
        for rank, failure in self._failures.items():
            raise WorkerFailed(rank, failure.message, failure.details, failure.is_user_error)
        return [self._results[rank] for rank in range(len(self._processes))]


def launch(
    function: str,
    jobs: Sequence[Sequence[Any]],
    on_event: Send,
    spawn: bool = False,
    watch: Callable[[], bool] = lambda: False,
    may_idle: bool = False,
) -> list[Any]:
    """Runs `function(*job, send)` in a new process for each job, and returns the results.

    `function` is a name, as in "module:function", so that only the workers import it. What a worker
    passes to `send` reaches `on_event`.

    `watch` is called several times a second, and can abort the workers by raising. It returns
    whether a rank of another launcher has timed out. A worker that still runs then counts as
    stuck, unless it `may_idle`, as a server does that waits for work.

    However this ends, no worker is left, nor any process that a worker started.
    """
    context = process_context(spawn)
    processes, channels, grace_s = [], [], _DEATH_GRACE_S

    def relay(event: Event) -> None:
        nonlocal grace_s
        if isinstance(event, NeedsTime):
            grace_s = event.seconds
        else:
            on_event(event)

    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            channels.append(ours)
            arguments = (function, job, theirs, dict(os.environ))
            process = context.Process(target=_worker, args=arguments)
            with _start_up_environment():
                process.start()
            processes.append(process)
            theirs.close()
        return _Supervisor(processes, channels, relay).run(watch, may_idle)
    finally:
        for channel in channels:  # at which a worker removes its partial files, and ends itself
            channel.close()
        deadline = time.monotonic() + grace_s
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
            if process.is_alive():
                _kill_tree(process.pid)
        for process in processes:
            process.join()
