"""A model, a task and a data set that know nothing of Shoal. conf/model/mlp.yaml names them."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def mlp(width: int, depth: int) -> nn.Sequential:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(2, width), *blocks, nn.Linear(width, 1))


class Huber:
    def __init__(self, delta: float = 1.0) -> None:
        self.delta = delta

    def loss(self, output: Tensor, target: Tensor) -> tuple[Tensor, int]:
        total = nn.functional.huber_loss(output, target, reduction="sum", delta=self.delta)
        return total, len(target)

    def metrics(self, output: Tensor, target: Tensor) -> dict[str, tuple[Tensor, int]]:
        return {"mae": ((output - target).abs().sum(), len(target))}


def waves(samples: int) -> TensorDataset:
    points = 4 * torch.rand(samples, 2) - 2
    return TensorDataset(points, points[:, :1].sin() * points[:, 1:].cos())
