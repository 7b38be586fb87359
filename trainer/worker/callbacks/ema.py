"""An exponential moving average of the weights that warms up, for `callbacks=ema`."""

from typing import Any

import torch
from lightning.pytorch import callbacks
from torch import Tensor


class EMAWeightAveraging(callbacks.EMAWeightAveraging):
    """With `warmup`, the decay after n updates is at most (1 + n) / (10 + n).

    Under a constant 0.999, the average of a run of 150 steps would be 86% its first weights. The
    class has the name of Lightning's, so that it takes over the state that that one saved.
    """

    def __init__(
        self,
        decay: float = 0.999,
        warmup: bool = True,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
    ) -> None:
        schedule = update_every_n_steps, update_starting_at_step, update_starting_at_epoch
        super().__init__(device, use_buffers, decay, *schedule)
        # Lightning's takes no other formula than its own.
        callbacks.WeightAveraging.__init__(self, device, use_buffers, avg_fn=self._average)
        self._decay, self._warmup = decay, warmup
        self._updates: int | None = 0  # None for an average that began without a warm-up

    def _average(self, average: Tensor, current: Tensor, _: Tensor) -> Tensor:
        decay = self._decay
        if self._warmup and self._updates is not None:
            decay = min(decay, self._updates / (self._updates + 9))  # this one is counted already
        return decay * average + (1 - decay) * current

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        is_due = super().should_update(step_idx, epoch_idx)
        if is_due and self._updates is not None:
            self._updates += 1
        return is_due

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"updates": self._updates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._updates = state_dict.get("updates")
