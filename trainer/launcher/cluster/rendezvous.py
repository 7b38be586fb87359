"""How the launchers find each other at the start of a job.

The store may outlive a job, in a sweep or when torchrun restarts one. So the leader gives each job
a new prefix for its keys, and hands it out in answer to a word that each launcher makes up.
"""

import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from shoal.strategies.errors import ShoalError
from shoal.strategies.herring.topology import identity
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
_QUIET_S = 10.0  # a wait that is not worth a word
_LONGEST_SILENCE_S = 60.0


@dataclass(frozen=True)
class Member:
    host: str
    machine: str
    address: str  # as the meeting point sees it


def numbered(noun: str, numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:8])) + (", ..." if numbers[8:] else "")
    return f"{noun}{'s' if numbers[1:] else ''} {shown}"


def heartbeat_timeout(timeout_s: float) -> float:
    """After so long without a sign of life, a machine counts as lost."""
    return min(_LONGEST_SILENCE_S, timeout_s / 2)


def _address(env: LaunchEnv) -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR"), _DEFAULT_PORT
    if env.started_by == "srun":
        from lightning.fabric.plugins.environments import SLURMEnvironment  # slow to import

        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
        host = host or (nodes and SLURMEnvironment.resolve_root_node_address(nodes))
        port = _SLURM_PORTS[env_number("SLURM_JOB_ID", 0) % len(_SLURM_PORTS)]
    if not host:
        raise ShoalError(
            f"This is one of {env.count} processes, but MASTER_ADDR does not say where they "
            "meet.\nSet it to the address of the first machine."
        )
    if not 0 < (port := env_number("MASTER_PORT", port)) < 2**16:
        raise ShoalError(f"MASTER_PORT={port} is no port.\nTry MASTER_PORT={_DEFAULT_PORT}.")
    return host, port


class Rendezvous:
    def __init__(self, env: LaunchEnv, timeout_s: float, say: Callable[[str], None]) -> None:
        self.address: Address = _address(env)
        self.where = f"{self.address[0]}:{self.address[1]}"
        self._env, self._timeout, self._say = env, timeout_s, say
        self._noun = {"torchrun": "rank", "srun": "task", "hand": "machine"}[env.started_by]
        self._start = time.monotonic()
        self._has_spoken = False

    def _mention(self, awaited: str) -> None:
        if not self._has_spoken and time.monotonic() - self._start > _QUIET_S:
            self._has_spoken = True
            self._say(f"Waiting for {awaited} at {self.where}, for up to {self._timeout:g} s.")

    def _wait(self, missing: Sequence[int]) -> None:
        awaited = numbered(self._noun, missing)
        if time.monotonic() - self._start > self._timeout:
            raise ShoalError(
                f"{awaited.capitalize()} of {self._env.count} did not arrive at {self.where} "
                f"within {self._timeout:g} s.\nStart the job on every machine, with that address, "
                "and check the firewall; or raise strategy.timeout_s."
            )
        self._mention(awaited)
        time.sleep(POLL_S)

    def attend(self) -> tuple[StoreClient, list[Member]]:
        if self._env.serves_store:
            serve(self.address[1])
        own = wait_for_store(self.address, self._timeout, lambda: self._mention("an answer"))
        member = asdict(Member(socket.gethostname(), identity(), own))
        try:
            store = StoreClient(self.address, heartbeat_timeout(self._timeout))
            job = self._follow(store, member) if self._env.index else self._lead(store, member)
            store.prefix = f"{job}/"
            members = store.get_all(f"member/{i}" for i in range(self._env.count))
        except StoreUnreachable as down:
            raise ShoalError(
                f"Lost {self.where} before the job had started: {down}.\nSee that machine's output."
            ) from None
        return store, [Member(**each) for each in members or []]

    def _lead(self, store: StoreClient, member: dict[str, str]) -> str:
        job, missing = f"shoal/{secrets.token_hex(8)}", list(range(1, self._env.count))
        store.put(f"{job}/member/0", member)
        try:
            while missing := [i for i in missing if not store.get(f"{job}/member/{i}")]:
                for word in filter(None, (store.get(f"shoal/hello/{i}") for i in missing)):
                    store.put(f"shoal/welcome/{word}", [job, self._env.count])
                self._wait(missing)
        except ShoalError as error:
            store.put(f"{job}/outcome", str(error))
            time.sleep(1)  # for the others to read it, while the store is still there
            raise
        store.put(f"{job}/outcome", "met")
        return job

    def _follow(self, store: StoreClient, member: dict[str, str]) -> str:
        store.put(f"shoal/hello/{self._env.index}", word := secrets.token_hex(8))
        while not (welcome := store.get(f"shoal/welcome/{word}")):
            self._wait([0])
        job: str = welcome[0]
        if welcome[1] != self._env.count:
            raise ShoalError(
                f"This job has {self._env.count} {self._noun}s, and the one at {self.where} has "
                f"{welcome[1]}.\nStart all the machines alike."
            )
        store.put(f"{job}/member/{self._env.index}", member)
        self._start += heartbeat_timeout(self._timeout) / 2  # the leader knows who is missing
        while not (outcome := store.get(f"{job}/outcome")):
            others = range(self._env.count)
            self._wait([i for i in others if not store.get(f"{job}/member/{i}")] or [0])
        if outcome != "met":
            raise ShoalError(outcome)
        return job
