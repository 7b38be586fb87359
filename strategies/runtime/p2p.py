"""Sends activations and gradients across a stage boundary, and agrees on their shapes.

A receiver must know shapes before it can post a receive. torch fixes them at the first step, after
an extra forward pass, and does not check them later. Here the sender sends the spec of its real
output the first time that it sees a micro-batch of some shape, and both ends cache it. Uneven
micro-batches, short batches and new lengths then cost one small message each, and only once.

Each micro-batch's `Note` goes beside its tensors, over the host's group. If either does not fit the
cached spec, both take a detour: they are encoded together, and the note's place only says so. A
tensor that a model on a GPU keeps on the CPU, such as its sequences' lengths, uses that group too.
"""

import struct
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.messages import codec
from shoal.strategies.messages.objects import as_tensor, receive_object, send_object
from shoal.strategies.parallel.mesh import ProcessMesh
from shoal.strategies.pipeline.stage_pass import Handoff

_SPEC_CACHE_SIZE = 256
_HEADER = struct.Struct("<Q?")  # the bytes that follow, and whether they take the detour

Message = tuple[Tensor, Any, int, int]  # with its process group, the peer's rank there, and a tag


@dataclass(frozen=True)
class TensorSpec:
    """What a receiver needs to know to allocate a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    # Dimensions from outermost to innermost in memory, so that channels-last stays channels-last.
    order: tuple[int, ...] = field(compare=False)
    requires_grad: bool = field(compare=False)

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        dims = range(tensor.dim())
        order = dims if tensor.is_contiguous() else sorted(dims, key=lambda d: -tensor.stride()[d])
        shape = tuple(tensor.shape)
        return cls(shape, tensor.dtype, tensor.is_cpu, tuple(order), tensor.requires_grad)

    def place(self, device: torch.device) -> torch.device:
        """Where the tensor belongs, on a rank whose device is `device`."""
        return torch.device("cpu") if self.on_cpu else device

    def empty(self, device: torch.device) -> Tensor:
        device = self.place(device)
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def comm_buffer(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` as a contiguous buffer to send or receive, copying only if needed."""
        is_in_order = self.order == tuple(range(len(self.order)))
        buffer = (
            tensor.detach() if is_in_order else tensor.detach().permute(self.order)
        ).contiguous()
        return torch.view_as_real(buffer) if self.dtype.is_complex else buffer


@dataclass(frozen=True)
class BoundarySpec:
    """Describes what crosses a boundary: the tensors, and the room for the note."""

    items: tuple[TensorSpec, ...]
    note_bytes: int = 0

    def admits(self, other: "BoundarySpec") -> bool:
        """Whether `other` has the same shapes and types, and needs no gradient that this lacks."""
        return self.items == other.items and all(
            mine.requires_grad >= theirs.requires_grad
            for mine, theirs in zip(self.items, other.items, strict=True)
        )


def describe(tensors: Sequence[Tensor], after: str, note_bytes: int = 0) -> BoundarySpec:
    """Returns the spec of a stage's output, or raises if it cannot be sent to another stage."""
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ShoalError(
                f"A sparse or nested tensor would cross the cut after {after}, which it cannot.\n"
                "Make it dense, or set a balance that cuts elsewhere."
            )
    return BoundarySpec(tuple(map(TensorSpec.of, tensors)), note_bytes)


class P2PChannel:
    """This rank's end of a stage boundary. Its methods return messages for the caller to post.

    Both ends see the same keys in the same order, so their spec caches stay equal. A spec is sent
    as a blocking message, which is safe because all ranks communicate in one global order.
    """

    def __init__(self, mesh: ProcessMesh, peer: int, fixed_shapes: bool) -> None:
        self._mesh = mesh
        self._peer = mesh.global_rank(peer)
        on_device = mesh.pipeline, peer
        # The group, and the peer's rank in it, by whether a tensor is on the CPU.
        self._routes = (
            on_device,
            on_device if mesh.device.type == "cpu" else (mesh.host, self._peer),
        )
        self._last_note: tuple[Any, bytes] = None, codec.dumps(None)  # most repeat the one before
        self._capacity = _SPEC_CACHE_SIZE if fixed_shapes else 0
        self._spec_cache: OrderedDict[Hashable, BoundarySpec] = OrderedDict()

    def knows(self, key: Hashable) -> bool:
        return key in self._spec_cache

    def _cache_spec(self, key: Hashable, spec: BoundarySpec) -> None:
        self._spec_cache[key] = spec
        self._spec_cache.move_to_end(key)
        if len(self._spec_cache) > self._capacity:
            self._spec_cache.popitem(last=False)

    def _messages(self, specs: Sequence[Any], tensors: Sequence[Any]) -> list[Message]:
        return [
            (spec.comm_buffer(tensor), *self._routes[spec.on_cpu], 0)
            for spec, tensor in zip(specs, tensors, strict=True)
            if tensor is not None and tensor.numel()
        ]

    def _on_host(self, tensor: Tensor, tag: int = 0) -> Message:
        return tensor, self._mesh.host, self._peer, tag

    def send_output(
        self, key: Hashable, handoff: Handoff, after: str, tag: int
    ) -> tuple[BoundarySpec, list[Message]]:
        """Returns the spec that the gradients will have, and the sends. `tag` is for a detour."""
        if handoff.note != self._last_note[0]:
            self._last_note = handoff.note, codec.dumps(handoff.note)
        note, tensors = self._last_note[1], handoff.tensors
        actual = describe(tensors, after, _HEADER.size + 2 * len(note))
        if (spec := self._spec_cache.get(key)) is None:
            spec = actual
            send_object(spec, self._peer, self._mesh.host)
        self._cache_spec(key, spec)
        fits, detour = spec.admits(actual) and _HEADER.size + len(note) <= spec.note_bytes, []
        if not fits:
            warnings.warn(
                f"What crosses the cut after {after} varies between micro-batches of one shape, "
                "which is slow. Try strategy.fixed_shapes=false.",
                ShoalWarning,
                stacklevel=1,
            )
            copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
            note = codec.dumps((handoff.note, actual, copies))
            detour = [self._on_host(as_tensor(note), tag)]
            tensors = [item.empty(self._mesh.device) for item in spec.items]
        message = as_tensor(_HEADER.pack(len(note), not fits) + note * fits, spec.note_bytes)
        ops = [*self._messages(spec.items, tensors), self._on_host(message)]
        return spec if fits else actual, ops + detour

    def receive_input(self, key: Hashable) -> tuple[BoundarySpec, list[Tensor], list[Message]]:
        """Returns the spec, the buffers for `open_input`, and the receives that fill them."""
        spec = self._spec_cache.get(key) or receive_object(self._peer, self._mesh.host)
        self._cache_spec(key, spec)
        buffers = [item.empty(self._mesh.device) for item in spec.items]
        message = torch.empty(spec.note_bytes, dtype=torch.uint8, device="cpu")
        ops = [*self._messages(spec.items, buffers), self._on_host(message)]
        return spec, [*buffers, message], ops

    def open_input(
        self, spec: BoundarySpec, buffers: list[Tensor], tag: int
    ) -> tuple[BoundarySpec, Handoff]:
        """Returns what was sent, and its true spec, once the receives have finished."""
        *tensors, message = buffers
        data = message.numpy().data
        size, takes_detour = _HEADER.unpack_from(data)
        if not takes_detour:
            if (note := bytes(data[_HEADER.size :][:size])) != self._last_note[1]:
                self._last_note = codec.loads(note), note
            return spec, Handoff(self._last_note[0], tensors)
        message = torch.empty(size, dtype=torch.uint8, device="cpu")
        dist.recv(message, self._peer, self._mesh.host, tag)
        sent, spec, tensors = codec.loads(message.numpy().data)
        places = (item.place(self._mesh.device) for item in spec.items)
        return spec, Handoff(sent, list(map(Tensor.to, tensors, places)))

    def send_grads(self, spec: BoundarySpec, grads: Sequence[Tensor | None]) -> list[Message]:
        """Returns the sends of the gradients, and of flags that say which of them exist.

        An optimizer treats a missing gradient and a zero one differently.
        """
        exists = torch.tensor([grad is not None for grad in grads], dtype=torch.uint8)
        filled = [
            item.empty(self._mesh.device).zero_() if item.requires_grad and grad is None else grad
            for item, grad in zip(spec.items, grads, strict=True)
        ]
        return self._with_flags(spec, filled, exists)

    def receive_grads(
        self, spec: BoundarySpec
    ) -> tuple[list[Tensor | None], Tensor, list[Message]]:
        exists = torch.zeros(len(spec.items), dtype=torch.uint8)
        buffers = [
            item.empty(self._mesh.device) if item.requires_grad else None for item in spec.items
        ]
        return buffers, exists, self._with_flags(spec, buffers, exists)

    def _with_flags(
        self, spec: BoundarySpec, grads: Sequence[Tensor | None], exists: Tensor
    ) -> list[Message]:
        ops = self._messages(spec.items, grads)
        return [*ops, self._on_host(exists)] if ops else []
