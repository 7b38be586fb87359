"""The function that Hydra calls for each job. A launcher may pickle it, and call it elsewhere."""

import math
import os
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.checkpoints import resume_config
from shoal.trainer.config import overrides
from shoal.trainer.config.values import as_text, dotted
from shoal.trainer.launcher.dispatch import run_job
from shoal.trainer.launcher.job import Command
from shoal.trainer.launcher.launch_env import detect_launch_env
from shoal.trainer.launcher.restarts import is_requeued
from shoal.trainer.launcher.summary import Summary
from shoal.trainer.sweeps import jobs
from shoal.trainer.system import signals

_OBJECTIVES = (
    *("train_loss", "val_loss", "samples_per_s", "tokens_per_s", "step_s", "data_wait_s"),
    *("peak_memory_bytes", "idle_share", "wall_s", "steps", "parameters"),
)


def follows() -> bool:
    return (env := detect_launch_env()) is not None and env.index > 0


def print_error(message: str) -> None:
    """In full once on each machine, and in a line from each further launcher there."""
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID")
    if rank is None or os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        print(message, file=sys.stderr, flush=True)
    else:
        sys.stderr.write(f"Rank {rank} stops too: {message.splitlines()[0]}\n")
        with suppress(KeyboardInterrupt):
            time.sleep(1)  # once one has gone, torchrun ends the others, spoken or not


def add_cwd_to_path() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _remove_if_empty(folder: Path) -> None:
    """Hydra makes the folder before the config can be refused."""
    if folder.is_dir() and not any(folder.iterdir()) and folder != Path.cwd():
        folder.rmdir()


def _figure(summary: Summary, name: str | None) -> float:
    if name is None:
        losses = (summary.get("val_loss"), summary.get("train_loss"), math.nan)
        return float(next(loss for loss in losses if loss is not None))
    largest = {k: max(v, default=None) if isinstance(v, list) else v for k, v in summary.items()}
    figures = {key: value for key, value in largest.items() if isinstance(value, int | float)}
    if name not in figures:
        raise ShoalError(
            f"objective={name} is not a figure in this run's summary.json.\n"
            f"Try objective={closest(name, figures) or 'samples_per_s'}."
        )
    return float(figures[name])


def _for_sweeper(values: list[float], sweeper: Any) -> list[float]:
    """A NaN would end Optuna's sweep. The worst value there is steers it away instead."""
    if (ways := sweeper.get("direction")) is None:
        return values
    ways = list(ways) if OmegaConf.is_list(ways) else [ways] * len(values)
    worst = (-math.inf if "maximize" in str(way) else math.inf for way in ways)
    return [bad if math.isnan(value) else value for value, bad in zip(values, worst, strict=False)]


@dataclass
class HydraJob:
    action: str  # train, eval or plan
    words: list[str]  # as they were typed
    prepared: list[str]  # as Hydra got them
    launch: str = field(default_factory=lambda: secrets.token_hex(8))
    has_failed: bool = False

    def _command(self, job: Any, task_overrides: list[str]) -> Command:
        keys, in_sweep = set(map(_key, task_overrides)), job.mode == RunMode.MULTIRUN
        if job.job.config_name != "config" or job.runtime.config_sources[1].schema != "pkg":
            keys.add(resume_config.WHOLE)
        swept = {_key(word) for word in task_overrides if in_sweep and word not in self.prepared}
        keys |= {"run_dir"} if in_sweep else set()
        return Command(keys, swept, self.action, self.words, is_requeued())

    def _claim(self, config: DictConfig, task_overrides: list[str], command: Command) -> jobs.Slot:
        def telling(pairs: Any) -> dict[str, str]:
            texts = {key: as_text(value) for key, value in pairs}
            idle = ["run_dir", "objective", "plan"]
            idle += ["resume"] if config.get("resume") in (None, "auto") else []
            return {key: text for key, text in texts.items() if key.split(".")[0] not in idle}

        given = ((_key(word), overrides.value_of(word)) for word in task_overrides)
        settings: Any = OmegaConf.to_container(config)
        record = jobs.Record(
            overrides=telling(given),
            settings=telling(dotted(settings)),
            launch=self.launch,
        )
        swept = command.swept if config.get("resume") == "auto" or command.is_again else None
        return jobs.claim(Path(config.run_dir), record, swept)

    def __call__(self, config: DictConfig) -> float | list[float]:
        """The objective. A job that is refused or fails says why, and does not raise."""
        if signals.request.is_made():  # too late for the job before
            raise KeyboardInterrupt
        signals.request.can_wait = False
        add_cwd_to_path()
        job, slot = HydraConfig.get(), None
        task_overrides: Any = OmegaConf.to_container(job.overrides.task)
        command, wanted = self._command(job, task_overrides), config.get("objective")
        names = list(wanted) if OmegaConf.is_list(wanted) else [wanted]
        config.run_dir = job.runtime.output_dir
        is_a_runs = Path(job.runtime.config_sources[1].path, "train.log").exists()
        if is_a_runs and config.get("resume") and "resume" not in command.keys:
            config.resume = "auto"  # where that run came from is not one of its settings
        if job.mode == RunMode.MULTIRUN and not follows():
            slot = self._claim(config, task_overrides, command)
            config.run_dir = str(slot.folder)
            again = command.is_again or slot.is_again
            command = command._replace(is_again=again, finished=slot.finished)
            shown = [
                word for word in task_overrides if _key(word) in command.swept
            ] or task_overrides
            done = " has finished before." if slot.finished else ""
            print(f"\nJob {slot.folder.name}: {' '.join(shown)}{done}", flush=True)
        summary = None
        try:
            for name in (name for name in names if name and not str(name).startswith("val_")):
                _figure(dict.fromkeys(_OBJECTIVES, 0), name)  # before the run, as far as can be
            summary = run_job(config, command, overrides.shadowed_files(job))
            values = [_figure(summary, name) for name in names]
        except ShoalError as error:
            print_error(str(error))
            self.has_failed, values = True, [math.nan] * len(names)
            if slot is not None and summary is None:
                with suppress(OSError):
                    slot.write(str(error))
        finally:
            if job.mode != RunMode.MULTIRUN:
                _remove_if_empty(Path(job.runtime.output_dir))
        values = _for_sweeper(values, job.sweeper)
        return values if OmegaConf.is_list(wanted) else values[0]
