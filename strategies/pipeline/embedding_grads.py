"""Lets the gradient of an embedding's table wait, as the few rows that the chunks have touched.

For each chunk, torch fills a tensor of the table's size with zeros, and adds it to another. Here
that is done once for many chunks. Until then the table needs no gradient at all, which spares the
first stage that memory while it holds the most activations.
"""

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_ROWS = 0.5  # that may wait, for each row of the table

Table = tuple[nn.Parameter, int | None]  # with its padding index


def _dense(table: Table, indices: Tensor, rows: Tensor) -> Tensor:
    size, padding = len(table[0]), -1 if table[1] is None else table[1]
    return torch.ops.aten.embedding_dense_backward(rows, indices, size, padding, False)


class PendingRows:
    def __init__(self) -> None:
        self._waiting: dict[Table, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def take(self, table: Table, indices: Tensor, rows: Tensor) -> None:
        self._waiting[table].append((indices.long(), rows))
        if sum(len(part) for part, _ in self._waiting[table]) > _MOST_ROWS * len(table[0]):
            self._add(table)

    def add_all(self) -> None:
        for table in list(self._waiting):
            self._add(table)

    @torch.no_grad()
    def _add(self, table: Table) -> None:
        indices, rows = map(torch.cat, zip(*self._waiting.pop(table), strict=True))
        weight, grad = table[0], _dense(table, indices, rows)
        weight.grad = grad if weight.grad is None else grad.add_(weight.grad)


class Lookup(torch.autograd.Function):
    """Of a flat list of indices. The gradient goes to `owner.rows`, if it may be put off."""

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
        if ctx.owner.rows is None or not ctx.owner.may_put_off():
            return None, _dense(ctx.table, indices, grad), None, None
        ctx.owner.rows.take(ctx.table, indices, grad)
        return None, None, None, None
