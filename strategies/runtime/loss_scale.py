"""Loss scaling for float16, with one scale and one decision to skip a step on all the ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes

_OF_MEAN = "is_of_mean"


class LossScale:
    """Drives the `GradScaler` of Lightning's precision plug-in, if that has one.

    `on_any_rank` takes a flag on the device, and returns whether any rank has set its own.
    """

    def __init__(
        self, plugin: Any, device: torch.device, on_any_rank: Callable[[Tensor], Tensor]
    ) -> None:
        self._scaler: GradScaler | None = getattr(plugin, "scaler", None)
        self._device, self._on_any_rank = device, on_any_rank
        if (scaler := self._scaler) is not None:
            vars(plugin)["state_dict"] = lambda: scaler.state_dict() | {_OF_MEAN: True}
            vars(plugin)["load_state_dict"] = self._load

    def _load(self, state: dict[str, Any]) -> None:
        """Version 1 of checkpoints has the scale of a summed loss, which is far too small here."""
        assert self._scaler is not None
        own = {} if state.get(_OF_MEAN) else {"scale": self._scaler.get_scale()}
        self._scaler.load_state_dict(state | own)

    @property
    def is_on(self) -> bool:
        return self._scaler is not None

    def read(self) -> float | None:
        """The scale, if there is one. It waits for the device."""
        return None if self._scaler is None else self._scaler.get_scale()

    def in_step(self) -> AbstractContextManager[None]:
        """Within the block, the scaler goes by all the ranks' gradients, as `unscale` left them."""
        if self._scaler is None:
            return nullcontext()
        self._unscale = self._scaler.unscale_
        changes = compat.after_unscaling(self._scaler, self._agree)
        return replaced_attributes([*changes, (self._scaler, "unscale_", lambda _: None)])

    def _agree(self, found: dict[torch.device, Tensor]) -> dict[torch.device, Tensor]:
        own = sum(found.values(), torch.zeros((), dtype=torch.float32, device=self._device))
        return {self._device: self._on_any_rank(own).sign()}

    def scale(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        """Divides the final gradients, before any hook sees them. Every rank must call it."""
        if self._scaler is not None:
            self._unscale(optimizer)
