"""Decides when the working folder is searched for Python modules.

Someone else's checkpoint can come with a `safetensors.py`. So a command that opens saved files
searches the folder only once a `_target_`, which is trusted by then, names a module in it.
"""

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import all_suffixes

from shoal.trainer.config import overrides

_NAMES_SAVED_FILES = re.compile(r"\+*(resume|init_from)=(?!auto$|null$)")
_NEVER_THE_USERS = ("shoal", "torch", "lightning")  # a checkpoint may name these unasked


def add_working_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def opens_saved_files(args: Sequence[str]) -> bool:
    """Whether a job's arguments name a checkpoint or a run, or the working folder is a run's."""
    names_run = any(map(_NAMES_SAVED_FILES.match, args)) or overrides.run_config_in(args)
    return bool(names_run) or overrides.is_in_run()


def add_folder_of(target: str) -> None:
    """Adds the working folder if it has the target's module."""
    top = re.split("[.:]", target)[0]
    is_here = os.path.isdir(top) or any(os.path.isfile(top + end) for end in all_suffixes())
    if is_here and top not in _NEVER_THE_USERS:
        add_working_folder()
