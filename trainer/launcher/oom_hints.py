"""Suggests the settings that a run has not tried yet, after it runs out of memory."""

import re
from collections.abc import Sequence

OUT_OF_MEMORY = "Memory has run out."
_OOM_PATTERN = re.compile(
    r"MemoryError|out of memory|can't allocate memory|not enough memory|by SIGKILL"
)


def hint_for(failure: str, hints: Sequence[str]) -> str:
    """Returns the text to append to a failure's message; empty unless memory may be the cause."""
    if not _OOM_PATTERN.search(failure):
        return ""
    start = "The system does that when memory runs out. If so, try"
    if "SIGKILL" not in failure:
        start = f"{OUT_OF_MEMORY} Try"
    return f"\n{start} {', '.join([*hints, 'more devices'])}, or a smaller data.batch_size."
