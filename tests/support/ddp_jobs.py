"""Jobs for data parallelism, each a function that every rank, or one process, runs."""

import contextlib
import random
from collections import Counter
from unittest import mock

import batchnorm_jobs
import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from cases import VOCAB, Case, Module, held_weights, loaders, make_trainer
from stock_trainer_jobs import refusal
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, DistributedSampler

from shoal.strategies import Herring

COLLECTIVES = ("all_reduce", "all_gather", "all_gather_object", "all_to_all_single", "broadcast")


@contextlib.contextmanager
def counting(calls):
    def counted(name, function):
        return lambda *args, **kwargs: (calls.update([name]), function(*args, **kwargs))[1]

    with mock.patch.multiple(dist, **{n: counted(n, getattr(dist, n)) for n in COLLECTIVES}):
        yield


class Augmented(torch.utils.data.Dataset):
    """Draws from every global generator, and counts what it is asked for."""

    def __init__(self, size):
        self.size, self.loaded = size, Counter()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded[index] += 1
        tokens = torch.randint(VOCAB, (7,)) + index + random.randrange(9) + np.random.randint(9)
        return tokens[:-1] % VOCAB, tokens[1:] % VOCAB


def augmented(strategy, workers=0):
    torch.manual_seed(5)
    train, val = Augmented(22), Augmented(8)
    trainer = make_trainer(strategy, max_epochs=2)
    trainer.fit(
        Module(Case()), DataLoader(train, 7, shuffle=True, num_workers=workers), DataLoader(val, 7)
    )
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return {"weights": held_weights(trainer), "metrics": metrics, "loaded": train.loaded}


class Branching(nn.Module):
    """No sequence, and which expert runs depends on the samples that a rank has."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, VOCAB)
        self.experts = nn.ModuleList(nn.Linear(VOCAB, VOCAB) for _ in range(VOCAB + 1))

    def forward(self, tokens):
        x = self.embed(tokens.view(len(tokens), -1))
        return torch.stack([self.experts[t[0]](row) for t, row in zip(tokens, x, strict=True)])


def branching(strategy):
    case = Case(batches=((7, 6), (2, 6), (5, 6), (1, 6)))
    module = Module(case)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)  # rank 0's weights win
    module.layers = Branching()
    trainer = make_trainer(strategy, accumulate_grad_batches=2, max_epochs=2)
    trainer.fit(module, *loaders(case))
    return held_weights(trainer)


class Thaw(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        module.requires_grad_(True) if index == 1 else None


def thawed(strategy):
    case = Case(frozen=(0, 1, 2))
    trainer = make_trainer(strategy, [Thaw()])
    trainer.fit(Module(case), *loaders(case))
    return held_weights(trainer)


class Messages(L.Callback):
    reads_only_totals = True

    def __init__(self):
        self.calls, self.by_batch = Counter(), []

    def on_train_start(self, *_):
        self.calls.clear()

    def on_train_batch_end(self, *_):
        self.by_batch.append(dict(self.calls))
        self.calls.clear()


def messages_by_batch():
    case, messages = Case(batches=((8, 6),) * 5), Messages()
    strategy = {"ddp": True, "chunks": 2, "ddp_comm_hook": allreduce_hook}
    trainer = make_trainer(strategy, [messages], accumulate_grad_batches=3, limit_val_batches=0)
    with counting(messages.calls):
        trainer.fit(Module(case), *loaders(case))
    return messages.by_batch


def herring_calls(**strategy):
    trainer = make_trainer(strategy | {"reduce": "herring"})
    with mock.patch.object(
        Herring, "all_reduce", autospec=True, side_effect=Herring.all_reduce
    ) as spy:
        trainer.fit(Module(Case()), *loaders(Case()))
    return sum(call.kwargs["last"] for call in spy.call_args_list)


def sharded_already():
    data = Augmented(16)
    make_trainer({"ddp": True}).fit(
        Module(Case()), DataLoader(data, 4, sampler=DistributedSampler(data))
    )


def new_groups():
    """How many each of two like Trainers makes, for a fit and a validation."""
    counts, data = [], DataLoader(batchnorm_jobs.images(batchnorm_jobs.Job(), 6, 0), 6)
    for _ in range(2):
        trainer = make_trainer({"ddp": True, "sync_bn": True})
        module = batchnorm_jobs.Classifier(batchnorm_jobs.small)
        with mock.patch.object(dist, "new_group", wraps=dist.new_group) as spy:
            trainer.fit(module, data)
            trainer.validate(module, data, verbose=False)
        counts.append(spy.call_count)
    return counts


def everything():
    ddp = {"ddp": True, "chunks": 2}
    return {
        "groups": new_groups(),
        "augmented": augmented(ddp),
        "in_workers": augmented(ddp, workers=1),
        "piped": augmented({"chunks": 2}),
        "replicated": augmented({"chunks": 2, "stages": 1}),
        "herring": {"ddp": herring_calls(ddp=True), "replicas": herring_calls(stages=1)},
        "branching": branching(ddp),
        "thawed": thawed(ddp),
        "messages": messages_by_batch(),
        "sharded": refusal(sharded_already),
    }
