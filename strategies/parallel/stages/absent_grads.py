"""Gives other ranks' parameters `Absent` gradients while hooks run.

With None, a hook that clips by the norm of all the gradients would silently take a stage's for the
model's. These know their norms, so it is exact. The optimizer must not see them.
"""

from collections.abc import Container

import torch
import torch.distributed as dist
from torch import nn

from shoal.strategies.compat import local_tensor
from shoal.strategies.parallel.stages.absent import Absent, Origin


class AbsentGrads:
    """`primary` has the parameters that this rank speaks for."""

    def __init__(
        self, module: nn.Module, primary: Container[nn.Parameter], device: torch.device
    ) -> None:
        self._parameters, self._primary, self._device = list(module.parameters()), primary, device
        self._absent = {i: p for i, p in enumerate(self._parameters) if isinstance(p, Absent)}
        self._grads: dict[int, Absent] = {}
        self._hidden: list[tuple[Absent, torch.Tensor]] = []

    def _all_norms(self) -> torch.Tensor:
        """Each gradient's norm, and whether it exists and is sparse. Every rank must call it."""
        table = torch.zeros(3, len(self._parameters), dtype=torch.float64, device=self._device)
        for i, p in enumerate(self._parameters):
            if p in self._primary and p.grad is not None:
                dense = p.grad.coalesce().values() if p.grad.is_sparse else local_tensor(p.grad)
                table[0, i], table[1, i] = torch.linalg.vector_norm(dense).double().square(), 1
                table[2, i] = p.grad.is_sparse
        dist.all_reduce(table)
        table[0].sqrt_()
        return table

    def show(self, with_norms: bool) -> None:
        shown = [i for i, p in self._absent.items() if p.requires_grad]
        if with_norms:
            norms, (exist, sparse) = (table := self._all_norms())[0], table[1:].tolist()
            shown = [i for i, has in enumerate(exist) if has and i in self._absent]
        self._hidden = []
        for i in shown:
            p, grad = self._absent[i], self._grads.get(i)
            if grad is None or (grad.dtype, grad.device) != (p.dtype, p.device):
                origin = Origin(f"The gradient of {p.origin.name}", p.origin.holders, True)
                grad = self._grads[i] = Absent(p, origin)
            grad.origin.norm = norms[i] if with_norms else None
            grad.origin.is_sparse = with_norms and bool(sparse[i])
            p.grad = grad

    def hide(self) -> None:
        self._hidden = [(p, grad) for p in self._absent.values() if (grad := p.grad) is not None]
        for p, _ in self._hidden:
            p.grad = None

    def show_again(self) -> None:
        while self._hidden:
            p, grad = self._hidden.pop()
            p.grad = grad
