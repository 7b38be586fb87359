"""SimCLR's loss on two replicas, with a stock Trainer: python examples/contrastive.py

Each sample's negatives are the whole batch, although a rank holds only 16 samples at a time.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from shoal.strategies import DataParallelStrategy


class Contrastive(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2)]
        self.encoder = nn.Sequential(nn.Linear(32, 64), *blocks, nn.Linear(64, 16))

    def training_step(self, x: Tensor) -> Tensor:
        views = (x + 0.3 * torch.randn_like(x) for _ in range(2))
        first, second = (F.normalize(self.encoder(view)) for view in views)
        scores, labels = first @ second.T / 0.1, torch.arange(len(x), device=self.device)
        self.log("matched", (scores.argmax(1) == labels).float().mean(), prog_bar=True)
        return (F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)) / 2

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003)


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(strategy=DataParallelStrategy(chunks=4), devices=2, max_epochs=2)
    trainer.fit(Contrastive(), DataLoader(torch.randn(2048, 32), batch_size=128, shuffle=True))
    trainer.print(f"matched {trainer.callback_metrics['matched']:.3f}")
