"""Learning-rate schedulers, which are stepped after every optimizer step."""

import math
from typing import Annotated

from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

_Steps = Annotated[int, Field(ge=0)]
_LONGEST_DEFAULT_WARMUP = 1000


def cosine(
    optimizer: Optimizer,
    total_steps: int,
    warmup_steps: _Steps | None = None,
    final_share: Annotated[float, Field(ge=0, le=1)] = 0.1,
) -> LambdaLR:
    """Warms up linearly, then decays along a cosine to `final_share` of the full rate.

    By default the warm-up is a tenth of the run, and at most 1,000 steps.
    """
    warmup = warmup_steps
    if warmup is None:
        warmup = min(total_steps // 10, _LONGEST_DEFAULT_WARMUP)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        progress = min(1, (step - warmup) / max(1, total_steps - 1 - warmup))
        return final_share + (1 - final_share) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)


def constant(optimizer: Optimizer, warmup_steps: _Steps = 0) -> LambdaLR:
    """Keeps the rate constant, after an optional linear warm-up."""
    return LambdaLR(optimizer, lambda step: min(1, (step + 1) / max(1, warmup_steps)))
