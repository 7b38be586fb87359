import copy

import cases  # noqa: F401  (it lets small tables defer their gradients)
import pytest
import torch
from torch import nn

from shoal.strategies.profiling.memory_tracker import MemoryTracker
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.weight_grads import WeightGrads, accumulate_weight_grad

TOKENS = torch.tensor([[1, 2, 2, 0], [2, 5, 1, 1]])
OPTIONS = [{"padding_idx": 0}, {"max_norm": 0.5}, {"scale_grad_by_freq": True}, {"sparse": True}]


def backward(model, tokens, rows):
    weight_grads = WeightGrads()
    with weight_grads.intercepting([model]):
        loss = model(tokens).square().sum()
    with weight_grads.deferring(accumulate_weight_grad, rows):
        loss.backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
@pytest.mark.parametrize(("size", "tied"), [(7, False), (20, True), (100, False)])
def test_a_tables_gradient_is_torchs(device, options, size, tied):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(size, 3, **options), nn.ReLU(True), nn.Linear(3, size))
    if tied:
        ours[2].weight = ours[0].weight
    theirs, rows = copy.deepcopy(ours.to(device, torch.float64)), PendingEmbeddingGrads()
    for tokens in (TOKENS, TOKENS.t().int(), TOKENS[1, 1], TOKENS[:0], TOKENS):
        backward(ours, tokens.to(device), rows)
        theirs(tokens.to(device)).square().sum().backward()
    rows.add_all()
    for mine, torchs in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.to_dense(), torchs.grad.to_dense(), atol=1e-12, rtol=0)


def test_only_rows_are_held_and_never_more_than_half_a_table():
    table, rows, levels = nn.Embedding(400, 64), PendingEmbeddingGrads(), []
    with MemoryTracker() as tracker:
        for _ in range(80):
            backward(table, TOKENS, rows)
            levels.append(tracker.level / table.weight.nbytes)
    assert levels[3] < 0.1
    assert 1.4 < max(levels) < 1.55


def test_a_gradient_that_the_model_takes_itself_is_returned_to_it():
    table = nn.Embedding(7, 3, padding_idx=2)
    with WeightGrads().intercepting([table]):
        [own] = torch.autograd.grad(table(TOKENS).square().sum(), table.weight)
    assert table.weight.grad is None
    assert torch.equal(own, torch.autograd.grad(table(TOKENS).square().sum(), table.weight)[0])
