"""A GAN with two optimizers, in a pipeline, with a stock Trainer: python examples/gan.py"""

from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from shoal.strategies import PipelineStrategy


def network(*sizes: int) -> nn.Module:
    layers = [nn.Linear(sizes[0], sizes[1])]
    for inputs, outputs in pairwise(sizes[1:]):
        layers += [nn.LeakyReLU(0.2), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


class Gan(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = network(8, 64, 64, 2), network(2, 64, 64, 1)

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, 8, device=self.device, dtype=self.dtype))

    def training_step(self, real: Tensor) -> None:
        of_generator, of_critic = self.optimizers()
        fake = self(len(real))

        loss = (F.softplus(-self.critic(real)) + F.softplus(self.critic(fake.detach()))).mean()
        of_critic.zero_grad()
        self.manual_backward(loss)
        of_critic.step()
        self.log("critic_loss", loss)

        loss = F.softplus(-self.critic(fake)).mean()
        of_generator.zero_grad()
        self.manual_backward(loss)
        of_generator.step()

    @torch.no_grad()
    def on_train_end(self) -> None:
        x, y = self(1000).mean(0).tolist()  # every rank makes this call
        self.print(f"The samples' centre is {x:.2f} {y:.2f}")

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        parts = self.generator, self.critic
        return [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.9)) for part in parts]


if __name__ == "__main__":
    L.seed_everything(0)
    points = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(4096, 2)
    trainer = L.Trainer(strategy=PipelineStrategy(chunks=2), devices=2, max_epochs=4)
    trainer.fit(Gan(), DataLoader(points, batch_size=64, shuffle=True))
