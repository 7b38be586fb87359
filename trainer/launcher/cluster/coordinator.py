"""Coordinates a job's launchers: they exchange values, detect failures, and stop together.

Failures are detected here, and not in the ranks, because a rank that waits in a collective learns
only that it timed out. Each launcher increments a heartbeat counter in the store, and monitors the
next launcher's. The first failure written to the store is the one that all of them report.
"""

import contextlib
import itertools
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.launcher.cluster.rendezvous import (
    POLL_S,
    Rendezvous,
    heartbeat_timeout,
    numbered,
)
from shoal.trainer.launcher.cluster.store_client import StoreUnreachable
from shoal.trainer.launcher.launch_env import LaunchEnv
from shoal.trainer.system import signals
from shoal.trainer.system.hang_detection import TIMED_OUT
from shoal.trainer.system.network import interface_towards, is_loopback, loopback_interface

_HEARTBEAT_S = 0.25
_PROBE_S = 2.0  # for a broken connection's cause to be reported, or a heartbeat missed
_HANG_DETECTION_S = 5.0  # for the launcher of a hung rank to identify it
_EXIT_BARRIER_S = 3.0  # for all launchers to reach their exit
_MAX_NOTICES = 100
_INTERRUPTED = "interrupted"
# Communication errors, which usually follow from a failure elsewhere.
_COMM_ERROR = re.compile(
    r"gloo|NCCL|Dist\w+Error|ConnectionError|by peer|Timed out|Broken pipe|did not reach a sync"
)


class Coordinator:
    """A context manager that joins the rendezvous, and keeps a heartbeat while it is open.

    However one launcher exits it, the others learn why.
    """

    def __init__(self, env: LaunchEnv, timeout_s: float, notify: Callable[[str], None]) -> None:
        self.env = env
        self._notify = notify
        self._heartbeat_timeout = heartbeat_timeout(timeout_s)
        self._rendezvous = Rendezvous(env, timeout_s, notify)
        self._store_client, self.members = self._rendezvous.join()
        own = self.members[env.index].machine
        self.local_launchers = [i for i, member in enumerate(self.members) if member.machine == own]
        self.machines = len({member.machine for member in self.members})
        self.ranks: list[list[int]] = []  # the global ranks of each launcher, once placed
        self.on_servers: list[int] = []  # the launchers on the machines of dedicated servers
        self._gather_ids = {scope: itertools.count() for scope in ("all", "training")}
        self.has_timed_out = False  # whether a rank of any launcher has
        self._failure: str | None = None  # why the job has ended, as every launcher reports it
        self._notices_read = 0
        self._notices_sent: set[str] = set()
        self._done = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._heartbeat_loop, daemon=True)

    @property
    def store(self) -> tuple[str, int, str]:
        """The host, port and key prefix of the store, for the ranks' own rendezvous."""
        return (*self._rendezvous.address, f"{self._store_client.prefix}ranks")

    def interface(self) -> str | None:
        """Returns the network interface over which this launcher's ranks reach the others."""
        if self.machines == 1:
            return loopback_interface()
        others = (m.address for i, m in enumerate(self.members) if i not in self.local_launchers)
        own = self.members[self.env.index].address
        return interface_towards(a for a in (own, *others) if not is_loopback(a))

    def name(self, index: int) -> str:
        """Names a launcher for a message: by its host, and its ranks if they are known."""
        return self._names([index])

    def _hosts(self, indices: list[int]) -> list[str]:
        members = (self.members[i] for i in indices)
        return list(dict.fromkeys(f"{m.host} ({m.address})" for m in members))[:8]

    def _names(self, indices: list[int]) -> str:
        servers = self._hosts([i for i in indices if i in self.on_servers])
        training = [i for i in indices if i not in self.on_servers]
        names = [self._name_ranks(training)] if training else []
        names += (
            [f"the server{'s' * (len(servers) > 1)} on {', '.join(servers)}"] if servers else []
        )
        return " and ".join(names)

    def _name_ranks(self, indices: list[int]) -> str:
        hosts = ", ".join(self._hosts(indices))
        ranks = [rank for i in indices for rank in self.ranks[i]] if self.ranks else []
        if not ranks and self.env.started_by == "torchrun":
            ranks = indices
        return f"{numbered('rank', ranks)} on {hosts}" if ranks else hosts

    # Communication

    def poll(self) -> None:
        """Raises if the job has ended elsewhere. The leader also shows the followers' notices."""
        if self._failure == _INTERRUPTED:
            raise KeyboardInterrupt
        if self._failure is not None:
            raise ShoalError(self._failure)
        while not self.env.index and (
            text := self._store_client.get(f"notice/{self._notices_read + 1}")
        ):
            self._notices_read += 1
            self._notify(text)

    def send_to_leader(self, notice: str) -> None:
        if notice not in self._notices_sent and len(self._notices_sent) < _MAX_NOTICES:
            self._notices_sent.add(notice)
            self._store_client.put(f"notice/{self._store_client.count('notices', 1)}", notice)

    def publish(self, name: str, text: str) -> None:
        """Stores a text under `name`, for another launcher to `fetch`."""
        self._store_client.put(f"left/{name}", text)

    def fetch(self, name: str) -> str | None:
        text: str | None = self._store_client.get(f"left/{name}")
        return text

    def all_gather(self, value: Any = None, with_servers: bool = False) -> list[Any]:
        """Returns every launcher's value, by index. Without a value it serves as a barrier.

        All launchers must call it in the same order. It has no timeout: it waits for as long as
        their heartbeats go on. Those `on_servers` take part only `with_servers`, and otherwise
        their value is None.
        """
        scope = "all" if with_servers else "training"
        gather_id = f"{scope}/{next(self._gather_ids[scope])}"
        self._store_client.put(f"{gather_id}/{self.env.index}", value)
        indices = [i for i in range(self.env.count) if with_servers or i not in self.on_servers]
        keys = [f"{gather_id}/{index}" for index in indices]
        while (values := self._store_client.get_all(keys)) is None:
            self.poll()
            time.sleep(POLL_S)
        by_index = dict(zip(indices, values, strict=True))
        return [by_index.get(index) for index in range(self.env.count)]

    # Failure detection

    def _lost_message(self, indices: list[int], why: str) -> str:
        return (
            f"Lost {self._names(indices)}: {why}.\nIts process was killed, or its machine or link "
            "is down. Look there, and start the job again."
        )

    def _lost_store_message(self, down: StoreUnreachable) -> str:
        return (
            f"Lost the first machine, at {self._rendezvous.where}: {down}.\nIts job was killed, "
            "or it or the link to it is down. Look there, and start the job again."
        )

    def _heartbeat_loop(self) -> None:
        """Sends this launcher's heartbeat, monitors the next one's, and relays stop signals."""
        watched = (self.env.index + 1) % self.env.count
        heartbeat, last_change = -1, time.monotonic()
        try:
            while self._failure is None and not self._done.is_set():
                self._store_client.count(f"heartbeat/{self.env.index}", 1)
                if heartbeat != (heartbeat := self._store_client.count(f"heartbeat/{watched}")):
                    last_change = time.monotonic()
                elif time.monotonic() - last_change > self._heartbeat_timeout:
                    unresponsive = self._unresponsive() or [watched]
                    why = f"no sign of life for {self._heartbeat_timeout:g} s"
                    self._store_client.put_if_absent(
                        "verdict", self._lost_message(unresponsive, why)
                    )
                if signals.stop_request.is_set() and signals.stop_request.can_defer:
                    self._store_client.put_if_absent("signal", signals.stop_request.signal)
                # Signals are relayed, since the launcher that received one may have no ranks.
                if number := self._store_client.get("signal"):
                    signals.stop_request.record(number)
                self.has_timed_out = bool(self._store_client.count("timed out"))
                self._failure = self._store_client.get("verdict") or self._failure
                self._done.wait(_HEARTBEAT_S)
        except StoreUnreachable as down:
            self._failure = self._lost_store_message(down)

    def _unresponsive(self) -> list[int]:
        """Returns the launchers whose heartbeat does not advance during a short probe.

        It returns none if a failure is reported meanwhile.
        """
        others = [index for index in range(self.env.count) if index != self.env.index]
        before = {index: self._store_client.count(f"heartbeat/{index}") for index in others}
        for _ in range(round(min(_PROBE_S, self._heartbeat_timeout / 2) / _HEARTBEAT_S) + 1):
            self._store_client.count(f"heartbeat/{self.env.index}", 1)
            if self._store_client.get("verdict"):
                return []
            time.sleep(_HEARTBEAT_S)
        return [
            index
            for index in others
            if self._store_client.count(f"heartbeat/{index}") == before[index]
        ]

    def _unresponsive_after(self, message: str) -> list[int]:
        """Returns the unresponsive launchers, after a communication error.

        After a timeout, it also gives the launcher of the hung rank time to report it.
        """
        start = time.monotonic()
        if TIMED_OUT.search(message):
            self._store_client.count("timed out", 1)
        unresponsive = self._unresponsive()
        while (
            not unresponsive
            and self._store_client.count("timed out")
            and not self._store_client.get("verdict")
        ):
            if time.monotonic() - start > _HANG_DETECTION_S:
                break
            time.sleep(_HEARTBEAT_S)
        return unresponsive

    def root_cause(self, error: BaseException) -> BaseException:
        """Reports an error to all launchers, and returns the one to show.

        That is this error, unless another failure was reported first or has caused it.
        """
        text = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else str(error)
        if not isinstance(error, ShoalError | KeyboardInterrupt):
            text = f"The launcher of {self.name(self.env.index)} failed: {error!r}"
        try:
            if self._failure is None:
                unresponsive = self._unresponsive_after(text) if _COMM_ERROR.search(text) else []
                cause = (
                    self._lost_message(unresponsive, "the connection broke")
                    if unresponsive
                    else text
                )
                self._failure = self._store_client.put_if_absent("verdict", cause)
        except StoreUnreachable as down:
            is_secondary = isinstance(error, StoreUnreachable) or _COMM_ERROR.search(text)
            self._failure = self._failure or (
                self._lost_store_message(down) if is_secondary else text
            )
        if self._failure == _INTERRUPTED:
            return KeyboardInterrupt()
        is_own = self._failure == text and not isinstance(error, StoreUnreachable)
        return error if is_own and not _COMM_ERROR.search(text) else ShoalError(self._failure)

    def __enter__(self) -> "Coordinator":
        self._heartbeat_thread.start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        shown = error and self.root_cause(error)
        self._done.set()
        # An exit barrier: the first to exit may close the store, or make torchrun or SLURM kill
        # the rest.
        with contextlib.suppress(StoreUnreachable):
            self._store_client.count("gone", 1)
            deadline = time.monotonic() + min(_EXIT_BARRIER_S, self._heartbeat_timeout / 2)
            while self._store_client.count("gone") < self.env.count and time.monotonic() < deadline:
                time.sleep(POLL_S)
        self._heartbeat_thread.join(1)
        if shown is not None and shown is not error:
            raise shown from None
