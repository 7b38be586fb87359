"""Which ranks share a machine, and so a link to the others. Imports no torch."""

import os
import socket
from collections.abc import Hashable, Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError, plural

RanksPerMachine = int | Sequence[int] | None


def identity() -> str:
    """The same for two processes if they have one network stack. Host names alone can repeat."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def assign(counts: int | Sequence[int], ranks: int, key: str = "ranks_per_machine") -> list[int]:
    """Each rank's machine, from one count for all the machines or one for each."""
    if isinstance(counts, int):
        if counts < 1 or ranks % counts:
            raise ShoalError(
                f"{key}={counts} does not divide the {plural(ranks, 'rank')} of this job.\n"
                "List each machine's ranks, as in [2,1], or leave it out to have them found."
            )
        return [rank // counts for rank in range(ranks)]
    if sum(counts) != ranks or min(counts) < 1:
        raise ShoalError(
            f"{key}={list(counts)} does not share out the {plural(ranks, 'rank')} of this job.\n"
            f"Give counts of 1 or more that add up to {ranks}, or leave it out to have them found."
        )
    return [machine for machine, count in enumerate(counts) for _ in range(count)]


def grouped(labels: Sequence[Hashable]) -> list[list[int]]:
    """The ranks of each machine, which need not be neighbours."""
    machines: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        machines.setdefault(label, []).append(rank)
    return list(machines.values())
