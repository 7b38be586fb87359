"""What users do with a stock Trainer, each as a function that every rank runs."""

import time
from dataclasses import replace

import torch
import torch.distributed as dist
from cases import VOCAB, Case, Module, held_weights, loaders, make_batches, make_trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal.strategies import ShoalError

TIED = Case("tied", decay=True)


def saved_checkpoint(strategy):
    saver = ModelCheckpoint("saved", "first", monitor="val_loss", enable_version_counter=False)
    trainer = make_trainer(strategy, [saver], enable_checkpointing=True)
    trainer.fit(Module(TIED), *loaders(TIED))
    trainer.strategy.barrier()
    return torch.load("saved/first.ckpt")


def resumed(strategy):
    trainer = make_trainer(strategy, max_epochs=2)
    trainer.fit(Module(TIED), *loaders(TIED), ckpt_path="saved/first.ckpt")
    return held_weights(trainer)


def shuffled(strategy):
    torch.manual_seed(5)
    data = TensorDataset(*make_batches(Case(batches=((21, 6),)))[0])
    trainer = make_trainer(strategy, max_epochs=2)
    trainer.fit(Module(Case()), DataLoader(data, 8, shuffle=True, num_workers=1))
    return held_weights(trainer)


def tested(strategy):
    return make_trainer(strategy).test(Module(TIED), loaders(TIED)[1], verbose=False)[0]


def stopped_early(strategy):
    stopper = EarlyStopping("val_loss", min_delta=100, patience=1)
    trainer = make_trainer(strategy, [stopper], max_epochs=9)
    trainer.fit(Module(TIED), *loaders(TIED))
    return trainer.global_step


class Sleepy(nn.Linear):
    def forward(self, x):
        time.sleep(0.02)
        return super().forward(x)


torch.library.define("tests::slow", "(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
torch.library.impl("tests::slow", "cpu", lambda x: time.sleep(0.06) or torch.zeros_like(x))
torch.library.register_fake("tests::slow", lambda x: torch.empty_like(x))


class SlowLoss(Module):
    def loss(self, output, target):
        return super().loss(output + torch.ops.tests.slow(output.detach()), target)


def balance_with_a_slow_loss():
    module = SlowLoss(Case())
    sleepers = [Sleepy(8, 8) for _ in range(5)]
    module.layers = nn.Sequential(nn.Embedding(VOCAB, 8), *sleepers, nn.Linear(8, VOCAB))
    trainer = make_trainer({"chunks": 8, "schedule": "1f1b"}, max_steps=1, limit_val_batches=0)
    trainer.fit(module, *loaders(Case()))
    return trainer.strategy.balance


def refusal(action):
    try:
        action()
    except ShoalError as error:
        return str(error)
    return "not refused"


def unlike_batches():
    data = make_batches(Case(), seed=dist.get_rank())
    make_trainer().fit(Module(Case()), DataLoader(data, batch_size=None))


def whole_model_after_training():
    module, case = Module(Case()), replace(Case(), batches=((8, 6),))
    make_trainer().fit(module, *loaders(case))
    torch.save(module.state_dict(), "whole.pt")


def everything():
    return {
        "checkpoint": saved_checkpoint({"chunks": 4}),
        "resumed": resumed({"chunks": 3, "schedule": "zbv"}),
        "shuffled": shuffled({"chunks": 3}),
        "tested": tested({"chunks": 2}),
        "stopped_early": stopped_early({"chunks": 2}),
        "balance": balance_with_a_slow_loss(),
        "unlike_batches": refusal(unlike_batches),
        "whole_model": refusal(whole_model_after_training),
    }
