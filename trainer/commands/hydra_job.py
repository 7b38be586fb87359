"""The task function that Hydra calls for each job.

A Hydra launcher plugin may pickle it, and call it in another process or on another machine.
"""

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
from shoal.trainer.checkpoints import catalog, resume_config
from shoal.trainer.config import overrides
from shoal.trainer.config.schema import Config
from shoal.trainer.config.units import near
from shoal.trainer.config.values import as_text, dotted
from shoal.trainer.launcher.dispatch import run_job
from shoal.trainer.launcher.job import Command, launch_settings
from shoal.trainer.launcher.launch_env import detect_launch_env
from shoal.trainer.launcher.processes import WorkerFailed, launch
from shoal.trainer.launcher.restarts import is_requeued
from shoal.trainer.launcher.summary import Summary
from shoal.trainer.sweeps import data_version, jobs
from shoal.trainer.sweeps.data_version import DataVersion
from shoal.trainer.system import signals

_OBJECTIVES = (
    *("train_loss", "val_loss", "samples_per_s", "tokens_per_s", "step_s", "data_wait_s"),
    *("peak_memory_bytes", "idle_share", "wall_s", "steps", "parameters"),
)


def is_follower() -> bool:
    """Whether this is one of several launchers, and not the leader."""
    return (env := detect_launch_env()) is not None and env.index > 0


def print_error(message: str) -> None:
    """Prints an error in full on each machine's first launcher, and as one line on the others."""
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID")
    if rank is None or os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        print(message, file=sys.stderr, flush=True)
    else:
        sys.stderr.write(f"Rank {rank} stops too: {message.splitlines()[0]}\n")
        with suppress(KeyboardInterrupt):
            time.sleep(1)  # lets the others print: torchrun kills them once one launcher exits


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _remove_if_empty(folder: Path) -> None:
    """Removes the empty folder of a refused job, which Hydra made before the config was checked."""
    if folder.is_dir() and not any(folder.iterdir()) and folder != Path.cwd():
        folder.rmdir()


def _objective_value(summary: Summary, name: str | None) -> float:
    """Returns the summary's value for an objective; for a per-rank list, the largest.

    The default is the validation loss, or else the training loss, or else NaN.
    """
    if name is None:
        scores = [key for key, value in summary.items() if key[:4] == "val_" and value is not None]
        if scores == ["val_samples"]:  # a training loss would be compared with others' val_loss
            return math.nan
        losses = (summary.get("val_loss"), summary.get("train_loss"), math.nan)
        return float(next(loss for loss in losses if loss is not None))
    largest = {k: max(v, default=None) if isinstance(v, list) else v for k, v in summary.items()}
    numbers = {key: value for key, value in largest.items() if isinstance(value, int | float)}
    if name not in numbers:
        raise ShoalError(
            f"objective={name} is not a figure in this run's summary.json.\n"
            f"Try objective={closest(name, numbers) or 'samples_per_s'}."
        )
    return float(numbers[name])


def _replace_nans(values: list[float], sweeper: Any) -> list[float]:
    """Replaces each NaN with the worst value for its objective's direction.

    A NaN would end Optuna's sweep. The worst value steers it away instead.
    """
    if (directions := sweeper.get("direction")) is None:
        return values
    directions = list(directions) if OmegaConf.is_list(directions) else [directions] * len(values)
    worst = (-math.inf if "maximize" in str(direction) else math.inf for direction in directions)
    return [bad if math.isnan(value) else value for value, bad in zip(values, worst, strict=False)]


@dataclass
class HydraJob:
    """The task function of one command. It is called once for each job of a sweep."""

    action: str  # train, eval, plan or verify
    args: list[str]  # the arguments, as they were typed
    prepared: list[str]  # the same, as they were passed to Hydra
    prints_errors: bool = True
    launch: str = field(default_factory=lambda: secrets.token_hex(8))  # identifies this command
    summaries: list[Summary] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    data_versions: list[DataVersion] = field(default_factory=list)
    sample_checksums: dict[str, str | None] = field(default_factory=dict)  # by the data's settings

    def _command(self, job: Any, config: DictConfig, task_overrides: list[str]) -> Command:
        keys, in_sweep = set(map(_key, task_overrides)), job.mode == RunMode.MULTIRUN
        if overrides.replaces_config(job):
            keys.add(resume_config.REPLACES_CONFIG)
        swept = {
            _key(override)
            for override in task_overrides
            if in_sweep and override not in self.prepared
        }
        keys |= {"run_dir"} if in_sweep else set()
        stated = frozenset(overrides.stated_keys(job))
        if overrides.run_config_in(self.args) is not None:
            stated = frozenset(key for key, _ in dotted(OmegaConf.to_container(config)))  # type: ignore[arg-type]
        return Command(keys, swept, self.action, self.args, is_requeued(), stated=stated)

    def _data_version(self, config: DictConfig, keys: set[str]) -> DataVersion | None:
        """None if the config has a mistake, which the job itself reports."""
        with suppress(ShoalError):
            settings = launch_settings(config)
            data, samples = settings.data.model_dump(), None
            if settings.resume not in (None, "auto"):  # it has the checkpoint's data, if no other
                saved = resume_config.saved_config(catalog.find(settings.resume))
                data = {"saved": saved["data"], **data}
            elif not str(data.get("_target_")).startswith("shoal.") and not settings.in_process:
                samples = self._sample_checksum(settings, keys)  # first: it may download files
            known = [*self.data_versions, *jobs.data_versions(Path(config.run_dir).parent)]
            self.data_versions.append(version := data_version.of(data, known))
            return version.model_copy(update={"samples": samples})
        return None

    def _sample_checksum(self, settings: Config, keys: set[str]) -> str | None:
        if (key := repr((settings.data, settings.seed))) not in self.sample_checksums:
            self.sample_checksums[key] = None
            with suppress(WorkerFailed):
                entry = "shoal.trainer.worker.data_sample:describe"
                [self.sample_checksums[key]] = launch(entry, [[settings, keys]], lambda event: None)
        return self.sample_checksums[key]

    def _claim(self, config: DictConfig, task_overrides: list[str], command: Command) -> jobs.Slot:
        """Claims a folder for a sweep's job, which its overrides and settings identify."""

        def identifying(pairs: Any) -> dict[str, str]:
            texts = {key: as_text(value) for key, value in pairs}
            ignored = ["run_dir", "objective", "plan"]
            ignored += ["resume"] if config.get("resume") in (None, "auto") else []
            return {key: text for key, text in texts.items() if key.split(".")[0] not in ignored}

        given = ((_key(override), overrides.value_of(override)) for override in task_overrides)
        settings: Any = OmegaConf.to_container(config)
        record = jobs.Record(
            overrides=identifying(given),
            settings=identifying(dotted(settings)),
            data=self._data_version(config, command.keys | command.stated),
            launch=self.launch,
            number=HydraConfig.get().job.num,
        )
        swept = command.swept if config.get("resume") == "auto" or command.is_restart else None
        return jobs.claim(Path(config.run_dir), record, swept)

    def __call__(self, config: DictConfig) -> float | list[float]:
        """Runs one job, and returns its objective, or a list of several.

        A job that is refused or fails prints why and does not raise, so that a sweep goes on.
        """
        with signals.saving_first():
            return self._run(config)

    def _run(self, config: DictConfig) -> float | list[float]:
        if signals.stop_request.is_set():  # a signal came too late to stop the previous job
            raise KeyboardInterrupt
        signals.stop_request.can_defer = False
        job, slot = HydraConfig.get(), None
        task_overrides: Any = OmegaConf.to_container(job.overrides.task)
        command, wanted = self._command(job, config, task_overrides), config.get("objective")
        names = list(wanted) if OmegaConf.is_list(wanted) else [wanted]
        config.run_dir = job.runtime.output_dir
        config_is_from_run = overrides.run_config_in(self.args) is not None
        if config_is_from_run and config.get("resume") and "resume" not in command.keys:
            config.resume = "auto"  # do not inherit the checkpoint that the saved run started from
        if job.mode == RunMode.MULTIRUN and not is_follower():
            slot = self._claim(config, task_overrides, command)
            config.run_dir = str(slot.folder)
            is_restart = command.is_restart or slot.is_restart
            command = command._replace(is_restart=is_restart, finished=slot.finished)
            shown = [
                override for override in task_overrides if _key(override) in command.swept
            ] or task_overrides
            done = " has finished before." if slot.finished else ""
            print(f"\nJob {slot.folder.name}: {' '.join(shown)}{done}", flush=True)
            if slot.replaces is not None:
                print(f"Note: Its data has changed. The old results stay in {near(slot.replaces)}.")
        summary = None
        try:
            for name in (name for name in names if name and not str(name).startswith("val_")):
                _objective_value(dict.fromkeys(_OBJECTIVES, 0), name)  # rejects a bad name early
            summary = run_job(config, command, overrides.shadowed_files(job, command.keys))
            self.summaries.append(summary)
            values = [_objective_value(summary, name) for name in names]
        except ShoalError as error:
            if self.prints_errors or job.mode == RunMode.MULTIRUN:
                print_error(str(error))
            self.errors.append(str(error))
            values = [math.nan] * len(names)
            if slot is not None and summary is None:
                with suppress(OSError):
                    slot.write(str(error))
        finally:
            if job.mode != RunMode.MULTIRUN:
                _remove_if_empty(Path(job.runtime.output_dir))
        values = _replace_nans(values, job.sweeper)
        return values if OmegaConf.is_list(wanted) else values[0]
