"""Which cuts the search finds in a block, on no more than one process."""

import pytest
import torch
import torch.nn.functional as F
from split_models import GPT, Block
from torch import nn

from shoal.strategies.parallel.tensor.search import Search
from shoal.strategies.parallel.tensor.vocabulary import vocabulary_cuts


class Pair(nn.Module):
    def __init__(self, between, inner=32, fused=1):
        super().__init__()
        self.up, self.down = nn.Linear(16, fused * inner), nn.Linear(inner, 16)
        self.between = between

    def forward(self, x):
        return x + self.down(self.between(self.up(x)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(3, *s)) for s in ((64, 16), (16, 32)))

    def forward(self, x):
        x = x[0]
        groups = {"offs": torch.tensor([1, 4, 5], dtype=torch.int32)}
        gate, up = F.grouped_mm(x, self.up.mT, **groups).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up, self.down.mT, **groups)


def cuts_in(block, ranks=2):
    """Each split weight's dimension, and its number of sections."""
    x, weights = torch.randn(1, 5, 16), dict(block.named_parameters())
    cuts = Search(lambda: block(x), weights.values(), ranks).cuts()
    return {name: cuts[id(own)].rows[:2] for name, own in weights.items() if id(own) in cuts}


@pytest.mark.parametrize(
    ("between", "fused", "sections"),
    [
        (F.gelu, 1, 1),
        (lambda x: torch.mul(*x.chunk(2, -1)), 2, 2),
        (lambda x: x[..., ::2] * x[..., 1::2], 2, 1),
        (lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(), 1, 1),
    ],
)
def test_a_pair_is_split_by_columns_and_then_by_rows(between, fused, sections):
    expected = {"up.weight": (0, sections), "up.bias": (0, sections), "down.weight": (1, 1)}
    assert cuts_in(Pair(between, fused=fused)) == expected


@pytest.mark.parametrize(
    "block", [Pair(lambda x: x.softmax(-1)), Pair(F.gelu, inner=33), Pair(F.gelu, inner=2)]
)
def test_layers_stay_whole_if_their_features_mix_are_uneven_or_are_few(block):
    assert cuts_in(block) == {}


def test_attention_stays_whole_if_the_ranks_do_not_divide_its_heads():
    assert set(cuts_in(Block(), ranks=8)) == {"c_fc.weight", "c_fc.bias", "c_proj.weight"}


def test_stacks_of_experts_are_split_within_each_expert():
    assert cuts_in(Experts()) == {"up": (1, 2), "down": (2, 1)}


def test_the_table_of_positions_is_no_vocabulary():
    model = GPT()
    model.wpe = nn.Embedding(100, 16)
    assert [weight is model.wte.weight for weight in vocabulary_cuts(model, 2)] == [True]
