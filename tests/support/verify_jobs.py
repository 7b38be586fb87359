"""Jobs for `verify`, most of which depend on their split in one way."""

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import even_balance
from ranks import hardware
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal.strategies import DataParallelStrategy, PipelineStrategy, SingleStrategy, verify


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Capacity(nn.Linear):
    """Drops what is past its capacity, which two samples never reach."""

    def forward(self, x):
        return super().forward(x) * (torch.arange(len(x), device=x.device) < 2)[:, None]


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.size = nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return x + self.size * torch.randn_like(x)


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 0.01


class Inject(nn.Module):
    def forward(self, x):
        return _Inject.apply(x)


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class OnlyFloat32(nn.Module):
    def forward(self, x):
        return x @ torch.eye(8, dtype=torch.float32)


class Normalised(torch.optim.SGD):
    """Divides by the norm of the gradients that it sees, which in a pipeline are one rank's."""

    def step(self, closure):
        closure()
        grads = [p.grad for p in self.param_groups[0]["params"] if p.grad is not None]
        torch._foreach_div_(grads, nn.utils.get_total_norm(grads))
        super().step()


MIDDLES = {
    "centre": Centre,
    "capacity": lambda: Capacity(8, 8),
    "batch_norm": lambda: nn.BatchNorm1d(8),
    "noise": Noise,
    "inject": Inject,
    "dropout": lambda: nn.Sequential(nn.Dropout(0.5), FunctionalDropout()),
    "float32": OnlyFloat32,
}


def layers(kind: str = "plain"):
    middle = MIDDLES.get(kind, nn.Identity)()
    return nn.Sequential(nn.Linear(3, 8), middle, nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))


def contrastive(output, target):
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


class Net(L.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.net = kind, layers(kind)

    def training_step(self, batch, batch_idx):
        loss = contrastive if self.kind == "contrastive" else F.cross_entropy
        return loss(self.net(batch[0]), batch[1]) * (torch.nan if self.kind == "nan" else 1)

    def validation_step(self, batch, batch_idx):
        out = self.net(batch[0])
        self.log("score", out.median() if self.kind == "median" else out.mean())

    def on_train_batch_end(self, *_):
        if self.kind == "forgets":
            states = self.trainer.optimizers[0].state.values()
            max(states, key=lambda state: state["exp_avg"].numel())["exp_avg"].zero_()

    def configure_optimizers(self):
        if self.kind == "forgets":
            return torch.optim.Adam(self.parameters(), 0.01, eps=1e-2)
        return (Normalised if self.kind == "normalised" else torch.optim.SGD)(
            self.parameters(), 0.1
        )


def points(count: int = 40):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.argmax(1))


def check(kind, strategy, **options):
    settings = dict(strategy)
    in_job = dist.is_initialized()
    make = DataParallelStrategy if settings.pop("ddp", False) else PipelineStrategy
    return verify(
        Net(kind) if kind == "dropout" else lambda: Net(kind),
        DataLoader(points(), 12, shuffle=True, generator=torch.Generator().manual_seed(1)),
        DataLoader(points(20), 12),
        strategy=(make if in_job else SingleStrategy)(**settings),
        **hardware(),
        **options,
    )


def check_all(jobs):
    torch.manual_seed(0)
    with even_balance():
        return [check(kind, strategy, **options) for kind, strategy, options in jobs]
