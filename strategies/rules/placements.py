"""Placements: how a tensor of the whole batch is made of the pieces that micro-batches compute.

Rows      each piece has some of the samples, along one dimension
PARTIAL   the tensor is the sum of the pieces
WHOLE     it does not depend on the samples, so every piece is the tensor itself
JOINED    it has no pieces: it is computed from whole operands, on every rank
"""

import itertools
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """One replica's samples of one micro-batch.

    A replica that has none runs a dummy, a sample whose results do not count. That keeps the
    collectives of SyncBatchNorm and of sharding in step.
    """

    chunk: int  # which micro-batch
    rows: range  # the samples' indices in the global batch
    loaded: range  # the same samples' indices in the tensors that this rank has loaded
    samples: int  # in the global batch
    seed: int = 0
    is_dummy: bool = False

    @classmethod
    def whole(cls, samples: int, seed: int = 0, is_dummy: bool = False) -> "Piece":
        return cls(0, range(samples), range(samples), samples, seed, is_dummy)

    @property
    def is_first(self) -> bool:
        """Whether it has sample 0. Whatever must count once in a batch counts in this piece."""
        return self.rows.start == 0 and not self.is_dummy


class Rows(NamedTuple):
    """Dimension `dim` is (outer, samples, inner), flattened.

    A batch of tokens is `Rows(0)`, and after `flatten()` it is `Rows(0, inner=length)`. After a
    selection by a mask, the samples have unequal numbers of rows, which `counts` lists.
    """

    dim: int
    outer: int = 1
    inner: int = 1
    counts: tuple[int, ...] | None = None

    def at(self, dim: int) -> "Rows":
        return Rows(dim, self.outer, self.inner, self.counts)

    def size(self, rows: range) -> int:
        """The length of the dimension, in the piece that has these samples."""
        if self.counts is not None:
            return sum(self.counts[row] for row in rows)
        return self.outer * len(rows) * self.inner

    def shape(self, whole: tuple[int, ...], rows: range) -> tuple[int, ...]:
        return (*whole[: self.dim], self.size(rows), *whole[self.dim + 1 :])

    def _index(self, rows: range, device: torch.device) -> Tensor:
        starts = [0, *itertools.accumulate(self.counts or ())]
        index = [i for row in rows for i in range(starts[row], starts[row + 1])]
        return torch.tensor(index, dtype=torch.long).to(device, non_blocking=True)

    def _view(self, whole: Tensor, rows: range) -> Tensor:
        """The samples, as a view in which `outer` and `inner` have dimensions of their own."""
        dim = self.dim
        if self.outer > 1 or self.inner > 1:
            whole, dim = whole.unflatten(dim, (self.outer, -1, self.inner)), dim + 1
        return whole[(slice(None),) * dim + (slice(rows.start, rows.stop, rows.step),)]

    def take(self, whole: Tensor, rows: range) -> Tensor:
        if self.counts is not None:
            return whole.index_select(self.dim, self._index(rows, whole.device))
        piece = self._view(whole, rows)
        if piece.dim() > whole.dim():
            piece = piece.flatten(self.dim, self.dim + 2)
        if piece.is_contiguous() or 0 in piece.stride():
            return piece
        if whole.is_contiguous():  # the step may go on to view it
            return piece.contiguous()
        return piece.clone() if rows.step > 1 else piece

    def add(self, whole: Tensor, rows: range, piece: Tensor) -> None:
        if self.counts is not None:
            whole.index_add_(self.dim, self._index(rows, whole.device), piece)
        else:
            (view := self._view(whole, rows)).add_(piece.reshape(view.shape))


class Other(Enum):
    PARTIAL = 1
    WHOLE = 2
    JOINED = 3


PARTIAL, WHOLE, JOINED = Other
Placement = Rows | Other


def term_of(whole: Tensor, piece: Piece) -> Tensor:
    """A whole tensor as a `PARTIAL` one: the first piece has all of it."""
    return whole if piece.is_first else torch.zeros_like(whole)
