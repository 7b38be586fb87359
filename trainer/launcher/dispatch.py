"""Runs a job alone, or as one of the launchers that torchrun or SLURM has started."""

import importlib
import os
from collections.abc import Sequence

from omegaconf import DictConfig

from shoal.trainer.launcher import summary
from shoal.trainer.launcher.job import Command, Job, launch_settings
from shoal.trainer.launcher.launch_env import detect_launch_env, unused_allocation
from shoal.trainer.launcher.processes import process_context


def _import_torch_quietly() -> None:
    """torch prints a C++ stack for each failed call to its store. It reads this as it loads."""
    own = os.environ.get("TORCH_CPP_LOG_LEVEL")
    os.environ["TORCH_CPP_LOG_LEVEL"] = own or "FATAL"
    importlib.import_module("torch")
    if own is None:
        del os.environ["TORCH_CPP_LOG_LEVEL"]


def run_job(config: DictConfig, command: Command, notices: Sequence[str]) -> summary.Summary:
    nodes = launch_settings(config).trainer.num_nodes
    is_imagined = command.action == "plan" and detect_launch_env() is None
    if is_imagined or (env := detect_launch_env(nodes)) is None:
        return Job(config, command).run([*notices, *unused_allocation()])
    process_context()  # its imports go on beside the next
    _import_torch_quietly()
    from shoal.trainer.launcher.cluster.job import ClusterJob  # its store is torch's

    return ClusterJob(config, command, env).run(list(notices))
