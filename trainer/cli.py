"""The `shoal` command, and Hydra under it. Imports no torch, so that help is quick."""

import os
import signal
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
from omegaconf import DictConfig

import shoal
from shoal.strategies.errors import ShoalError, closest
from shoal.trainer import arguments, signals
from shoal.trainer.cluster import restarts
from shoal.trainer.commands import evaluate, export, generate, report, survey
from shoal.trainer.entry import Entry, complain, find_users_code, follows
from shoal.trainer.sweeps.jobs import NoteFolder
from shoal.trainer.units import near

_COMMANDS = {
    "train": "train a model, or continue a run",
    "plan": "predict the speed and memory of each way to split the work",
    "report": "compare the runs of a sweep",
    "eval": "score a run's model",
    "generate": "continue a text with a run's language model",
    "export": "write a run's weights as safetensors, or as a Hugging Face folder",
}
_ON_A_FOLDER = {"eval": evaluate, "generate": generate, "export": export, "report": report}
_INTERRUPTED = 130


def _hydras_folder(action: str) -> AbstractContextManager[str | None]:
    """Only the launcher that leads a run makes a folder. Any other's Hydra gets a scratch one."""
    return TemporaryDirectory(prefix="shoal-") if follows() or action == "plan" else nullcontext()


def _close_sweep(folder: Path, entry: Entry) -> None:
    print(flush=True)
    records = (run.record for run in report.report(folder) if run.record)
    entry.has_failed |= any(r.error for r in records if r.launch == entry.launch)
    if (results := folder / "optimization_results.yaml").exists():
        print(f"The sweeper's best is in {near(results)}")


def _run_hydra(action: str) -> bool:
    """Whether all went well."""

    @hydra.main(config_path="pkg://shoal.conf", config_name="config", version_base="1.3")
    def objective(config: DictConfig) -> Any:
        return entry(config)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors arrive here, instead of on screen
    words, NoteFolder.folder = sys.argv[1:], None
    scoring = time.strftime("eval_%Y-%m-%d_%H-%M-%S") if action == "eval" else None
    if name := scoring or restarts.lasting_name(words):
        os.environ["SHOAL_RUN_NAME"] = name
    try:
        with _hydras_folder(action) as scratch:
            sys.argv[1:] = arguments.prepare(words, scratch)
            entry = Entry(action, words, sys.argv[1:])
            objective()
            if NoteFolder.folder is not None and scratch is None:
                _close_sweep(NoteFolder.folder, entry)
    except KeyboardInterrupt:
        if signals.request.signal == signal.SIGUSR1 and not follows():
            restarts.requeue()
        sys.exit(_INTERRUPTED)
    return not entry.has_failed


def _launch(action: str) -> None:
    find_users_code()
    try:
        with signals.in_launcher():
            went_well = _run_hydra(action)
    except Exception as error:
        if (message := arguments.explain(error, sys.argv[1:])) is None:
            raise
        complain(message)
        sys.exit(1)
    if not went_well:
        sys.exit(1)


def train(scores: bool = False) -> None:
    _launch("eval" if scores else "train")


def _plan(words: list[str]) -> None:
    if "-h" in words or "--help" in words:
        return print(survey.__doc__, end="")
    if "-m" in words or "--multirun" in words:
        sys.exit("shoal plan tries every value by itself.\nLeave out -m, and the keys to try.")
    sys.argv[:2] = ["shoal plan"]
    _launch("plan")


def _use_folder(command: str, words: list[str]) -> None:
    if "-h" in words or "--help" in words:
        return print(_ON_A_FOLDER[command].__doc__, end="")
    if not words or ("=" in words[0] and not Path(words[0]).exists()):
        sys.exit(f"shoal {command} needs a run's folder first.\nSee shoal {command} --help.")
    if command == "eval":
        sys.argv[:] = ["shoal eval", *words[1:], f"resume={arguments.quote(words[0])}"]
        return train(scores=True)
    find_users_code()
    try:
        _ON_A_FOLDER[command].main(words)
    except ShoalError as error:
        sys.exit(str(error))
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(_INTERRUPTED)


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command == "train":
        sys.argv[:2] = ["shoal train"]
        train()
    elif command == "plan":
        _plan(sys.argv[2:])
    elif command in _ON_A_FOLDER:
        _use_folder(command, sys.argv[2:])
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
