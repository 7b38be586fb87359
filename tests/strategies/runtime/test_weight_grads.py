"""Models that run backward passes of their own, or are compiled, while products are put off."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.weight_grads import WeightGrads, accumulate_weight_grads

TOKENS = torch.tensor([1, 2, 2])


class Layer(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.linear, self.table, self.way = nn.Linear(4, 4), nn.Embedding(50, 4), way

    def step(self, x):
        return torch.tanh(self.linear(x) * self.table(TOKENS))

    def forward(self, x):
        return self.way(self, x)


def implicit(layer, x):
    """As a deep equilibrium model does, from a hook."""
    output = layer.step(x)
    start = output.detach().requires_grad_()
    again = layer.step(start)
    output.register_hook(lambda grad: grad + torch.autograd.grad(again, start, grad)[0])
    return output


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x, *parameters):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer.step(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            output = ctx.layer.step(ctx.x)
        return None, *torch.autograd.grad(output, [ctx.x, *ctx.layer.parameters()], grad)


def reversible(layer, x):
    return Reversible.apply(layer, x, *layer.parameters())


def force(layer, x):
    def slope(x):
        return torch.autograd.grad(layer.step(x).sum(), x, create_graph=True)[0]

    return checkpoint(slope, x, use_reentrant=False)


def reentrant(layer, x):
    return checkpoint(layer.step, x, use_reentrant=True)


def compare(ours, theirs, x, steps=1):
    weight_grads, rows, products = WeightGrads(), PendingEmbeddingGrads(), []
    override = ForwardOverride(weight_grads.forward)
    for _ in range(steps):
        with weight_grads.intercepting(ours.modules(), override):
            loss = ours(x).square().sum()
            with weight_grads.deferring(products.append, rows):
                loss.backward()
        theirs(x).square().sum().backward()
    put_off = len(products)
    accumulate_weight_grads(products)
    rows.add_all()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))
    return put_off


@pytest.mark.parametrize("way", [implicit, reversible, force, reentrant])
def test_a_models_own_backward_passes_leave_the_gradients_right(way):
    torch.manual_seed(0)
    layer, x = Layer(way).double(), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert bool(compare(layer, copy.deepcopy(layer), x)) == (way is not reversible)


@pytest.mark.parametrize("shape", [(4,), (3, 4), (4, 2, 4), (0, 2, 4), (4, 1, 2, 4)])
@pytest.mark.parametrize("bias", [True, False])
def test_any_input_of_a_linear_layer_and_an_output_that_is_changed_in_place(shape, bias):
    layers = nn.Sequential(nn.Linear(4, 5, bias), nn.ReLU(inplace=True), nn.Linear(5, 2, bias))
    x = torch.randn(shape[::-1], dtype=torch.float64).permute(*reversed(range(len(shape))))
    assert compare(layers.double(), copy.deepcopy(layers), x) == 2


def test_a_recomputation_skips_the_last_product_as_it_does_for_torchs_layer():
    layers, counts = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), []
    for parts in (layers.modules(), ()):
        with WeightGrads().intercepting(parts), FlopCounterMode(display=False) as counter:
            x = torch.ones(3, 4, requires_grad=True)
            checkpoint(layers, x, use_reentrant=False).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts == [7 * (2 * 3 * 4 * 8)] * 2  # two forward, one again, and four backward


def test_a_compiled_layer_is_compiled_once():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    ours = Layer(lambda layer, x: layer.step(layer.conv(x).flatten(1)))
    ours.conv = nn.Conv2d(4, 4, 3, padding=1, groups=4)
    theirs = copy.deepcopy(ours)
    ours.compile(backend=backend, fullgraph=True)
    compare(ours, theirs, torch.randn(3, 4, 1, 1), steps=3)
    assert len(graphs) == 1


def test_gpt2s_transposed_layers_are_deferred_and_small_layers_are_not(monkeypatch):
    from transformers.pytorch_utils import Conv1D

    monkeypatch.setattr("shoal.strategies.runtime.weight_grads.SMALLEST_WEIGHT", 12)
    ours = nn.Sequential(Conv1D(4, 3), nn.Linear(4, 2)).double()
    theirs, x = copy.deepcopy(ours), torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(theirs(x).square().sum(), [x, *theirs.parameters()])
    weight_grads, products = WeightGrads(), []
    with weight_grads.intercepting(ours.modules()), weight_grads.deferring(products.append):
        ours(x).square().sum().backward()
    assert [product[0] is ours[0].weight for product in products] == [True]
    accumulate_weight_grads(products)
    torch.testing.assert_close([t.grad for t in (x, *ours.parameters())], expected)
