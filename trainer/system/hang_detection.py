"""Tells a rank that hangs from one that only waits for it in a collective. Imports no torch."""

import re
import sys
import threading
import traceback

from shoal.trainer.system.tracebacks import is_user_code

TIMED_OUT = re.compile(r"(?i)timed out waiting|timeout caused|did not reach a synchronised")
_COMMUNICATION_PATHS = ("/torch/distributed/", "/strategies/")


def stuck_location() -> str | None:
    """Describes where the main thread is, if that is in the user's code or in data loading.

    Returns None anywhere else, as when it waits for another rank.
    """
    frames = sys._current_frames()  # noqa: SLF001 (documented, despite its name)
    stack = traceback.extract_stack(frames[threading.main_thread().ident or 0])
    for frame in reversed(stack):
        if is_user_code(frame.filename):
            return f"It is at:\n{''.join(traceback.format_list([frame])).rstrip()}"
        if "/torch/utils/data/" in frame.filename:
            return "It is waiting for its data."
        if any(part in frame.filename for part in _COMMUNICATION_PATHS):
            break
    return None
