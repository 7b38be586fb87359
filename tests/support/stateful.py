"""Tasks, data and modules whose state goes beyond the weights, for the command line to name."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def net():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def points(count: int = 30):
    """Sorted by class, so that most micro-batches have only one."""
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    labels, order = (x + x.flip(0)).argmax(1).sort()
    return TensorDataset(x[order], labels)


def both():
    return points(30), points(23)


def weighted_loss():
    return nn.CrossEntropyLoss(torch.tensor([1.0, 6.0, 0.2]), ignore_index=2)


class Scored:
    def __init__(self):
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")

    def loss(self, output, target):
        return F.cross_entropy(output, target)

    def metrics(self, output, target):
        self.auroc.update(output.softmax(1), target)
        return {"auroc": self.auroc, "f1": self.f1(output, target), "median": output.median()}


class Curriculum(L.LightningDataModule):
    """Scales its targets by the number of batches that it has seen."""

    def __init__(self):
        super().__init__()
        self.seen = 0

    def train_dataloader(self):
        return DataLoader(points(), 6)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.seen += 1
        return batch[0] * (1 + 0.1 * self.seen), batch[1]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class WithTypo(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}


class Journal(nn.Linear):
    """Has buffers of rare types, and extra state that starts as None and then grows."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("short", torch.arange(3, dtype=torch.int16))
        self.register_buffer("narrow", torch.ones(()).to(torch.float8_e4m3fn))
        self.steps = []

    def get_extra_state(self):
        return torch.tensor(self.steps) if self.steps else None

    def set_extra_state(self, steps):
        self.steps = [] if steps is None else steps.tolist()


class Journalled(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), Journal(), nn.Tanh(), nn.Linear(8, 3))
        self.gain = torch.ones(3, requires_grad=True)  # only the optimizer has it

    def on_train_batch_start(self, *_):
        self.net[1].steps.append(self.global_step)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]) * self.gain, batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW([*self.parameters(), self.gain], 0.01)
