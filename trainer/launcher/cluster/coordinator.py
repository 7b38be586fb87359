"""The launchers of one job: they share small facts, watch each other, and stop together.

The watching is done here, and not in the ranks, because a rank that waits in a collective learns
only that it timed out. Each launcher counts up a pulse in the store, and watches the next one's.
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
_INQUEST_S = 2.0  # for the cause of a broken connection to be reported, or a pulse to be missed
_SEARCH_S = 5.0  # for the launcher of a stuck rank to find that it is
_FAREWELL_S = 3.0
_MOST_NOTICES = 100
_INTERRUPTED = "interrupted"
_SYMPTOM = re.compile(
    r"gloo|NCCL|Dist\w+Error|ConnectionError|by peer|Timed out|Broken pipe|did not reach a sync"
)


class Coordinator:
    """A context manager. However one launcher leaves it, the others learn why."""

    def __init__(self, env: LaunchEnv, timeout_s: float, say: Callable[[str], None]) -> None:
        self.env = env
        self._say = say
        self._limit = heartbeat_timeout(timeout_s)
        self._rendezvous = Rendezvous(env, timeout_s, say)
        self._store_client, self.members = self._rendezvous.attend()
        own = self.members[env.index].machine
        self.neighbours = [i for i, member in enumerate(self.members) if member.machine == own]
        self.machines = len({member.machine for member in self.members})
        self.ranks: list[list[int]] = []  # that each launcher starts, once that is known
        self._topics = itertools.count()
        self.has_timed_out = False  # a rank of any launcher
        self._verdict: str | None = None
        self._notices_read = 0
        self._notices_sent: set[str] = set()
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    @property
    def store(self) -> tuple[str, int, str]:
        """Where the ranks meet in their turn: a host, a port and a prefix."""
        return (*self._rendezvous.address, f"{self._store_client.prefix}ranks")

    def interface(self) -> str | None:
        if self.machines == 1:
            return loopback_interface()
        others = (m.address for i, m in enumerate(self.members) if i not in self.neighbours)
        own = self.members[self.env.index].address
        return interface_towards(a for a in (own, *others) if not is_loopback(a))

    def name(self, index: int) -> str:
        return self._names([index])

    def _names(self, indices: list[int]) -> str:
        places = [self.members[i] for i in indices]
        hosts = ", ".join(list(dict.fromkeys(f"{m.host} ({m.address})" for m in places))[:8])
        ranks = [rank for i in indices for rank in self.ranks[i]] if self.ranks else []
        if not ranks and self.env.started_by == "torchrun":
            ranks = indices
        return f"{numbered('rank', ranks)} on {hosts}" if ranks else hosts

    # Sharing

    def check(self) -> None:
        """Raises if the job has ended elsewhere. The leader also passes on the others' notices."""
        if self._verdict == _INTERRUPTED:
            raise KeyboardInterrupt
        if self._verdict is not None:
            raise ShoalError(self._verdict)
        while not self.env.index and (
            text := self._store_client.get(f"notice/{self._notices_read + 1}")
        ):
            self._notices_read += 1
            self._say(text)

    def tell_leader(self, notice: str) -> None:
        if notice not in self._notices_sent and len(self._notices_sent) < _MOST_NOTICES:
            self._notices_sent.add(notice)
            self._store_client.put(f"notice/{self._store_client.count('notices', 1)}", notice)

    def leave(self, name: str, text: str) -> None:
        self._store_client.put(f"left/{name}", text)

    def collect(self, name: str) -> str | None:
        text: str | None = self._store_client.get(f"left/{name}")
        return text

    def share(self, value: Any = None) -> list[Any]:
        """Every launcher's value. It waits for as long as they show signs of life."""
        topic = next(self._topics)
        self._store_client.put(f"{topic}/{self.env.index}", value)
        keys = [f"{topic}/{index}" for index in range(self.env.count)]
        while (values := self._store_client.get_all(keys)) is None:
            self.check()
            time.sleep(POLL_S)
        return values

    # Failing

    def _lost(self, indices: list[int], sign: str) -> str:
        return (
            f"Lost {self._names(indices)}: {sign}.\nIts process was killed, or its machine or link "
            "is down. Look there, and start the job again."
        )

    def _lost_store(self, down: StoreUnreachable) -> str:
        return (
            f"Lost the first machine, at {self._rendezvous.where}: {down}.\nIts job was killed, "
            "or it or the link to it is down. Look there, and start the job again."
        )

    def _watch(self) -> None:
        watched = (self.env.index + 1) % self.env.count
        heartbeat, heard = -1, time.monotonic()
        try:
            while self._verdict is None and not self._done.is_set():
                self._store_client.count(f"heartbeat/{self.env.index}", 1)
                if heartbeat != (heartbeat := self._store_client.count(f"heartbeat/{watched}")):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self._limit:
                    silent = self._silent() or [watched]
                    sign = f"no sign of life for {self._limit:g} s"
                    self._store_client.put_first("verdict", self._lost(silent, sign))
                if signals.request.is_made() and signals.request.can_wait:
                    self._store_client.put_first("signal", signals.request.signal)
                if number := self._store_client.get(
                    "signal"
                ):  # the one that got it may have no ranks
                    signals.request.note(number)
                self.has_timed_out = bool(self._store_client.count("timed out"))
                self._verdict = self._store_client.get("verdict") or self._verdict
                self._done.wait(_HEARTBEAT_S)
        except StoreUnreachable as down:
            self._verdict = self._lost_store(down)

    def _silent(self) -> list[int]:
        """The launchers whose pulse stands still for a moment."""
        others = [index for index in range(self.env.count) if index != self.env.index]
        before = {index: self._store_client.count(f"heartbeat/{index}") for index in others}
        for _ in range(round(min(_INQUEST_S, self._limit / 2) / _HEARTBEAT_S) + 1):
            self._store_client.count(f"heartbeat/{self.env.index}", 1)
            if self._store_client.get("verdict"):
                return []
            time.sleep(_HEARTBEAT_S)
        return [
            index
            for index in others
            if self._store_client.count(f"heartbeat/{index}") == before[index]
        ]

    def _silent_after(self, symptom: str) -> list[int]:
        """Gives the launcher that knows the cause the time to report it."""
        start = time.monotonic()
        if TIMED_OUT.search(symptom):
            self._store_client.count("timed out", 1)
        silent = self._silent()
        while (
            not silent
            and self._store_client.count("timed out")
            and not self._store_client.get("verdict")
        ):
            if time.monotonic() - start > _SEARCH_S:
                break
            time.sleep(_HEARTBEAT_S)
        return silent

    def conclude(self, error: BaseException) -> BaseException:
        """The error to show: this one, unless it only follows from another."""
        text = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else str(error)
        if not isinstance(error, ShoalError | KeyboardInterrupt):
            text = f"The launcher of {self.name(self.env.index)} failed: {error!r}"
        try:
            if self._verdict is None:
                silent = self._silent_after(text) if _SYMPTOM.search(text) else []
                cause = self._lost(silent, "the connection broke") if silent else text
                self._verdict = self._store_client.put_first("verdict", cause)
        except StoreUnreachable as down:
            follows = isinstance(error, StoreUnreachable) or _SYMPTOM.search(text)
            self._verdict = self._verdict or (self._lost_store(down) if follows else text)
        if self._verdict == _INTERRUPTED:
            return KeyboardInterrupt()
        is_own = self._verdict == text and not isinstance(error, StoreUnreachable)
        return error if is_own and not _SYMPTOM.search(text) else ShoalError(self._verdict)

    def __enter__(self) -> "Coordinator":
        self._watcher.start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        shown = error and self.conclude(error)
        self._done.set()
        # Whoever leaves first may take the store along, or have torchrun or SLURM end the rest.
        with contextlib.suppress(StoreUnreachable):
            self._store_client.count("gone", 1)
            deadline = time.monotonic() + min(_FAREWELL_S, self._limit / 2)
            while self._store_client.count("gone") < self.env.count and time.monotonic() < deadline:
                time.sleep(POLL_S)
        self._watcher.join(1)
        if shown is not None and shown is not error:
            raise shown from None
