"""Copies a rank's state to the host's memory, from which it is written while training goes on.

Getting fresh pages from the system takes five to ten times as long as the copy. So the buffers are
kept from one save to the next, and can be made before the first.
"""

import torch
from torch import Tensor

from shoal.strategies.parallel.sharding import dtensors


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    return type(tensor) is Tensor and not is_special


class Staging:
    """Its methods take the tensors that this rank writes. Only one may run at a time."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def _fits(self, key: str, tensor: Tensor) -> bool:
        buffer, rows = self._buffers.get(key), dtensors.local(tensor)
        return buffer is not None and (buffer.shape, buffer.dtype) == (rows.shape, rows.dtype)

    def missing_bytes(self, tensors: dict[str, Tensor]) -> int:
        lacking = (dtensors.local(t) for key, t in tensors.items() if not self._fits(key, t))
        return sum(rows.numel() * rows.element_size() for rows in lacking)

    def reserve(self, tensors: dict[str, Tensor]) -> None:
        """Makes the buffers that it lacks, and frees the others. It reads no values."""
        self._buffers = {k: self._buffers[k] for k, t in tensors.items() if self._fits(k, t)}
        for key, tensor in tensors.items():
            if key not in self._buffers and _is_dense(rows := dtensors.local(tensor)):
                self._buffers[key] = torch.zeros(rows.shape, dtype=rows.dtype, device="cpu")

    def release(self) -> None:
        self._buffers = {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def copies_of(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The copies are overwritten by the next call."""
        self.reserve(tensors)

        def copy(key: str, tensor: Tensor) -> Tensor:
            if not _is_dense(rows := dtensors.local(tensor)):
                return tensor.to("cpu", copy=True)
            return dtensors.with_local(tensor, self._buffers[key].copy_(rows))

        return {key: copy(key, tensor) for key, tensor in tensors.items()}
