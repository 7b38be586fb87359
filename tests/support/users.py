"""Models, tasks and data as users write them, for the command line to name."""

import os
import signal
import warnings

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


class Faulty(nn.Linear):
    def __init__(self, fault):
        super().__init__(4, 1)
        self.fault = fault
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 9:
            if self.fault == "raise":
                raise KeyError(f"broken on rank {dist.get_rank()}")
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "nan":
                x = x * torch.nan
            if self.fault == "talk":
                warnings.warn("a [bold]warning", stacklevel=1)
        return super().forward(x)


def net(fault: str = "none"):
    print("building the net")
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), Faulty(fault))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, scale, x):
        return self.linear(x) * scale


def points():
    x = torch.randn(50, 3)
    return TensorDataset(x, x.sum(1, keepdim=True))


def records():
    return [{"x": x, "scale": torch.ones(1), "name": "text", "target": y} for x, y in points()]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points())


class Once(IterableDataset):
    def __init__(self):
        self.samples = iter(points())

    def __iter__(self):
        return self.samples


def flat_targets():
    return [(x, y[0]) for x, y in points()]


class Points(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.points = points()

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points, 7)


class Talker(L.Callback):
    def on_train_start(self, trainer, module):
        print("[red]hello[/red] :smile:")
