"""`checkpoint=selective` repeats no attention and no matrix product, for the same result."""

import cases
import lightning as L
import llamas
import pytest
import torch
import torch.nn.functional as F
from torch import nn


def test_keeps_at_most_three_fifths_of_a_llamas_activations():
    model, batches = llamas.build(num_hidden_layers=4), [llamas.batch(length=64)] * 2
    for precision in ("32-true", "bf16-mixed"):
        never, selective = (
            llamas.last_step(llamas.Kept, model, batches, {"checkpoint": m}, precision=precision)
            for m in ("never", "selective")
        )
        assert 0.3 * never.kept < selective.kept <= 0.6 * never.kept


def test_repeats_only_what_is_cheap():
    model, batches = llamas.build(), [llamas.batch()] * 2
    never, selective, always = (
        llamas.last_step(llamas.Operators, model, batches, {"checkpoint": m, "chunks": 2}).counts()
        for m in ("never", "selective", "always")
    )
    for name in ("aten::mm", "aten::_scaled_dot_product_flash_attention_for_cpu"):
        assert 0 < never[name] == selective[name] < always[name]
    assert selective["aten::silu"] == 2 * never["aten::silu"]


class Writes(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).relu_().mul(2)).mul_(3).tanh()


class Differentiates(nn.Linear):
    def forward(self, x):
        energy = super().forward(x).sin()
        [force] = torch.autograd.grad(energy, x, torch.ones_like(energy), create_graph=True)
        return super().forward(super().forward(force).tanh()).tanh()


class Drops(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)
        return F.dropout(super().forward(mixed.transpose(1, 2).flatten(2)), 0.3).tanh()


class Net(L.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(16, 16), kind(16, 16), kind(16, 16))

    def training_step(self, batch):
        output = self.blocks(batch)
        has_two_passes = isinstance(self.blocks[1], Drops)
        return (output.sort(0).values[:2] if has_two_passes else output).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [Writes, Differentiates, Drops])
def test_has_the_result_of_no_checkpointing(kind, device):
    batches, results = list(torch.randn(2, 4, 3, 16)), []
    for mode in ("never", "selective"):
        split = {"chunks": 2, "checkpoint": mode}
        trainer = cases.make_trainer(split, precision="32-true", accelerator=device)
        trainer.fit(Net(kind), torch.utils.data.DataLoader(batches, None))
        results.append(cases.held_weights(trainer))
    cases.assert_same_weights(results[:1], results[1], 1e-6)
