"""What to try after running out of memory, from what the run has not tried yet."""

import re
from collections.abc import Sequence

RAN_OUT = "Memory has run out."
_SIGNS = re.compile(r"MemoryError|out of memory|can't allocate memory|not enough memory|by SIGKILL")


def on_memory(failure: str, hints: Sequence[str]) -> str:
    """Further lines for the failure's message, if memory may be its cause."""
    if not _SIGNS.search(failure):
        return ""
    start = "The system does that when memory runs out. If so, try"
    if "SIGKILL" not in failure:
        start = f"{RAN_OUT} Try"
    return f"\n{start} {', '.join([*hints, 'more devices'])}, or a smaller data.batch_size."
