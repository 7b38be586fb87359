"""Suggests the settings that a run has not tried yet, after it runs out of memory."""

import re

from shoal.trainer.config.units import size
from shoal.trainer.protocol.run_spec import MemoryHints

OUT_OF_MEMORY = "Memory has run out."
_OOM_PATTERN = re.compile(
    r"MemoryError|out of memory|can't allocate memory|not enough memory|by SIGKILL"
)


def hint_for(failure: str, hints: MemoryHints) -> str:
    """Returns the text to append to a failure's message; empty unless memory may be the cause."""
    if not _OOM_PATTERN.search(failure):
        return ""
    start = "The system does that when memory runs out." if "SIGKILL" in failure else OUT_OF_MEMORY
    held = f"Weights, gradients and optimizer state take {size(hints.held)} of a rank's"
    if 2 * hints.held > hints.room:
        cause, fixes = "they", [*hints.for_weights, "more devices", "or a smaller model"]
    else:
        cause, fixes = "activations", [*hints.for_activations, "more devices"]
        fixes.append("or a smaller data.batch_size")
    reason = f"{held} {size(hints.room)}, so {cause} are the likely cause."
    return f"\n{start} {reason}\nTry {', '.join(fixes)}."
