"""Defers an embedding's weight gradient, keeping only the rows that micro-batches have touched.

For each micro-batch, torch fills a tensor of the table's size with zeros, and adds it to another.
Here that is done once for many micro-batches. Until then the table needs no gradient at all, which
spares the first stage that memory while it holds the most activations.
"""

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_PENDING = 0.5  # how many rows may be pending, as a fraction of the table's

Table = tuple[nn.Parameter, int | None]  # an embedding's weight, and its padding index


def _dense(table: Table, indices: Tensor, rows: Tensor) -> Tensor:
    size, padding = len(table[0]), -1 if table[1] is None else table[1]
    return torch.ops.aten.embedding_dense_backward(rows, indices, size, padding, False)


class PendingEmbeddingGrads:
    """Gradient rows of embedding tables that have yet to be added to `weight.grad`."""

    def __init__(self) -> None:
        self._pending: dict[Table, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def take(self, table: Table, indices: Tensor, rows: Tensor) -> None:
        """Queues the gradient `rows` of `indices`, and flushes the table's queue if it is long."""
        self._pending[table].append((indices.long(), rows))
        if sum(len(part) for part, _ in self._pending[table]) > _MAX_PENDING * len(table[0]):
            self._add(table)

    def add_all(self) -> None:
        for table in list(self._pending):
            self._add(table)

    @torch.no_grad()
    def _add(self, table: Table) -> None:
        indices, rows = map(torch.cat, zip(*self._pending.pop(table), strict=True))
        weight, grad = table[0], _dense(table, indices, rows)
        weight.grad = grad if weight.grad is None else grad.add_(weight.grad)


class DeferredEmbedding(torch.autograd.Function):
    """`F.embedding` of flat indices, whose gradient goes to `owner.rows` if it may be deferred."""

    @staticmethod
    def forward(
        ctx: Any, indices: Tensor, weight: nn.Parameter, padding: int | None, owner: Any
    ) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.table, ctx.owner = (weight, padding), owner
        return F.embedding(indices, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [indices] = ctx.saved_tensors
        if ctx.owner.rows is None or not ctx.owner.may_defer():
            return None, _dense(ctx.table, indices, grad), None, None
        ctx.owner.rows.take(ctx.table, indices, grad)
        return None, None, None, None
