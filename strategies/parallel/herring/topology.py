"""Finds which ranks share a machine, and so a network link. Imports no torch."""

import os
import socket
from collections.abc import Hashable, Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError, plural

RanksPerMachine = int | Sequence[int] | None


def machine_id() -> str:
    """Returns a machine id that two processes share if they have the same network stack.

    The host name alone would not do, as it can repeat.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def assign_machines(
    counts: int | Sequence[int], ranks: int, key: str = "ranks_per_machine"
) -> list[int]:
    """Returns each rank's machine, given one rank count for all the machines or one for each."""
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


def ranks_by_machine(labels: Sequence[Hashable]) -> list[list[int]]:
    """Groups the ranks by machine label. A machine's ranks need not be consecutive."""
    machines: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        machines.setdefault(label, []).append(rank)
    return list(machines.values())
