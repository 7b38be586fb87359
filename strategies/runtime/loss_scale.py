"""Loss scaling for float16, with one scale and one decision to skip a step on all the ranks.

torch's scale is meant for a mean, and Shoal's backward pass is of the sum over the targets. So a
new scale is divided by their number: by a guess in the first step, and then by that step's.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes

_GUESSED_TARGETS = 256
_IS_DIVIDED = "_shoal_is_divided"


class LossScale:
    """Drives the `GradScaler` of Lightning's precision plug-in, if that has one.

    `on_any_rank` takes a flag on the device, and returns whether any rank has set its own.
    """

    def __init__(
        self, plugin: Any, device: torch.device, on_any_rank: Callable[[Tensor], Tensor]
    ) -> None:
        self._scaler: GradScaler | None = getattr(plugin, "scaler", None)
        self._device, self._on_any_rank = device, on_any_rank
        self._given = self._scaler and self._scaler.state_dict()  # before any checkpoint's
        self._is_guessed = False
        self.targets = 1.0  # by which the last batch's loss is divided

    def _multiply(self, scaler: GradScaler, factor: float) -> None:
        scaler.load_state_dict(scaler.state_dict() | {"scale": scaler.get_scale() * factor})

    def after_step(self) -> None:
        if self._is_guessed and self._scaler is not None and self.targets > 0:
            self._multiply(self._scaler, _GUESSED_TARGETS / 2 ** round(math.log2(self.targets)))
            self._is_guessed = False

    def read(self) -> float | None:
        """The scale of the sum, if there is one. It waits for the device."""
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

    def start(self) -> None:
        """Puts the scale on the device. A stage that has no loss would otherwise never have one."""
        if (scaler := self._scaler) is not None and not hasattr(scaler, _IS_DIVIDED):
            setattr(scaler, _IS_DIVIDED, True)
            if scaler.is_enabled() and scaler.state_dict() == self._given:
                self._multiply(scaler, 1 / _GUESSED_TARGETS)
                self._is_guessed = True
        self.scale(torch.zeros((), device=self._device))
