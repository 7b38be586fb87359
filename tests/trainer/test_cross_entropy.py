import pytest
import torch
import torch.nn.functional as F

from shoal.trainer.cross_entropy import summed_cross_entropy


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [1, 30, 1000])  # the targets' probabilities come to underflow
@pytest.mark.parametrize(("padding", "scale"), [(-100, 0.3), (-100, 1), (4, 1), (4, 0.3)])
def test_the_loss_and_its_gradient_are_torchs(device, dtype, spread, padding, scale):
    torch.manual_seed(0)
    logits = (spread * torch.randn(9, 7)).to(device, dtype)
    logits[0, 1] = -torch.inf
    target = torch.tensor([0, 6, padding, 3, 3, padding, 1, 2, 5], device=device)
    ours, theirs = (logits.clone().requires_grad_() for _ in range(2))
    wide = theirs.to(torch.promote_types(dtype, torch.float32))
    losses = summed_cross_entropy(ours, target), F.cross_entropy(wide, target, reduction="sum")
    (scale * sum(losses)).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(ours.grad, theirs.grad)
    assert torch.equal(ours, logits)
