"""Examples: a sample's piece of a value that has not been computed, on which to try a block."""

import torch
from torch import Tensor

from shoal.strategies.graph.nodes import Value, evaluate
from shoal.strategies.rules.placements import JOINED, Piece


def random_like(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It draws on the host, where every kind of device has the same generator."""
    return torch.randn(shape, dtype=torch.float32, device="cpu").to(
        device, dtype, non_blocking=True
    )


def two_samples(own: Piece) -> list[Piece]:
    """The first and the last of this rank's samples, which may be the same."""
    places = slice(0, 1), slice(-1, None)
    return [Piece(i, own.rows[at], own.loaded[at], own.samples) for i, at in enumerate(places)]


@torch.no_grad()
def example_of(value: Value, piece: Piece) -> Tensor:
    """True values for the batch, and random ones for activations and weights.

    Indices must be valid, so they are computed from the examples of their inputs.
    """

    def known(each: Value) -> Tensor | None:
        if each.real is not None or each.loaded is not None:
            return each.source_piece(piece).detach()
        if each.is_data:
            return None
        shape, (dtype, device) = each.shape_in(piece), each.spec[2:]
        if each.spec.is_differentiable:
            order = each.spec.order
            own = random_like(tuple(shape[dim] for dim in order), dtype, device)
            return own.permute([order.index(dim) for dim in range(len(order))])
        if each.examples and each.examples[0].shape == shape:
            return each.examples[piece.chunk % len(each.examples)].to(device)
        is_made = each.node is None or each.node.is_costly or each.placement is JOINED
        return torch.ones(shape, dtype=dtype, device=device) if is_made else None

    example: Tensor = evaluate([value], piece, known)[value]
    return example
