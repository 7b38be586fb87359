"""Joins the pieces that a pass computes into whole tensors, on every rank.

Each rank adds its pieces to zeros, and one sum over the ranks then gives rows, partial sums and
whole tensors alike. Scalars go between the hosts, in one message, and in float64.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import psutil
import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.nodes import Value
from shoal.strategies.messages.objects import start_gathering
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.rules.placements import PARTIAL, WHOLE, Piece, Rows

_WORTH_A_CHECK = 256 << 20  # bytes


def check_memory(values: Sequence[Value], cause: str) -> None:
    if (size := sum(value.spec.nbytes for value in values)) < _WORTH_A_CHECK:
        return
    largest = max(values, key=lambda value: value.spec.nbytes).spec
    free = psutil.virtual_memory().available
    if (device := largest.device).type == "cuda":
        free = torch.cuda.get_device_properties(device).total_memory
        free -= torch.cuda.memory_allocated(device)
    if size > free:
        raise ShoalError(
            f"{cause} needs a tensor of shape {list(largest.shape)} for the whole batch at once. "
            f"That takes {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free.\n"
            "Reduce each sample's part first, as by its loss or its argmax, or try a smaller batch."
        )


class Totals:
    """With `are_grads`, the pieces are gradients. Those, and any `on_device`, avoid the host."""

    def __init__(
        self, values: Sequence[Value], mesh: Mesh, are_grads: bool = False, on_device: bool = False
    ) -> None:
        self._values, self._mesh, self._are_grads = values, mesh, are_grads
        # A replica's ranks along these axes have the same values, and terms of the gradients.
        self._is_copy = not (are_grads or on_device or mesh.is_first("context", "tensor"))
        self._sums: dict[Value, Tensor] = {}
        self._scalars = [
            value
            for value in (() if are_grads or on_device else values)
            if value.is_scalar and not value.spec.dtype.is_complex
        ]
        self._numbers: Callable[[], list[list[float]]] | None = None  # waits for each rank's
        self.waits_for: torch.device | None = None  # a device that other copies are coming from

    def _zeros(self, value: Value) -> Tensor:
        shape, _, dtype, device = value.spec
        return torch.empty_permuted(shape, value.spec.order, dtype=dtype, device=device).zero_()

    def add(self, value: Value, piece: Piece, tensor: Tensor) -> None:
        """The gradient of a whole tensor is a sum over the pieces, and the reverse."""
        rows, so_far = value.placement, self._sums.get(value)
        counts_once = rows is (PARTIAL if self._are_grads else WHOLE)
        if self._is_copy or piece.is_dummy or (counts_once and not piece.is_first):
            return
        tensor = tensor.detach().to_dense()
        if type(rows) is Rows:
            so_far = self._sums[value] = self._zeros(value) if so_far is None else so_far
            rows.add(so_far, piece.rows, tensor)
        elif so_far is not None:
            so_far.add_(tensor)
        elif any(value is each for each in self._scalars):
            self._sums[value] = tensor.to(torch.float64, copy=True)
        else:
            self._sums[value] = self._zeros(value).copy_(tensor)

    def to_host(self) -> None:
        """The step's one wait for the device. Call it as soon as the last piece has been added.

        The scalars then travel between the hosts during the remaining backward passes.
        """
        if self._numbers is not None:
            return
        own = [self._sums.get(value) for value in self._scalars]
        copies = [None if each is None else each.to("cpu", non_blocking=True) for each in own]
        devices = (each.device for each in own if each is not None and not each.is_cpu)
        if (device := next(devices, self.waits_for)) is not None:
            torch.zeros((), device=device).item()  # it queues behind the copies
        numbers = [0.0 if each is None else each.item() for each in copies]
        self._numbers = start_gathering(numbers, self._mesh.host if numbers else None)

    def of_any_rank(self) -> dict[Value, Tensor]:
        """Finishes those that have a piece on some rank. A missing gradient is not one of zeros."""
        if self._values:
            flags = self._mesh.gather_numbers([value in self._sums for value in self._values])
            self._values = list(compress(self._values, map(any, zip(*flags, strict=True))))
        return dict(zip(self._values, self.finish(), strict=True))

    def finish(self, axis: str | None = None) -> list[Tensor]:
        """Every rank must call it. With an `axis`, only the ranks along that add their pieces."""
        self.to_host()
        assert self._numbers is not None
        sums = map(sum, zip(*self._numbers(), strict=True))
        numbers = dict(zip(self._scalars, sums, strict=True))
        results = []
        for value in self._values:
            shape, _, dtype, device = value.spec
            if value in numbers:
                value.number = torch.full(shape, numbers[value], dtype=torch.float64, device="cpu")
                results.append(value.number.to(dtype, copy=True).to(device, non_blocking=True))
            else:
                total = self._sums.pop(value) if value in self._sums else self._zeros(value)
                self._mesh.sum_(total, axis)
                results.append(total)
        return results
