"""Drafts: short-lived copies of a module's weights, for scouting and timing before it is built."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.model.deferred_init import like, materialized_copy, named_tensors, own_tensors
from shoal.strategies.model.pretrained import float32_tensors
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in


class Drafts:
    """Makes copies of the module's parameters and buffers, as they would be on `device`.

    A deferred matrix is drawn at random, and never read from a file.
    """

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device, self.dtype = device, dtype
        self.by_name = dict(named_tensors(module))
        self.buffers = set(map(id, module.buffers()))
        self.updated: set[str] = set()  # the names of those that were changed in place
        self._module = module
        self._float32 = {id(tensor) for _, _, tensor in float32_tensors(module)}
        self._pooled = {id(b) for norm in batch_norms_in(module) for b in norm.buffers()}
        self._names = {id(tensor): name for name, tensor in self.by_name.items()}
        self._copies: dict[Tensor, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._names

    def dtype_for(self, tensor: Tensor) -> torch.dtype:
        is_cast = tensor.is_floating_point() and id(tensor) not in self._float32
        return self.dtype if self.dtype and is_cast else tensor.dtype

    def of(self, tensor: Tensor) -> Tensor:
        """The draft of a weight. Any other tensor is returned as it is."""
        if tensor in self and tensor not in self._copies:
            values = materialized_copy(tensor, draft=True).detach()
            self._copies[tensor] = like(tensor, values.to(self.device, self.dtype_for(tensor)).data)
        return self._copies[tensor] if tensor in self else tensor

    def _stub(self, tensor: Tensor) -> Tensor:
        if tensor not in self:
            return tensor
        return torch.empty((), dtype=self.dtype_for(tensor), device=self.device).expand(
            tensor.shape
        )

    def run(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operation with drafts in place of the weights among its arguments."""
        weights = [tensor for tensor in glue.operands(args, kwargs) if tensor in self]
        if not weights or name == "__hash__":
            return func(*args, **kwargs)
        if name in glue.READS_TYPE or name in glue.READS_SHAPE:
            return func(*glue.map_operands(self._stub, args), **kwargs)
        args, kwargs = glue.map_operands(self.of, (args, kwargs))
        result = func(*args, **kwargs)
        return next((weight for weight in weights if result is self._copies.get(weight)), result)

    def written(self) -> list[str]:
        """The names of the present drafts that were changed in place, but for BatchNorm's."""
        ids = (id(t) for t, copy in self._copies.items() if compat.version_counter(copy))
        return [self._names[each] for each in ids if each not in self._pooled]

    def free(self) -> None:
        """Frees the drafts' memory, although an autograd graph may still refer to them."""
        self.updated.update(self.written())
        for copy in self._copies.values():
            if copy.requires_grad:
                copy.grad, copy.data = None, copy.new_empty(0)
        self._copies = {}

    @contextmanager
    def in_place_of(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Gives the modules drafts instead of these weights, within the block."""
        wanted = set(weights)
        places = [
            (part, name, tensor)
            for part in self._module.modules()
            for name, tensor in own_tensors(part)
            if tensor in wanted
        ]
        try:
            for part, name, tensor in places:
                setattr(part, name, self.of(tensor))
            yield
        finally:
            for part, name, tensor in places:
                setattr(part, name, tensor)
            self._copies = {}
