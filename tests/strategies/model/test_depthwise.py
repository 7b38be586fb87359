import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shoal.strategies.model.blocks import find_blocks
from shoal.strategies.runtime.block_runner import BlockRunner


def as_one_block(layer, recompute=False):
    """A function that calls `layer` as the strategies do."""

    def call(x):
        with BlockRunner(find_blocks(layer), torch.device("cpu")).running():
            return layer(x)

    return (lambda x: checkpoint(call, x, use_reentrant=False)) if recompute else call


def gradients(call, conv, x):
    """To the second order, as a gradient penalty needs them."""
    inputs = [t for t in (x, *conv.parameters()) if t.requires_grad]
    first = torch.autograd.grad((output := call(x)).sin().sum(), inputs, create_graph=True)
    return output, first, torch.autograd.grad(sum(g.square().mean() for g in first), inputs)


@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), (5, 2), ((3, 5), (1, 3))])
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (4, 2)])
def test_a_small_maps_gradients_are_torchs(kernel, padding, size):
    torch.manual_seed(0)
    for stride, bias, is_first in itertools.product((1, 2), (False, True), (False, True)):
        conv = nn.Conv2d(16, 16, kernel, stride, padding, groups=16, bias=bias)
        x = torch.randn(3, *size, 16).permute(0, 3, 1, 2).requires_grad_(not is_first)
        ours = gradients(as_one_block(conv), conv, x)
        assert ours[0].grad_fn.name() == "_ConvolutionBackward"
        assert "forward" not in vars(conv)
        torch.testing.assert_close(ours, gradients(conv, conv, x), atol=1e-5, rtol=1e-4)


def test_recomputing_changes_no_bit():
    kept = nn.Conv2d(16, 16, 5, padding=2, groups=16)
    again, x = copy.deepcopy(kept), torch.randn(3, 2, 2, 16).permute(0, 3, 1, 2)
    as_one_block(kept)(x).square().sum().backward()
    as_one_block(again, recompute=True)(x).square().sum().backward()
    assert torch.equal(kept.weight.grad, again.weight.grad)


@pytest.mark.parametrize(
    "options",
    [{"dilation": 2}, {"padding": "same"}, {"padding_mode": "replicate"}, {"groups": 4}, {}],
    ids=str,
)
def test_other_convolutions_are_left_to_torch(options):
    conv = nn.Conv2d(16, 16, 3, **{"padding": 2, "groups": 16} | options)
    x = torch.randn(3, 2, 2, 16).permute(0, 3, 1, 2) if options else torch.randn(16, 2, 2)
    output = as_one_block(conv)(x)
    assert output.grad_fn.name() == conv(x).grad_fn.name()
    assert torch.equal(output, conv(x))
