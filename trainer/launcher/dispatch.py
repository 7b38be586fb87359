"""Runs a job from a single launcher, or as one of the launchers of a cluster job."""

import importlib
import os
from collections.abc import Sequence

from omegaconf import DictConfig

from shoal.strategies.errors import ShoalError
from shoal.trainer.launcher import summary
from shoal.trainer.launcher.in_process import InProcessJob
from shoal.trainer.launcher.job import Command, Job, launch_settings
from shoal.trainer.launcher.launch_env import detect_launch_env, unused_node_notices
from shoal.trainer.launcher.processes import process_context
from shoal.trainer.launcher.restarts import torchrun_notices


def _import_torch_quietly() -> None:
    """Imports torch with its C++ logging off, unless the user has set a level.

    Otherwise it prints a C++ stack for each failed call to its store. It reads the level on import.
    """
    user_level = os.environ.get("TORCH_CPP_LOG_LEVEL")
    os.environ["TORCH_CPP_LOG_LEVEL"] = user_level or "FATAL"
    importlib.import_module("torch")
    if user_level is None:
        del os.environ["TORCH_CPP_LOG_LEVEL"]


def run_job(config: DictConfig, command: Command, notices: Sequence[str]) -> summary.Summary:
    """Runs the job and returns its summary. `notices` are shown at its start."""
    nodes = launch_settings(config).trainer.num_nodes
    plans_locally = command.action == "plan" and detect_launch_env() is None  # for any num_nodes
    if plans_locally or (env := detect_launch_env(nodes)) is None:
        kind = InProcessJob if config.get("in_process") else Job
        return kind(config, command).run([*notices, *unused_node_notices()])
    if config.get("in_process"):
        raise ShoalError("in_process=true is for one launcher.\nTry in_process=false.")
    process_context()  # starts the fork server, whose imports overlap with torch's here
    _import_torch_quietly()
    from shoal.trainer.launcher.cluster.job import ClusterJob  # imports torch, for its store

    return ClusterJob(config, command, env).run([*notices, *torchrun_notices()])
