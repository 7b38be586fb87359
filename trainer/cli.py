"""The `shoal` command, and the Hydra entry under it. Imports no torch, so that help is quick."""

import math
import os
import signal
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

import shoal
from shoal.strategies.errors import ShoalError, closest
from shoal.trainer import arguments, resuming, signals
from shoal.trainer.cluster import restarts
from shoal.trainer.cluster.seat import find_seat
from shoal.trainer.commands import evaluate, export, generate
from shoal.trainer.job import Command, run

_COMMANDS = {
    "train": "train a model, or continue a run",
    "eval": "score a run's model",
    "generate": "continue a text with a run's language model",
    "export": "write a run's weights as safetensors, or as a Hugging Face folder",
}
_ON_A_RUN = {"eval": evaluate, "generate": generate, "export": export}
_INTERRUPTED = 130


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _command(job: Any, overrides: list[str], scores: bool) -> Command:
    keys, in_sweep = set(map(_key, overrides)), job.mode == RunMode.MULTIRUN
    if job.job.config_name != "config" or job.runtime.config_sources[1].schema != "pkg":
        keys.add(resuming.WHOLE)
    if in_sweep and "resume" in keys:
        keys.add("run_dir")
    swept = {_key(word) for word in overrides if in_sweep and word not in sys.argv}
    return Command(keys, swept, scores)


def _run_job(config: DictConfig, scores: bool) -> float | None:
    """The final loss, or None for a job that was refused or failed, and has said why."""
    if signals.request.is_made():  # too late for the job before
        raise KeyboardInterrupt
    signals.request.can_wait = False
    job = HydraConfig.get()
    in_sweep = job.mode == RunMode.MULTIRUN
    overrides: Any = OmegaConf.to_container(job.overrides.task)
    if in_sweep and not _follows():
        print(f"\nJob {job.job.num}: {' '.join(overrides)}", flush=True)
    config.run_dir = job.runtime.output_dir
    try:
        summary = run(config, _command(job, overrides, scores), arguments.shadowed_files(job))
    except ShoalError as error:
        _complain(str(error))
        return None
    finally:
        if not in_sweep:
            _remove_if_empty(Path(job.runtime.output_dir))
    losses = (summary["val_loss"], summary["train_loss"], math.nan)
    return float(next(loss for loss in losses if loss is not None))


def _remove_if_empty(folder: Path) -> None:
    """Hydra makes the folder before the config can be refused."""
    if folder.is_dir() and not any(folder.iterdir()) and folder != Path.cwd():
        folder.rmdir()


def _follows() -> bool:
    return (seat := find_seat()) is not None and seat.index > 0


def _hydras_folder() -> AbstractContextManager[str | None]:
    """Only the launcher that leads makes a run folder. The others' Hydra gets a scratch one."""
    return TemporaryDirectory(prefix="shoal-") if _follows() else nullcontext()


def _complain(message: str) -> None:
    """In full once on each machine, and in a line from each further launcher there."""
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID")
    if rank is None or os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        print(message, file=sys.stderr, flush=True)
    else:
        sys.stderr.write(f"Rank {rank} stops too: {message.splitlines()[0]}\n")
        with suppress(KeyboardInterrupt):
            time.sleep(1)  # once one has gone, torchrun ends the others, spoken or not


def _find_users_code() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def _run_hydra(scores: bool) -> list[float | None]:
    losses = []

    @hydra.main(config_path="pkg://shoal.conf", config_name="config", version_base="1.3")
    def objective(config: DictConfig) -> float:
        losses.append(loss := _run_job(config, scores))
        return math.nan if loss is None else loss

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors arrive here, instead of on screen
    scoring = time.strftime("eval_%Y-%m-%d_%H-%M-%S") if scores else None
    if name := scoring or restarts.lasting_name(sys.argv[1:]):
        os.environ["SHOAL_RUN_NAME"] = name
    try:
        with _hydras_folder() as scratch:
            sys.argv[1:] = arguments.prepare(sys.argv[1:], scratch)
            objective()
    except KeyboardInterrupt:
        if signals.request.signal == signal.SIGUSR1 and not _follows():
            restarts.requeue()
        sys.exit(_INTERRUPTED)
    return losses


def train(scores: bool = False) -> None:
    _find_users_code()
    try:
        with signals.in_launcher():
            losses = _run_hydra(scores)
    except Exception as error:
        if (message := arguments.explain(error, sys.argv[1:])) is None:
            raise
        _complain(message)
        sys.exit(1)
    if None in losses:
        sys.exit(1)


def _use_run(command: str, words: list[str]) -> None:
    if "-h" in words or "--help" in words:
        return print(_ON_A_RUN[command].__doc__, end="")
    if not words or ("=" in words[0] and not Path(words[0]).exists()):
        sys.exit(f"shoal {command} needs a run's folder first.\nSee shoal {command} --help.")
    if command == "eval":
        sys.argv[:] = ["shoal eval", *words[1:], f"resume={arguments.quote(words[0])}"]
        return train(scores=True)
    _find_users_code()
    try:
        _ON_A_RUN[command].main(words)
    except ShoalError as error:
        sys.exit(str(error))
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(_INTERRUPTED)


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command == "train":
        sys.argv[:2] = ["shoal train"]
        train()
    elif command in _ON_A_RUN:
        _use_run(command, sys.argv[2:])
    elif command in ("-h", "--help"):
        print("Usage: shoal COMMAND [key=value ...]\n")
        print("\n".join(f"  {name:10}{purpose}" for name, purpose in _COMMANDS.items()))
        print("\nEach has its own --help.")
    elif command == "--version":
        print(f"shoal {shoal.__version__}")
    else:
        rest = sys.argv[1 if "=" in command else 2 :]
        fix = " ".join(["shoal", closest(command, _COMMANDS) or "train", *rest])
        sys.exit(f"{command} is not a command of shoal ({', '.join(_COMMANDS)}).\nTry {fix}")
