"""Sends activations and gradients across a stage boundary, and agrees on their shapes.

A receiver must know shapes before it can post a receive. torch fixes them at the first step, after
an extra forward pass, and does not check them later. Here the sender sends the spec of its real
output the first time that it sees a micro-batch of some shape, and both ends cache it. Uneven
micro-batches, short batches and new lengths then cost one small message each, and only once.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.pipeline.mesh import ProcessMesh

_SPEC_CACHE_SIZE = 256


@dataclass(frozen=True)
class TensorSpec:
    """What a receiver needs to know to allocate a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # Dimensions from outermost to innermost in memory, so that channels-last stays channels-last.
    order: tuple[int, ...] = field(compare=False)
    requires_grad: bool = field(compare=False)

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        dims = range(tensor.dim())
        order = dims if tensor.is_contiguous() else sorted(dims, key=lambda d: -tensor.stride()[d])
        return cls(tuple(tensor.shape), tensor.dtype, tuple(order), tensor.requires_grad)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def comm_buffer(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` as a contiguous buffer to send or receive, copying only if needed."""
        return tensor.detach().permute(self.order).contiguous()

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class BoundarySpec:
    """Describes what crosses a boundary: a tensor, or a flat tuple or list of tensors and Nones."""

    container: type | None
    items: tuple[TensorSpec | None, ...]

    def build(self, items: Sequence[Tensor | None]) -> Any:
        """Puts received tensors back into the container that the sender had."""
        if self.container is None:
            return items[0]
        return getattr(self.container, "_make", self.container)(items)

    def admits(self, other: "BoundarySpec") -> bool:
        """Whether `other` has the same shapes and types, and needs no gradient that this lacks."""
        return self == other and all(
            mine.requires_grad >= theirs.requires_grad
            for mine, theirs in zip(self.items, other.items, strict=True)
            if mine and theirs
        )

    def __str__(self) -> str:
        return ", ".join(map(str, self.items))


def items_of(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def describe(value: Any, layer: str) -> BoundarySpec:
    """Returns the spec of a layer's output, or raises if it cannot be sent to another stage."""
    items = items_of(value)
    for item in items:
        if item is not None and not (isinstance(item, Tensor) and item.layout == torch.strided):
            raise ShoalError(
                f"Layer {layer} passes on a {type(item).__name__}, which cannot cross to the next "
                "stage.\nMake it return a dense tensor or a flat tuple of them, or set a balance "
                "that cuts elsewhere."
            )
    specs = tuple(None if item is None else TensorSpec.of(item) for item in items)
    return BoundarySpec(type(value) if items is value else None, specs)


class P2PChannel:
    """This rank's end of a stage boundary. Its methods return operations for the caller to post.

    Both ends see the same keys in the same order, so their spec caches stay equal. A spec is sent
    as a blocking message, which is safe because all ranks communicate in one global order.
    """

    def __init__(self, mesh: ProcessMesh, peer: int, fixed_shapes: bool) -> None:
        self._mesh = mesh
        self._peer = mesh.global_rank(peer)
        self._capacity = _SPEC_CACHE_SIZE if fixed_shapes else 0
        self._spec_cache: OrderedDict[Hashable, BoundarySpec] = OrderedDict()

    def _cache_spec(self, key: Hashable, spec: BoundarySpec) -> None:
        self._spec_cache[key] = spec
        self._spec_cache.move_to_end(key)
        if len(self._spec_cache) > self._capacity:
            self._spec_cache.popitem(last=False)

    def _ops(self, op: Any, specs: Sequence[Any], tensors: Sequence[Any]) -> list[dist.P2POp]:
        return [
            dist.P2POp(op, spec.comm_buffer(tensor), self._peer, self._mesh.pipeline)
            for spec, tensor in zip(specs, tensors, strict=True)
            if tensor is not None and tensor.numel()
        ]

    def send_output(
        self, key: Hashable, value: Any, layer: str
    ) -> tuple[BoundarySpec, list[dist.P2POp]]:
        actual, spec = describe(value, layer), self._spec_cache.get(key)
        if spec is None:
            spec = actual
            dist.send_object_list([spec], self._peer, self._mesh.host)
        elif not spec.admits(actual):
            raise ShoalError(
                f"Layer {layer} gave {actual}, after giving {spec} for a chunk of the same shape"
                f"{' without needing a gradient' if spec == actual else ''}.\n"
                "Try strategy.fixed_shapes=false, or PipelineStrategy(fixed_shapes=False)."
            )
        self._cache_spec(key, spec)
        return spec, self._ops(dist.isend, spec.items, items_of(value))

    def receive_input(
        self, key: Hashable
    ) -> tuple[BoundarySpec, list[Tensor | None], list[dist.P2POp]]:
        received: list[Any] = [self._spec_cache.get(key)]
        if received[0] is None:
            dist.recv_object_list(received, self._peer, self._mesh.host)
        spec: BoundarySpec = received[0]
        self._cache_spec(key, spec)
        buffers = [None if item is None else item.empty(self._mesh.device) for item in spec.items]
        return spec, buffers, self._ops(dist.irecv, spec.items, buffers)

    def send_grads(self, spec: BoundarySpec, grads: Sequence[Tensor | None]) -> list[dist.P2POp]:
        """Returns the sends of the gradients, and of flags that say which of them exist.

        An optimizer treats a missing gradient and a zero one differently.
        """
        exists = torch.tensor([grad is not None for grad in grads], dtype=torch.uint8)
        filled = [
            item.empty(self._mesh.device).zero_()
            if item and item.requires_grad and grad is None
            else grad
            for item, grad in zip(spec.items, grads, strict=True)
        ]
        return self._with_flags(dist.isend, spec, filled, exists)

    def receive_grads(
        self, spec: BoundarySpec
    ) -> tuple[list[Tensor | None], Tensor, list[dist.P2POp]]:
        exists = torch.zeros(len(spec.items), dtype=torch.uint8)
        buffers = [
            item.empty(self._mesh.device) if item and item.requires_grad else None
            for item in spec.items
        ]
        return buffers, exists, self._with_flags(dist.irecv, spec, buffers, exists)

    def _with_flags(
        self, op: Any, spec: BoundarySpec, grads: Sequence[Tensor | None], exists: Tensor
    ) -> list[dist.P2POp]:
        ops = self._ops(op, spec.items, grads)
        return [*ops, dist.P2POp(op, exists, self._peer, self._mesh.host)] if ops else []
