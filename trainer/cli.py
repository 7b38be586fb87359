"""The `shoal` command, which hands over to one of `commands/`. Imports no torch."""

import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import shoal
from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.commands import evaluate, export, generate, plan, predict, report, verify
from shoal.trainer.commands import train as training
from shoal.trainer.system.terminal import escaping_program


class _Command(NamedTuple):
    module: ModuleType
    purpose: str
    takes_folder: bool = True  # as its first argument


_COMMANDS = {
    "train": _Command(training, "train a model, or continue a run", takes_folder=False),
    "plan": _Command(
        plan, "predict the speed and memory of each way to split the work", takes_folder=False
    ),
    "verify": _Command(
        verify, "check that a job gives the result of one process", takes_folder=False
    ),
    "report": _Command(report, "compare the runs of a sweep"),
    "eval": _Command(evaluate, "score a run's model"),
    "generate": _Command(generate, "continue a text with a run's language model"),
    "predict": _Command(predict, "label images, or answer conversations, with a run's model"),
    "export": _Command(export, "write a run's weights as safetensors, or as a Hugging Face folder"),
}


def train() -> None:
    """What `train.py` calls: `shoal train`, with the arguments in `sys.argv`."""
    with escaping_program():
        training.run("train")


def _run(name: str, words: list[str]) -> None:
    command = _COMMANDS[name]
    if (
        "-h" in words or "--help" in words
    ) and command.module is not training:  # Hydra has its help
        return print(command.module.__doc__, end="")
    if command.takes_folder and (not words or ("=" in words[0] and not Path(words[0]).exists())):
        sys.exit(f"shoal {name} needs a run's folder first.\nSee shoal {name} --help.")
    try:
        command.module.main(words)
    except ShoalError as error:
        sys.exit(str(error))
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(training.INTERRUPTED)


@escaping_program()
def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in _COMMANDS:
        _run(name, sys.argv[2:])
    elif name in ("-h", "--help"):
        print("Usage: shoal COMMAND [key=value ...]\n")
        print("\n".join(f"  {each:10}{command.purpose}" for each, command in _COMMANDS.items()))
        print("\nEach has its own --help.")
    elif name == "--version":
        print(f"shoal {shoal.__version__}")
    else:
        rest = sys.argv[1 if "=" in name else 2 :]
        fix = " ".join(["shoal", closest(name, _COMMANDS) or "train", *rest])
        sys.exit(f"{name} is not a command of shoal ({', '.join(_COMMANDS)}).\nTry {fix}")
