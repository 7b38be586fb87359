"""What to try after running out of memory, from what the run has not tried yet."""

import re

from shoal.trainer.plan import Plan

RAN_OUT = "Memory has run out."
_SIGNS = re.compile(r"MemoryError|out of memory|can't allocate memory|not enough memory|by SIGKILL")


def on_memory(failure: str, plan: Plan) -> str:
    """Further lines for the failure's message, if memory may be its cause."""
    if not _SIGNS.search(failure):
        return ""
    config, layout = plan.config, plan.layout
    samples = config.data.batch_size // (layout.replicas if layout else plan.placement.ranks)
    chunks = config.chunks if isinstance(config.chunks, int) else 1
    more_chunks = min(samples, 2 * chunks)
    tips = {
        f"chunks={more_chunks}": more_chunks > chunks,
        "checkpoint=always": config.checkpoint != "always",
        "schedule=1f1b": layout is not None and layout.schedule != "1f1b",
        "strategy=pipe": layout is None,
        f"strategy.stages={plan.placement.ranks}": layout is not None and layout.replicas > 1,
        "trainer.precision=bf16-mixed": config.trainer.precision == "32-true",
    }
    start = "The system does that when memory runs out. If so, try"
    if "SIGKILL" not in failure:
        start = f"{RAN_OUT} Try"
    overrides = "".join(f"{tip}, " for tip, is_new in tips.items() if is_new)
    return f"\n{start} {overrides}more devices, or a smaller data.batch_size."
