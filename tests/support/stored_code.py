"""The user's code that the stored runs name. Like those runs, it must never change."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal.models import HFCausalLM


def convnet(num_classes: int):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), *head)


class Subclass(HFCausalLM):
    pass


class CountBatches(L.Callback):
    def __init__(self):
        self.state = {"batches": 0, "pair": (1, "one"), "total": torch.zeros(2)}

    def on_train_batch_start(self, *_):
        self.state["batches"] += 1
        self.state["total"] += torch.tensor([1.0, 0.5])

    def on_train_end(self, *_):
        print("counted", self.state["batches"], self.state["pair"], self.state["total"].tolist())

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    def loss(self, output, target):
        return (output - target).square().sum(), len(target)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def regressor_data():
    x = torch.arange(48, dtype=torch.float64).view(16, 3).sin()
    return DataLoader(TensorDataset(x, x.prod(1, keepdim=True)), 8)
