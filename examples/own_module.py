"""Your own LightningModule in a pipeline, with a stock Trainer: python examples/own_module.py"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal.strategies import PipelineStrategy


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3)]
        self.layers = nn.Sequential(nn.Linear(2, 64), *blocks, nn.Linear(64, 2))

    def loss(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(output, target)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0)  # every rank must read the same batches
    points = torch.randn(2048, 2)
    data = TensorDataset(points, (points.norm(dim=1) > 1).long())
    trainer = L.Trainer(strategy=PipelineStrategy(chunks=4), devices=2, max_epochs=3)
    trainer.fit(Classifier(), DataLoader(data, batch_size=64, shuffle=True))
    trainer.print(f"loss {trainer.callback_metrics['train_loss']:.3f}")
