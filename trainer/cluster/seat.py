"""Reads from the environment whether this launcher is one of several, and where they meet."""

import os
from dataclasses import dataclass
from typing import Literal

from shoal.strategies.errors import ShoalError

_DEFAULT_PORT = 29500  # torchrun's
_SLURM_PORTS = range(15000, 25000)
_SLURM_SHELL = "4294967290"  # the step in which salloc runs its shell


@dataclass(frozen=True)
class Seat:
    starter: Literal["torchrun", "srun", "hand"]
    index: int  # among the launchers; number 0 leads
    count: int

    @property
    def serves_store(self) -> bool:
        return self.index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def meeting_point(self) -> tuple[str, int]:
        host, port = os.environ.get("MASTER_ADDR"), _DEFAULT_PORT
        if self.starter == "srun":
            from lightning.fabric.plugins.environments import SLURMEnvironment

            nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
            host = host or (nodes and SLURMEnvironment.resolve_root_node_address(nodes))
            port = _SLURM_PORTS[_number("SLURM_JOB_ID", 0) % len(_SLURM_PORTS)]
        if not host:
            raise ShoalError(
                f"This is one of {self.count} processes, but MASTER_ADDR does not say where they "
                "meet.\nSet it to the address of the first machine."
            )
        if not 0 < (port := _number("MASTER_PORT", port)) < 2**16:
            raise ShoalError(f"MASTER_PORT={port} is no port.\nTry MASTER_PORT={_DEFAULT_PORT}.")
        return host, port


def _number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ShoalError(f"{name}={text} is not a whole number.\nMend it, or unset it.")
    return int(text)


def _is_slurm_task() -> bool:
    """A batch script and an interactive shell have a task's variables, but no peers."""
    step = os.environ.get("SLURM_STEP_ID")
    is_script = step is None and os.environ.get("ENVIRONMENT") == "BATCH"
    is_shell = step == _SLURM_SHELL or "SLURM_PTY_PORT" in os.environ
    return "SLURM_PROCID" in os.environ and not is_script and not is_shell


def _seat(starter: Literal["torchrun", "srun", "hand"], name: str, count: int) -> Seat:
    if (index := _number(name, 0)) >= count:
        fix = f"Number them from 0 to {count - 1}."
        if starter == "hand":
            fix = f"Set trainer.num_nodes to the number of machines, {index + 1} or more, on each."
        raise ShoalError(f"{name}={index} is too high for a job of {count}.\n{fix}")
    return Seat(starter, index, count)


def find_seat(num_nodes: int | None = None) -> Seat | None:
    """None for a launcher that has the job to itself.

    Before the config is known, a launcher started by hand is taken to be the last.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _seat("torchrun", "RANK", _number("WORLD_SIZE", 1))
    tasks = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1))
    if tasks > 1 and _is_slurm_task():
        return _seat("srun", "SLURM_PROCID", tasks)
    if "NODE_RANK" in os.environ and (num_nodes != 1 or _number("NODE_RANK", 0)):
        return _seat("hand", "NODE_RANK", num_nodes or _number("NODE_RANK", 0) + 1)
    if num_nodes not in (None, 1):
        raise ShoalError(
            f"trainer.num_nodes={num_nodes}, but nothing says which machine this is.\n"
            "Start it with torchrun or srun, or set MASTER_ADDR and NODE_RANK on each machine."
        )
    return None


def unused_allocation() -> list[str]:
    """A notice if the job seems to have machines that a lone launcher cannot use."""
    if "NODE_RANK" in os.environ:
        return ["NODE_RANK is set, but trainer.num_nodes is 1, so this machine trains alone."]
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
    text = f"SLURM gave this job {nodes} machines. To use them all, put srun before the command."
    return [] if nodes == "1" else [text]
