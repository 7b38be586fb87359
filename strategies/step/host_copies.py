"""Copies many tensors from a device to the host, and waits for the device only once."""

from typing import Any

import torch
from torch import Tensor


class HostCopies:
    """A context manager. The copies that are started within it can be read once it has ended."""

    def __init__(self) -> None:
        self._device: torch.device | None = None

    def __enter__(self) -> "HostCopies":
        return self

    def start(self, value: Any) -> Any:
        """Returns a tensor's copy on the host. Anything else is returned as it is."""
        if not isinstance(value, Tensor) or value.is_cpu:
            return value
        self._device = value.device
        return value.to("cpu", non_blocking=True)

    def __exit__(self, *_: object) -> None:
        if self._device is not None:
            torch.zeros((), device=self._device).item()  # it queues behind the copies
