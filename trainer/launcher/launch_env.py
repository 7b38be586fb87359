"""Reads from the environment whether this launcher is one of several, and which one it is."""

import os
from dataclasses import dataclass
from typing import Literal

import psutil

from shoal.strategies.errors import ShoalError

_SLURM_SHELL = "4294967290"  # the step in which salloc runs its shell


@dataclass(frozen=True)
class LaunchEnv:
    """This launcher's place among the launchers of a job."""

    started_by: Literal["torchrun", "srun", "hand"]
    index: int  # among the launchers; 0 is the leader
    count: int  # of launchers

    @property
    def serves_store(self) -> bool:
        """Whether this launcher hosts the store: the leader does, unless torchrun's agent does."""
        return self.index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def env_number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ShoalError(f"{name}={text} is not a whole number.\nMend it, or unset it.")
    return int(text)


def _is_in_interactive_step() -> bool:
    """Whether this process was started from the shell of `srun --pty`.

    The tasks of an srun in that shell inherit its variable, but have no terminal.
    """
    task = env_number("SLURM_TASK_PID", 0)
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    try:
        return not task or psutil.Process(task).terminal() is not None
    except psutil.Error:  # as in a container
        return os.isatty(0)


def _is_slurm_task() -> bool:
    """Whether srun started this process as one of a step's tasks.

    A batch script and an interactive shell have a task's variables too, but no peers.
    """
    step = os.environ.get("SLURM_STEP_ID")
    is_script = step is None and os.environ.get("ENVIRONMENT") == "BATCH"
    is_shell = step == _SLURM_SHELL or _is_in_interactive_step()
    return "SLURM_PROCID" in os.environ and not is_script and not is_shell


def _read_env(started_by: Literal["torchrun", "srun", "hand"], name: str, count: int) -> LaunchEnv:
    """Reads the launcher's index from the variable `name`, and checks it against `count`."""
    if (index := env_number(name, 0)) >= count:
        fix = f"Number them from 0 to {count - 1}."
        if started_by == "hand":
            fix = f"Set trainer.num_nodes to the number of machines, {index + 1} or more, on each."
        raise ShoalError(f"{name}={index} is too high for a job of {count}.\n{fix}")
    return LaunchEnv(started_by, index, count)


def detect_launch_env(num_nodes: int | None = None) -> LaunchEnv | None:
    """Returns this launcher's place in the job, or None if it is the only launcher.

    `num_nodes` is None before the config is known. A launcher started by hand is then taken to be
    the last.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _read_env("torchrun", "RANK", env_number("WORLD_SIZE", 1))
    tasks = env_number("SLURM_STEP_NUM_TASKS", env_number("SLURM_NTASKS", 1))
    if tasks > 1 and _is_slurm_task():
        return _read_env("srun", "SLURM_PROCID", tasks)
    if "NODE_RANK" in os.environ and (num_nodes != 1 or env_number("NODE_RANK", 0)):
        return _read_env("hand", "NODE_RANK", num_nodes or env_number("NODE_RANK", 0) + 1)
    if num_nodes not in (None, 1):
        raise ShoalError(
            f"trainer.num_nodes={num_nodes}, but nothing says which machine this is.\n"
            "Start it with torchrun or srun, or set MASTER_ADDR and NODE_RANK on each machine."
        )
    return None


def unused_node_notices() -> list[str]:
    """Returns a notice if the job seems to have machines that a single launcher cannot use."""
    if "NODE_RANK" in os.environ:
        return ["NODE_RANK is set, but trainer.num_nodes is 1, so this machine trains alone."]
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
    text = f"SLURM gave this job {nodes} machines. To use them all, put srun before the command."
    return [] if nodes == "1" else [text]
