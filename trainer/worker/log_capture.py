"""Sends libraries' output to a log file, and forwards what is meant for the user."""

import io
import logging
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalWarning
from shoal.trainer.protocol.events import Notice, Printed, Send
from shoal.trainer.system.tracebacks import is_user_code

# Where torch's warnings about a model, a loss or an optimizer are raised or reported.
_MODEL_WARNING_PATHS = (
    "/torch/nn/modules/",
    "/torch/nn/functional",
    "/torch/optim/",
    "/worker/lightning_module.py",
    *("/strategies/graph/", "/strategies/model/", "/strategies/runtime/"),  # they call them
)
_LIBRARY_WARNING = re.compile(r"/(lightning|torchmetrics)(_utilities)?/")
# Lightning's advice on what Shoal has set up, or says in its own words.
_NOT_ABOUT_USER_CODE = re.compile(
    r"does not have many workers|persistent_workers|available but not used|`srun` command"
    r"|smaller than the logging interval|module\(s\) in eval mode|Checkpoint directory"
    r"|but have no logger configured|`max_epochs` was not set|tensorboardX|Experiment logs dir"
    r"|Using `DistributedSampler`|You passed in a `val_dataloader` but have no"
)


def redirect_output(path: Path) -> None:
    """Appends stdout and stderr to `path`, by file descriptor so as to catch C++ output too."""
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _warning_library(text: str, category: type[Warning], filename: str) -> str | None:
    """Lightning or torchmetrics, if it is their warning about the user's module, data or hooks."""
    found = _LIBRARY_WARNING.search(filename.rpartition("-packages")[2])
    is_advice = issubclass(category, UserWarning | RuntimeWarning)
    if not found or not is_advice or _NOT_ABOUT_USER_CODE.search(text):
        return None
    return "Lightning" if found[1] == "lightning" else found[1]


def forward_warnings(send: Send, keep_others: bool) -> None:
    """Sends Shoal's warnings, and those about the user's code, to the launcher as notices.

    Other warnings are shown as usual if `keep_others`. If not, they are dropped, and so is
    Lightning's logging below the error level.
    """
    show_other = warnings.showwarning

    def show(message: Any, category: type[Warning], filename: str, line: int, *rest: Any) -> None:
        if issubclass(category, ShoalWarning):
            send(Notice(str(message)))
        elif is_user_code(filename):
            send(Notice(f"{filename}:{line}: {message}"))
        elif category is UserWarning and any(part in filename for part in _MODEL_WARNING_PATHS):
            send(Notice(f"torch warns: {message}"))
        elif library := _warning_library(str(message), category, filename):
            send(Notice(f"{library} warns: {message}"))
        elif keep_others:
            show_other(message, category, filename, line, *rest)

    warnings.showwarning = show  # type: ignore[assignment]
    if not keep_others:
        logging.getLogger("lightning").setLevel(logging.ERROR)


class _Forwarder(io.TextIOBase):
    def __init__(self, send: Send) -> None:
        self._send = send
        self._file = sys.stdout
        self._partial = ""

    def fileno(self) -> int:
        return self._file.fileno()

    def write(self, text: str) -> int:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self._send(Printed(line))
        return self._file.write(text)


def forward_prints(send: Send) -> None:
    """Sends each line that is printed to the launcher, as well as to stdout."""
    sys.stdout = _Forwarder(send)
