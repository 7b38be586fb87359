from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shoal.strategies.graph.fused_head import _on_host
from shoal.strategies.model import linear_cross_entropy as fused
from shoal.strategies.model.linear_cross_entropy import Options, linear_cross_entropy
from shoal.strategies.profiling.memory_tracker import MemoryTracker

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 3e-2, "autocast": 3e-2}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(fused, "_SMALLEST_TILE", 1)


def problem(device="cpu", dtype=torch.float64, ignored=0.3, bias=True, vocab=23):
    torch.manual_seed(0)
    target = torch.randint(vocab, (3, 7)).masked_fill(torch.rand(3, 7) < ignored, -100)
    layer, hidden = nn.Linear(8, vocab, bias).to(device, dtype), torch.randn(3, 7, 8)
    return layer, hidden.to(device, dtype).requires_grad_(), target.to(device)


def take_gradients(*tensors):
    grads = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    return grads


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("ignored", "bias", "smoothing", "scale", "spread"),
    [
        (0, True, 0, 1, 1),
        (0.3, False, 0, 0.3, 1),
        (0.6, True, 0.1, 2, 1),
        (1, True, 0.1, 1, 1),
        (0.3, True, 0, 1, 1000),
    ],
)
def test_the_loss_and_the_gradients_of_two_passes_are_torchs(
    device, precision, skips, ignored, bias, smoothing, scale, spread
):
    dtype = getattr(torch, precision.replace("autocast", "float32"))
    layer, x, target = problem(device, dtype, ignored, bias)
    counted = _on_host((target != -100).sum()) if skips else lambda: None
    losses, product = [], torch.bfloat16 if precision == "autocast" else dtype
    for is_fused in (False, False, True, True):
        with torch.autocast(device, torch.bfloat16) if precision == "autocast" else nullcontext():
            arguments = spread * x, layer.weight, layer.bias, target
            if is_fused:
                wide = torch.promote_types(dtype, torch.float32)
                for on_loss in (None, lambda: None):
                    formula = fused.differentiate if len(losses) > 1 else None  # in the second pass
                    options = Options(product, smoothing, counted, on_loss, formula)
                    losses.append(root := linear_cross_entropy(*arguments, options, wide))
            else:
                logits = layer(spread * x).to(torch.promote_types(dtype, torch.float32))
                root = expected = F.cross_entropy(
                    logits.transpose(1, 2), target, reduction="sum", label_smoothing=smoothing
                )
        if len(losses) == 2:
            expected_grads = take_gradients(x, *layer.parameters())
        (scale * root).backward()
    found = [*losses, *take_gradients(x, *layer.parameters())]
    for ours, theirs in zip(found, [expected] * 4 + expected_grads, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() <= TOLERANCES[precision] * theirs.norm()


def test_autograd_grad_gets_the_weights_gradient():
    layer, x, target = problem()

    def loss():
        return linear_cross_entropy(x, *layer.parameters(), target, Options(x.dtype), x.dtype)

    loss().backward()
    first, seen = layer.weight.grad.clone(), []
    seen += torch.autograd.grad(loss(), layer.weight)
    assert torch.equal(layer.weight.grad, first)
    torch.testing.assert_close(seen, [first])


def test_it_holds_one_tile_and_no_second_gradient():
    layer, x, target = problem(vocab=4000)
    layer.weight.grad = torch.zeros_like(layer.weight)
    with MemoryTracker() as tracker:
        linear_cross_entropy(x, layer.weight, None, target, Options(x.dtype), x.dtype).backward()
    assert tracker.peak < 0.6 * layer.weight.nbytes
