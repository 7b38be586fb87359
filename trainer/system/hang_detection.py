"""Tells a rank that is stuck from one that only waits for it. Imports no torch."""

import re
import sys
import threading
import traceback

from shoal.trainer.system.tracebacks import is_users

TIMED_OUT = re.compile(r"(?i)timed out waiting|timeout caused|did not reach a synchronised")
_WAITING = ("/torch/distributed/", "/strategies/")


def stuck_location() -> str | None:
    """Where this process's main thread is, if that is in the user's code or in loading data."""
    frames = sys._current_frames()  # noqa: SLF001 (documented, despite its name)
    stack = traceback.extract_stack(frames[threading.main_thread().ident or 0])
    for frame in reversed(stack):
        if is_users(frame.filename):
            return f"It is at:\n{''.join(traceback.format_list([frame])).rstrip()}"
        if "/torch/utils/data/" in frame.filename:
            return "It is waiting for its data."
        if any(part in frame.filename for part in _WAITING):
            break
    return None
