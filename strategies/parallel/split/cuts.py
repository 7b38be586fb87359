"""A cut says which part of a tensor each rank of an axis has."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.strategies.data.batches import even_ranges
from shoal.strategies.rules.placements import Piece, Rows


class Cut(NamedTuple):
    """Dimension `rows.dim` is (outer, units, inner). Rank r has the units from `bounds[r]` on.

    The units take the place of the samples in the table of rules. Ten tokens on two ranks are
    `Cut(Rows(1), (0, 5, 10))`. The rows of a fused QKV matrix of width 8 are
    `Cut(Rows(0, outer=3, inner=4), (0, 1, 2))`.
    """

    rows: Rows
    bounds: tuple[int, ...]

    @classmethod
    def even(cls, dim: int, size: int, ranks: int) -> "Cut":
        """The parts' lengths differ by one at most."""
        return cls(Rows(dim), (0, *(part.stop for part in even_ranges(range(size), ranks))))

    @classmethod
    def chunked(cls, dim: int, size: int, ranks: int, outer: int = 1) -> "Cut":
        """As `DTensor` shards each of `outer` sections. If unequal, the last parts are shorter."""
        each = size // outer
        if each and not each % ranks:
            return cls(Rows(dim, outer, each // ranks), tuple(range(ranks + 1)))
        most = -(-each // ranks)
        return cls(Rows(dim, outer), tuple(min(each, most * rank) for rank in range(ranks + 1)))

    @property
    def dim(self) -> int:
        return self.rows.dim

    def at(self, dim: int) -> "Cut":
        return Cut(self.rows.at(dim), self.bounds)

    def units(self, rank: int | None = None) -> range:
        """That rank's, or all."""
        return range(self.bounds[-1]) if rank is None else range(*self.bounds[rank : rank + 2])

    def piece(self, rank: int) -> Piece:
        return Piece(0, units := self.units(rank), units, self.bounds[-1])

    def shape(self, like: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        """Of a rank's part, or of the whole. `like` is the shape of either."""
        return self.rows.shape(tuple(like), self.units(rank))

    def take(self, whole: Tensor, rank: int) -> Tensor:
        return self.rows.take(whole, self.units(rank))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        dim, outer = self.rows[:2]
        if outer == 1:
            return torch.cat(list(parts), dim)
        return torch.cat([p.unflatten(dim, (outer, -1)) for p in parts], dim + 1).flatten(
            dim, dim + 1
        )

    def made_up_from(self, part: Tensor) -> Tensor:
        """A whole tensor in which one part stands for them all."""
        dim, outer = self.rows[:2]
        sections, size = part.unflatten(dim, (outer, -1)), self.rows.size(self.units()) // outer
        index = torch.arange(size, device=part.device) % sections.shape[dim + 1]
        return sections.index_select(dim + 1, index).flatten(dim, dim + 1)

    def runs(self, rank: int) -> list[range]:
        """The indices of a rank's part, along the dimension."""
        inner, units = self.rows.inner, self.units(rank)
        starts = itertools.islice(itertools.count(0, self.bounds[-1] * inner), self.rows.outer)
        return [range(start + units.start * inner, start + units.stop * inner) for start in starts]
