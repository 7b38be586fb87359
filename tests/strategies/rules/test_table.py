"""Each rule, by property: on random operands and cuts, the pieces join to the whole.

A new rule needs a row in `CALLS` that reaches it. Each row runs with the samples along every
dimension in turn, so it also shows that a rule declines where it does not apply.
"""

import itertools
import random

import pytest
import torch
from operator_calls import CALLS, N, flat

from shoal.strategies import compat
from shoal.strategies.graph.lazy import Lazy, NeedsValues
from shoal.strategies.graph.nodes import Graph, evaluate
from shoal.strategies.graph.operators import Operators
from shoal.strategies.operands import operands
from shoal.strategies.rules import table
from shoal.strategies.rules.placements import JOINED, WHOLE, Piece, Rows


class Recording:
    """Records calls on a lazy tensor, and computes them on pieces of random sizes."""

    def __init__(self, seed):
        cuts = [0, *sorted(random.Random(seed).sample(range(1, N), 1 + seed % 2)), N]
        rows = [range(*pair) for pair in itertools.pairwise(cuts)]
        self.pieces = [Piece(i, own, own, N) for i, own in enumerate(rows)]
        self.graph = Graph(N)

    def record(self, call, x, dim):
        operators = Operators(self.graph, self.force, str, torch.device("cpu"), 0)
        try:
            Lazy.record = operators.record
            with compat.recording_operators():
                results = flat(call(Lazy(self.graph.source(x, Rows(dim)))))
        finally:
            Lazy.record = None
        return [self.join(own.value) if type(own) is Lazy else own for own in results]

    def force(self, values):
        return list(map(self.join, values))

    def join(self, value):
        if value.real is not None:
            return value.real
        if value.placement is JOINED:
            results = value.node.run(Piece.whole(N), self.force(value.node.inputs))
            return results[value.node.outputs.index(value)]
        total = torch.zeros(value.spec.shape, dtype=value.spec.dtype)
        for piece in self.pieces[:1] if value.placement is WHOLE else self.pieces:
            found = evaluate(
                [value], piece, lambda v, p=piece: v.source_piece(p) if v.is_source else None
            )
            assert found[value].shape == value.shape_in(piece)
            if isinstance(value.placement, Rows):
                value.placement.add(total, piece.rows, found[value])
            else:
                total += found[value]
        return total


def reached_by(name):
    """Checks a row of `CALLS`, and returns the operators whose rules have applied."""
    x = torch.rand(N, N, N, N, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected, reached = operands(flat(CALLS[name](x))), set()
    for dim, seed in itertools.product(range(4), range(2)):
        recording = Recording(seed + 2 * dim)
        try:
            found = recording.record(CALLS[name], x, dim)
        except NeedsValues:  # in a step, it would now run on the whole tensors
            continue
        torch.testing.assert_close(found, expected, msg=lambda m, d=dim: f"samples along {d}: {m}")
        nodes = recording.graph.nodes
        reached |= {node.name for node in nodes if node.outputs[0].placement is not JOINED}
    return reached


@pytest.mark.parametrize("name", CALLS)
def test_the_pieces_join_to_the_whole(name):
    assert reached_by(name)


def test_every_rule_is_reached():
    unreached = table.RULES.keys() - set().union(*map(reached_by, CALLS))
    assert unreached == {"_fused_rms_norm"}  # which only CUDA keeps as one operator
