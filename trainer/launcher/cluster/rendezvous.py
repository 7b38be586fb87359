"""The rendezvous: how the launchers find each other at the start of a job.

The store may outlive a job, in a sweep or when torchrun restarts one. So the leader gives each job
a new key prefix. A follower asks for it with a random nonce, so that it cannot read a stale reply.
"""

import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from shoal.strategies.errors import ShoalError
from shoal.strategies.parallel.herring.topology import machine_id
from shoal.trainer.launcher.cluster.store_client import (
    Address,
    StoreClient,
    StoreUnreachable,
    serve,
    wait_for_store,
)
from shoal.trainer.launcher.launch_env import LaunchEnv, env_number

POLL_S = 0.05
_DEFAULT_PORT = 29500  # torchrun's
_SLURM_PORTS = range(15000, 25000)
_NOTICE_AFTER_S = 10.0  # a shorter wait gets no notice
_MAX_HEARTBEAT_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Member:
    """A launcher that has joined the rendezvous."""

    host: str
    machine: str  # an identifier, equal for the launchers of one machine
    address: str  # its own end of the connection to the store


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Formats a list such as "ranks 0, 1, 2", cut off after eight numbers."""
    shown = ", ".join(map(str, numbers[:8])) + (", ..." if numbers[8:] else "")
    return f"{noun}{'s' if numbers[1:] else ''} {shown}"


def heartbeat_timeout(timeout_s: float) -> float:
    """Returns the seconds without a heartbeat after which a launcher counts as lost."""
    return min(_MAX_HEARTBEAT_TIMEOUT_S, timeout_s / 2)


def _address(env: LaunchEnv) -> tuple[str, int]:
    """Returns the store's host and port, from MASTER_ADDR and MASTER_PORT or from SLURM."""
    host, port = os.environ.get("MASTER_ADDR"), _DEFAULT_PORT
    if env.started_by == "srun":
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "")
        host = host or re.sub(r"\[(\d+).*?\]", r"\1", nodes).split(",")[0]  # of gpu[07-09],gpu12
        # Two steps of a job may run at once.
        number = env_number("SLURM_JOB_ID", 0) + 1009 * env_number("SLURM_STEP_ID", 0)
        port = _SLURM_PORTS[number % len(_SLURM_PORTS)]
    if not host:
        raise ShoalError(
            f"This is one of {env.count} processes, but MASTER_ADDR does not say where they "
            "meet.\nSet it to the address of the first machine."
        )
    if not 0 < (port := env_number("MASTER_PORT", port)) < 2**16:
        raise ShoalError(f"MASTER_PORT={port} is no port.\nTry MASTER_PORT={_DEFAULT_PORT}.")
    return host, port


class Rendezvous:
    """One launcher's side of the rendezvous. `notify` gets a notice if the wait is long."""

    def __init__(self, env: LaunchEnv, timeout_s: float, notify: Callable[[str], None]) -> None:
        self.address: Address = _address(env)
        self.where = f"{self.address[0]}:{self.address[1]}"
        self._env, self._timeout, self._notify = env, timeout_s, notify
        self._noun = {"torchrun": "rank", "srun": "task", "hand": "machine"}[env.started_by]
        self._start = time.monotonic()
        self._has_notified = False

    def _notify_if_slow(self, awaited: str) -> None:
        if not self._has_notified and time.monotonic() - self._start > _NOTICE_AFTER_S:
            self._has_notified = True
            self._notify(f"Waiting for {awaited} at {self.where}, for up to {self._timeout:g} s.")

    def _wait(self, missing: Sequence[int]) -> None:
        """Sleeps for one poll, or raises if the `missing` launchers are out of time."""
        awaited = numbered(self._noun, missing)
        if time.monotonic() - self._start > self._timeout:
            raise ShoalError(
                f"{awaited.capitalize()} of {self._env.count} did not arrive at {self.where} "
                f"within {self._timeout:g} s.\nStart the job on every machine, with that address, "
                "and check the firewall; or raise strategy.timeout_s."
            )
        self._notify_if_slow(awaited)
        time.sleep(POLL_S)

    def join(self) -> tuple[StoreClient, list[Member]]:
        """Waits for all launchers. Returns a client with the job's key prefix, and the members."""
        if self._env.serves_store:
            serve(self.address[1])
        own_address = wait_for_store(
            self.address, self._timeout, lambda: self._notify_if_slow("an answer")
        )
        member = asdict(Member(socket.gethostname(), machine_id(), own_address))
        try:
            store = StoreClient(self.address, heartbeat_timeout(self._timeout))
            prefix = self._follow(store, member) if self._env.index else self._lead(store, member)
            store.prefix = f"{prefix}/"
            members = store.get_all(f"member/{i}" for i in range(self._env.count))
        except StoreUnreachable as down:
            raise ShoalError(
                f"Lost {self.where} before the job had started: {down}.\nSee that machine's output."
            ) from None
        return store, [Member(**each) for each in members or []]

    def _lead(self, store: StoreClient, member: dict[str, str]) -> str:
        """Hands a new key prefix to every follower, and returns it once all have joined."""
        prefix, missing = f"shoal/{secrets.token_hex(8)}", list(range(1, self._env.count))
        store.put(f"{prefix}/member/0", member)
        try:
            while missing := [i for i in missing if not store.get(f"{prefix}/member/{i}")]:
                for nonce in filter(None, (store.get(f"shoal/hello/{i}") for i in missing)):
                    store.put(f"shoal/welcome/{nonce}", [prefix, self._env.count])
                self._wait(missing)
        except ShoalError as error:
            store.put(f"{prefix}/outcome", str(error))
            time.sleep(1)  # for the others to read it, while the store is still there
            raise
        store.put(f"{prefix}/outcome", "met")
        return prefix

    def _follow(self, store: StoreClient, member: dict[str, str]) -> str:
        """Gets the key prefix from the leader, and returns it once all have joined."""
        store.put(f"shoal/hello/{self._env.index}", nonce := secrets.token_hex(8))
        while not (reply := store.get(f"shoal/welcome/{nonce}")):
            self._wait([0])
        prefix: str = reply[0]
        if reply[1] != self._env.count:
            raise ShoalError(
                f"This job has {self._env.count} {self._noun}s, and the one at {self.where} has "
                f"{reply[1]}.\nStart all the machines alike."
            )
        store.put(f"{prefix}/member/{self._env.index}", member)
        # Lets the leader time out first, since it knows who is missing.
        self._start += heartbeat_timeout(self._timeout) / 2
        while not (outcome := store.get(f"{prefix}/outcome")):
            others = range(self._env.count)
            self._wait([i for i in others if not store.get(f"{prefix}/member/{i}")] or [0])
        if outcome != "met":
            raise ShoalError(outcome)
        return prefix
