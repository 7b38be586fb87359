"""lightly's heads, losses and momentum updates, under `pytorch_lightning`, on a small ResNet."""

import copy
from typing import Any

import pytorch_lightning as pl
import torch
import torchvision
from lightly import loss as losses
from lightly.models import modules, utils
from torch import Tensor, nn
from torch.utils.data import DataLoader

_WIDTH = 16


class _Method(pl.LightningModule):
    def __init__(self, head: nn.Module, criterion: nn.Module, has_teacher: bool = True) -> None:
        super().__init__()
        blocks = [torchvision.models.resnet.BasicBlock(_WIDTH, _WIDTH) for _ in range(2)]
        ends = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.student = nn.Sequential(nn.Conv2d(3, _WIDTH, 3, 2), *blocks, *ends, head)
        self.criterion = criterion
        if has_teacher:
            self.teacher = copy.deepcopy(self.student)
            utils.deactivate_requires_grad(self.teacher)

    def training_step(self, batch: Any, index: int) -> Tensor:
        if hasattr(self, "teacher"):
            utils.update_momentum(self.student, self.teacher, 0.9)
        self.log("loss", loss := self.loss_of(*batch), sync_dist=True)
        return loss

    def loss_of(self, first: Tensor, second: Tensor) -> Any:
        return self.criterion(self.student(first), self.student(second))

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.05, 0.9)

    def fit(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        for part in self.modules():  # BatchNorm would see a micro-batch
            part.training &= not isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)
        views = [tuple(pair) for pair in torch.randn(21, 2, 3, 9, 9)]
        trainer = pl.Trainer(**arguments, max_epochs=2)
        trainer.fit(self, DataLoader(views, 8, shuffle=True))
        return trainer, [*self.criterion.buffers()] if hasattr(self, "teacher") else None


class _MoCo(_Method):
    def loss_of(self, first: Tensor, second: Tensor) -> Any:
        shuffled, order = utils.batch_shuffle(second)
        keys = utils.batch_unshuffle(self.teacher(shuffled).detach(), order)
        return self.criterion(self.student(first), keys)


class _Byol(_Method):
    def __init__(self) -> None:
        super().__init__(
            modules.BYOLProjectionHead(_WIDTH, 32, 8), losses.NegativeCosineSimilarity()
        )
        self.predictor = modules.BYOLPredictionHead(8, 32, 8)

    def loss_of(self, *views: Tensor) -> Any:
        guesses = [self.predictor(self.student(view)) for view in views]
        targets = [self.teacher(view).detach() for view in reversed(views)]
        return sum(map(self.criterion, guesses, targets)) / 2


class _Dino(_Method):
    def __init__(self) -> None:
        heads = [modules.DINOProjectionHead(_WIDTH, 32, 8, 24, freeze_last_layer=1) for _ in "st"]
        super().__init__(heads[0], losses.DINOLoss(24, warmup_teacher_temp_epochs=2), False)
        self.teacher = nn.Sequential(*copy.deepcopy(self.student[:-1]), heads[1])
        utils.deactivate_requires_grad(self.teacher)

    def loss_of(self, *views: Tensor) -> Any:
        targets = [self.teacher(view) for view in views]
        guesses = [self.student(view) for view in (*views, views[0][..., :5, :5])]
        return self.criterion(targets, guesses, epoch=self.current_epoch)

    def on_after_backward(self) -> None:
        self.student[-1].cancel_last_layer_gradients(self.current_epoch)


def simclr(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """SimCLR, with `gather_distributed`"""
    head, criterion = modules.SimCLRProjectionHead(_WIDTH, 32, 8), losses.NTXentLoss(0.5, 0, True)
    return _Method(head, criterion, has_teacher=False).fit(arguments)


def moco(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """MoCo, with its memory bank"""
    criterion = losses.NTXentLoss(memory_bank_size=(20, 8))
    return _MoCo(modules.MoCoProjectionHead(_WIDTH, 32, 8), criterion).fit(arguments)


def byol(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """BYOL"""
    return _Byol().fit(arguments)


def dino(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """DINO"""
    return _Dino().fit(arguments)
