"""Draws jobs from `drawn_parts`, and runs each under its split and under stock Lightning."""

import random
import warnings
from typing import NamedTuple

import drawn_parts as parts
import lightning as L
import torch
import torchmetrics
from cases import MODES, SCHEDULES, even_balance, held_weights, make_trainer
from torch import nn

from shoal.strategies.errors import ShoalError, ShoalWarning


class Draw(NamedTuple):
    embedding: str
    layers: tuple
    repeats_layer: bool  # the first of `layers` is called again at the end
    loss: str
    loader: str
    callback: str
    optimizer: str
    batch_size: int
    trainer: dict
    strategy: dict


def draw(seed, world):
    """Each part has its turn as the seeds go up, and the rest is random."""
    rng = random.Random(f"{seed} {world}")

    def pick(table, usual=None):
        names = list(table)
        return names[seed % len(names)] if usual is None or rng.random() < 0.5 else usual

    strategy = {"chunks": rng.randint(1, 4), "checkpoint": rng.choice([*MODES, "selective"])}
    if world > 1 and rng.random() < 0.4:
        ways = [{}, {"find_unused_parameters": False}, {"shard": "all"}, {"reduce": "herring"}]
        strategy |= {"ddp": True} | rng.choice(ways)
    elif world > 1:
        strategy |= {"schedule": rng.choice(SCHEDULES), "stages": 2 if world == 4 else world}
    first = pick(parts.LAYERS)
    if first == "batch_norm":  # which is defined to see one micro-batch
        strategy["chunks"] = 1
    embedding, optimizer = rng.choice(list(parts.EMBEDDINGS)), rng.choice(list(parts.OPTIMIZERS))
    trainer = rng.choice([{}, {}, {"accumulate_grad_batches": 2}, {"gradient_clip_val": 0.3}])
    if embedding == "sparse":  # which torch cannot clip, or give to every optimizer
        optimizer = optimizer if optimizer in ("sgd", "adagrad") else "sgd"
        trainer.pop("gradient_clip_val", None)
    if optimizer == "adafactor":  # which needs whole tensors
        strategy.pop("shard", None)
    if optimizer == "two_looks":  # Lightning does not zero the gradients between its calls then
        trainer.pop("accumulate_grad_batches", None)
    usual = [name for name in parts.LAYERS if name != "batch_norm"]
    return Draw(
        embedding,
        (first, rng.choice(usual)),
        rng.random() < 0.15 and first != "clamped_weight",  # which torch could not differentiate
        pick(parts.LOSSES, rng.choice(list(parts.LOSSES)[:5])),
        pick(parts.LOADERS),
        pick(parts.CALLBACKS),
        optimizer,
        rng.choice([8, 9, 11]),
        trainer,
        strategy,
    )


class Drawn(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        torch.manual_seed(0)
        self.job = job
        first, second = (parts.LAYERS[name]() for name in job.layers)
        self.layers = nn.Sequential(
            parts.EMBEDDINGS[job.embedding](),
            *(first, nn.Tanh(), second, nn.Tanh(), first if job.repeats_layer else nn.Identity()),
            nn.Linear(parts.DIM, parts.CLASSES),
        ).double()  # now, or stock Lightning would average the weights in float32
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=parts.CLASSES)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=parts.CLASSES)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=parts.CLASSES, average="macro")

    def training_step(self, batch, batch_idx):
        out = self.layers(parts.tokens_of(batch))
        self.accuracy.update(out, batch["y"])
        self.log("so_far", self.accuracy.compute(), batch_size=len(out))
        return parts.LOSSES[self.job.loss](out, batch["y"])

    def validation_step(self, batch, batch_idx):
        out, y = self.layers(parts.tokens_of(batch)), batch["y"]
        self.auroc.update(out.softmax(1).round(decimals=9), y)  # equal samples stay tied
        self.f1(out, y)
        self.log_dict({"auroc": self.auroc, "f1": self.f1}, batch_size=len(y))
        self.log("val_loss", nn.functional.cross_entropy(out, y), batch_size=len(y))

    def configure_optimizers(self):
        return parts.OPTIMIZERS[self.job.optimizer](self.parameters())


def run(job, stock=False):
    """The weights and metrics, and what Shoal has said."""
    loader, callback = parts.LOADERS[job.loader], parts.CALLBACKS[job.callback]()
    loaders = (loader(parts.samples(n, n), job.batch_size) for n in (2 * job.batch_size - 3, 13))
    options = job.trainer | {"max_epochs": 2}
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            trainer = make_trainer({} if stock else job.strategy, [callback], stock, **options)
            trainer.fit(Drawn(job), *loaders)
        except ShoalError as error:
            return {"refusal": str(error)}
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    said = [str(each.message) for each in caught if each.category is ShoalWarning]
    return {"weights": held_weights(trainer), "metrics": metrics, "said": said}


def run_all(jobs):
    with even_balance():
        return [run(job) for job in jobs]
