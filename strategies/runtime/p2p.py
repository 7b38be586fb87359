"""Sends activations and gradients across a cut. Both ends know the shapes from the graph.

Each message is posted by itself, since a batch of them cannot mix the device's group with the
host's. A tensor that a model on a GPU keeps on the CPU, such as lengths, uses the host's group.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.strategies.graph.nodes import Value
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.rules.placements import Piece


def _in_memory_order(tensor: Tensor, value: Value) -> Tensor:
    """A contiguous buffer to send or receive. Channels-last stays channels-last."""
    order = value.spec.order
    tensor = (
        tensor.detach() if order[-1:] != (1,) or len(order) < 4 else tensor.detach().permute(order)
    )
    return torch.view_as_real(tensor.contiguous()) if tensor.is_complex() else tensor.contiguous()


def token_cut(axes: Axes, value: Value, piece: Piece) -> Cut | None:
    """How an activation crosses a cut between stages, where a rank has only some tokens."""
    shape, dtype = value.shape_in(piece), value.spec.dtype
    return axes.token_cut(shape, dtype, value.placement) if dtype.is_floating_point else None


class Channel:
    """This rank's end of a cut, which `values` cross. Methods add their requests to `works`."""

    def __init__(
        self, mesh: Mesh, cut: int, peer: int, values: Sequence[Value], axes: Axes | None
    ) -> None:
        self._axes = axes
        self._values, self._host = values, (mesh.host, mesh.neighbour("stage", peer))
        on_device = mesh.group("stage"), peer
        self._routes = [on_device if v.spec.device == mesh.device else self._host for v in values]
        self._tag, self._missing = 1 + cut, [value.requires_grad for value in values]

    def _empty(self, value: Value, piece: Piece) -> Tensor:
        spec, shape = value.spec, value.shape_in(piece)
        if self._axes and (cut := token_cut(self._axes, value, piece)):
            shape = cut.shape(shape, self._axes.context.index)
        return torch.empty_permuted(shape, spec.order, dtype=spec.dtype, device=spec.device)

    def _post(self, method: str, tensors: Sequence[Tensor | None], works: list[Any]) -> None:
        for value, (group, peer), tensor in zip(self._values, self._routes, tensors, strict=True):
            if tensor is not None and tensor.numel():
                works.append(getattr(group, method)([_in_memory_order(tensor, value)], peer, 0))

    def send(self, tensors: Sequence[Tensor], works: list[Any]) -> None:
        self._post("send", tensors, works)

    def receive(self, piece: Piece, works: list[Any]) -> list[Tensor]:
        self._post("recv", buffers := [self._empty(value, piece) for value in self._values], works)
        return buffers

    def send_grads(self, piece: Piece, grads: Sequence[Tensor | None], works: list[Any]) -> None:
        """Also says which exist, until each has: an optimizer treats None and zeros differently."""
        filled = [
            self._empty(value, piece).zero_() if value.requires_grad and grad is None else grad
            for value, grad in zip(self._values, grads, strict=True)
        ]
        self._post("send", filled, works)
        if any(self._missing):
            self._missing = [was and g is None for was, g in zip(self._missing, grads, strict=True)]
            flags = torch.tensor(self._missing, device="cpu")
            works.append(self._host[0].send([flags], self._host[1], self._tag))

    def receive_grads(self, piece: Piece, works: list[Any]) -> list[Tensor | None]:
        buffers = [
            self._empty(value, piece) if value.requires_grad else None for value in self._values
        ]
        self._post("recv", buffers, works)
        return buffers

    def existing(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        """Leaves out those of a micro-batch's received gradients that only stand for None."""
        if any(self._missing):
            flags = torch.tensor(self._missing, device="cpu")
            self._host[0].recv([flags], self._host[1], self._tag).wait()
            self._missing = flags.tolist()
        return [None if no else grad for no, grad in zip(self._missing, grads, strict=True)]
