"""Finds the line of the user's code that has led to a call, through torch's code and Shoal's."""

import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import torch

_NOT_THE_USERS = (
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[1]),
    sysconfig.get_path("stdlib") + "/contextlib",
)


class Callers(NamedTuple):
    line: str
    functions: list[str]  # the names of those between that line and here


def callers() -> Callers:
    frame: Any = sys._getframe(1)  # noqa: SLF001
    functions = []
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        functions.append(frame.f_code.co_name)
        frame = frame.f_back
    return Callers(f"{frame.f_code.co_filename}:{frame.f_lineno}", functions)
