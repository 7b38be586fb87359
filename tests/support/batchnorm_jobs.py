"""Networks with BatchNorm, and jobs that train them."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field

import lightning as L
import torch
import torch.nn.functional as F
from cases import even_balance, held_weights, make_trainer
from fused_kernels import as_on_cuda
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal.models import EfficientNet
from shoal.strategies import build_deferred
from shoal.strategies.lightning.metric_sums import MetricSums


class NormAct(nn.BatchNorm2d):
    """As libraries write a fused layer: its own call of the function, and more after it."""

    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.PReLU(channels)

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        stats = (self.running_mean, self.running_var)
        return self.act(
            F.batch_norm(x, *stats, self.weight, self.bias, self.training, 0.3, self.eps)
        )


class Flatten(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)  # fails on an empty batch


def small():
    return nn.Sequential(
        *(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3), NormAct(4)),
        *(
            nn.Conv2d(4, 4, 3, 2),
            nn.BatchNorm2d(4, momentum=None, affine=False),
            nn.ReLU(inplace=True),
        ),
        *(Flatten(), nn.Linear(16, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)),
    )


def efficientnet():
    return EfficientNet(3, dropout=0, drop_path=0)


@dataclass(frozen=True)
class Job:
    model: object = small
    size: int = 8
    samples: int = 23  # leaves a last batch of one
    batch_size: int = 11
    precision: str = "64-true"
    fused: bool = field(default=False, compare=False)  # with stand-ins, on a CPU
    strategy: dict = field(default_factory=dict, compare=False)


def images(job, samples, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 3, job.size, job.size, generator=generator, dtype=torch.float64)
    shift = torch.randn(samples, 3, 1, 1, generator=generator, dtype=torch.float64)
    x = (x + shift).to(torch.float64 if job.precision == "64-true" else torch.float32)
    return TensorDataset(x, torch.randint(3, (samples,), generator=generator))


class Classifier(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.layers = build_deferred(model)

    def loss(self, output, target):
        return F.cross_entropy(output, target, reduction="sum"), len(target)

    def metrics(self, output, target):
        return {"accuracy": ((output.argmax(-1) == target).sum(), len(target))}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)

    def on_validation_start(self):
        self.tally = MetricSums()

    def on_validation_batch_end(self, outputs, *_):
        self.tally.add(outputs["tally"].scores)


def train(job):
    module, trainer = Classifier(job.model), make_trainer(job.strategy)
    data = (images(job, job.samples, 0), images(job, 7, 1))
    with (
        warnings.catch_warnings(record=True) as caught,
        as_on_cuda() if job.fused else nullcontext(),
    ):
        warnings.simplefilter("always")
        trainer.fit(module, DataLoader(data[0], job.batch_size), DataLoader(data[1], 5))
    return {
        "weights": held_weights(trainer),
        "scores": {name: tuple(score) for name, score in module.tally.scores.items()},
        "warnings": [str(w.message) for w in caught if w.category.__name__ == "ShoalWarning"],
    }


def train_all(jobs):
    with even_balance():
        return [train(job) for job in jobs]
