"""Short-lived copies of a module's weights, for tracing and timing it before it is built."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_items
from shoal.strategies.model.deferred_init import is_deferred, like, materialized_copy
from shoal.strategies.model.pretrained import float32_tensors
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import SplitTensor, as_parameter
from shoal.strategies.seeds import preserve_torch_state, reseed

_LARGE, _SPREAD = 1 << 14, 0.02


class MetaWeights:
    """Makes copies of the module's tensors, as they would be on `device`.

    A large deferred matrix is drawn at random on the device, and never read from a file.
    """

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device, self.dtype, self._module = device, dtype, module
        self._float32 = {id(tensor) for _, _, tensor in float32_tensors(module)}
        self._moved = {
            id(own): i for i, own in enumerate((*module.parameters(), *module.buffers()))
        }
        self.cuts: dict[int, tuple[Axis, Cut]] = {}  # of tensor parallelism, by the weights' ids
        self.current: dict[int, Tensor] = {}  # by the id of the weight that each stands for

    def dtype_for(self, tensor: Tensor) -> torch.dtype:
        is_cast = tensor.is_floating_point() and id(tensor) not in self._float32
        return self.dtype if self.dtype and is_cast else tensor.dtype

    def copy_of(self, tensor: Tensor) -> Tensor:
        is_large = tensor.dim() > 1 and tensor.numel() >= _LARGE and tensor.is_floating_point()
        if is_large and isinstance(tensor, nn.Parameter) and is_deferred(tensor):
            values = torch.empty_like(tensor, dtype=self.dtype_for(tensor), device=self.device)
            with preserve_torch_state(self.device):
                reseed(self._moved.get(id(tensor), 0), self.device, only_torch=True)
                return like(tensor, values.normal_(std=_SPREAD))
        values = materialized_copy(tensor).detach()
        is_moved = id(tensor) in self._moved
        return like(tensor, values.to(self.device, self.dtype_for(tensor)) if is_moved else values)

    def numel(self, tensor: Tensor) -> int:
        """On the rank that has most of it."""
        _, cut = self.cuts.get(id(tensor), (None, None))
        return math.prod(cut.shape(tensor.shape, 0) if cut else tensor.shape)

    def _as_used(self, weight: Tensor) -> Tensor:
        if id(weight) not in self.cuts:
            return self.copy_of(weight)
        axis, cut = self.cuts[id(weight)]
        part = cut.take(self.copy_of(weight).detach(), axis.index).clone()
        return as_parameter(SplitTensor(like(weight, part), axis, cut))

    @contextmanager
    def in_place_of(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Gives the modules copies instead of these parameters, within the block."""
        self.current = {id(own): self._as_used(own) for own in dict.fromkeys(weights)}
        tables = map(compat.parameters_table, self._module.modules())
        places = [
            (t, key, id(own)) for t in tables for key, own in t.items() if id(own) in self.current
        ]
        try:
            with replaced_items((table, key, self.current[own]) for table, key, own in places):
                yield
        finally:
            self.current = {}
