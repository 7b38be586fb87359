"""Jobs for sharding. Each takes a strategy's arguments, and returns tensors by name."""

import contextlib
import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import any_model_jobs
import any_models
import cases
import ddp_jobs
import lightning as L
import llamas
import stock_trainer_jobs
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import DataLoader

from shoal.strategies import ShoalError, build_deferred
from shoal.strategies.parallel.sharding.dtensors import local, unwatched
from shoal.strategies.profiling.memory_tracker import MemoryTracker
from shoal.trainer.checkpoints import tensor_store


def feature(name, strategy, **options):
    case = cases.FEATURES[name]
    case = replace(case, strategy=strategy, trainer=(*case.trainer, *options.items()))
    return cases.train(case)["weights"]


def own_step(name, strategy):
    return any_model_jobs.run(name, strategy or None)["weights"]


def fit(module, strategy, callbacks=(), **options):
    trainer = cases.make_trainer(strategy, callbacks, **options)
    trainer.fit(module, DataLoader(list(module.batches(0)), None))
    return cases.held_weights(trainer) | {k: v.cpu() for k, v in trainer.callback_metrics.items()}


class Positions(nn.Module):
    """Gives a view of its weight, which outlives its call."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, 8))

    def forward(self):
        return self.table[2]


class Borrows(nn.Linear):
    def forward(self, x):
        return F.linear(super().forward(x), self.lender[0].weight)


class Unusual(any_models.Ordinary):
    """Weights of every layout, used from everywhere, and an optimizer that is made at once."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.positions = nn.Parameter(torch.tensor(1.5)), Positions()
        self.conv = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.lstm, self.borrows = nn.LSTM(18, 8), Borrows(8, 8)
        self.one_row, self.last = nn.Linear(8, 1), nn.Linear(8, 8)
        self.borrows.lender, self.penalised = [self.last], [self.conv.weight, self.last.bias]
        self.optimizer = torch.optim.Adagrad(self.double().parameters(), 0.05, eps=1e-2)

    def loss_of(self, batch):
        offset = self.positions()
        x = self.lstm(self.conv(batch[0].view(-1, 2, 2, 2)).flatten(1)[None])[0][0]
        x = self.last(self.borrows(x) * offset) * self.scale + self.one_row(x)
        return F.cross_entropy(x, batch[1]) + 0.1 * sum(p.square().sum() for p in self.penalised)

    def configure_optimizers(self):
        return self.optimizer


class Hooks(L.Callback):
    """Reads and changes weights and gradients, as if they were whole."""

    def on_train_start(self, trainer, module):
        module.blocks[0].weight.register_hook(torch.triu)
        module.blocks[7].requires_grad_(False)
        self.row = module.blocks[4].weight.data[7]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log_dict(grad_norm(module, 2))
        nn.utils.clip_grad_norm_(module.parameters(), 0.05)
        first, second = (block.weight for block in module.blocks[2:4])
        first.grad[torch.tensor([1, 6])] = 0
        first.grad.data[3:5].mul_(2)
        first.grad.data = first.grad.data.clamp(-0.002, 0.002)
        second.grad = second.grad.T + second.grad * torch.arange(8, device=first.device)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        weight = module.blocks[1].weight
        weight.mul_(torch.ones(8, 8, device=weight.device).tril())
        self.row.mul_(0.9)
        module.blocks[7].requires_grad_(trainer.global_step > 1)
        nn.init.constant_(module.blocks[6].weight, 0.1) if trainer.global_step == 1 else None
        other = module.blocks[5].weight
        other.data, weight.data = weight.data.clone(), other.data
        other.data = other.data + 0.01 * torch.randn_like(other, device="cpu").to(other.device)
        torch.diagonal(other).clamp_(max=0.1)
        module.log_dict(
            {"sum": weight.sum().item(), "max": weight.max(), "norm": float(weight.norm())}
        )


class Matrices(any_models.Stack):
    def __init__(self, optimizer=torch.optim.SGD):
        torch.manual_seed(0)
        super().__init__(partial(nn.Linear, bias=False))
        self.kind = optimizer

    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=0.02)


class Normalised(torch.optim.SGD):
    """Divides by the norm of all its gradients."""

    def step(self, closure):
        closure()
        held = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        nn.utils.clip_grad_norm_(held, 1e-3)
        super().step()


class Clamps(Matrices):
    def forward(self, x):
        self.blocks[2].weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class LooksAhead(Matrices):
    @torch.no_grad()
    def on_train_epoch_end(self):
        for p in self.parameters():
            p.sub_(self.trainer.optimizers[0].state[p].get("exp_avg", 0))


class Unfreezes(Matrices):
    def on_train_epoch_start(self):
        self.blocks[:4].requires_grad_(self.current_epoch > 0)


def resumed(strategy):
    """Of Lightning's own checkpoint: what it holds, and the weights after another epoch."""
    saved = stock_trainer_jobs.saved_checkpoint(strategy)
    [optimizer] = saved["optimizer_states"]
    moments = {f"moment {i}": state["exp_avg"] for i, state in optimizer["state"].items()}
    whole = {f"saved {name}": tensor for name, tensor in saved["state_dict"].items()}
    return moments | whole | stock_trainer_jobs.resumed(strategy)


def with_optimizer(kind, strategy):
    return fit(Matrices(kind), strategy)


JOBS = {
    **{name: partial(feature, name) for name in cases.FEATURES},
    **{name: partial(own_step, name) for name in any_models.MODULES if name != "branching"},
    "experts": ddp_jobs.branching,
    "thawed": ddp_jobs.thawed,
    "unusual": lambda strategy: fit(Unusual(), strategy),
    "hooks": lambda strategy: fit(Matrices(), strategy, [Hooks()]),
    "averaged": lambda strategy: fit(Matrices(), strategy, [EMAWeightAveraging(decay=0.5)]),
    "resumed": resumed,
    "muon": partial(with_optimizer, torch.optim.Muon),
    "adafactor": partial(with_optimizer, torch.optim.Adafactor),
    "normalised": partial(with_optimizer, Normalised),
    "unfreezes": lambda strategy: fit(Unfreezes(), strategy, max_epochs=2),
    "looks_ahead": lambda strategy: fit(LooksAhead(partial(torch.optim.Adam, eps=1e-2)), strategy),
    "clamps": lambda strategy: fit(Clamps(), strategy),
    **{
        precision: partial(feature, "everything", precision=precision)
        for precision in ("32-true", "bf16-mixed", "bf16-true")
    },
}


class Layer(nn.Linear):
    """torch's own single layers are not compiled."""

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class Deep(any_models.Ordinary):
    """Its weights are nearly all of its memory: 24 blocks of 64 KiB."""

    batches = staticmethod(lambda seed: [(torch.ones(4, 128), torch.zeros(4).long())] * 3)

    def __init__(self, is_frozen):
        super().__init__()
        self.blocks = build_deferred(lambda: nn.Sequential(*(Layer(128, 128) for _ in range(24))))
        for block in self.blocks:
            block.weight.requires_grad_(not is_frozen)

    def loss_of(self, batch):
        return F.cross_entropy(self.blocks(batch[0]), batch[1])


def peak_in_models(strategy, precision="32-true", is_frozen=False):
    """The peak of live bytes from building to the last step, over the bytes of all the weights."""
    module = Deep(is_frozen)
    with (
        MemoryTracker() as tracker,
        mock.patch("shoal.strategies.lightning.distributed.check_optimizer"),
    ):
        cases.make_trainer(strategy, precision=precision).fit(
            module, DataLoader(module.batches(0), None)
        )
    return tracker.peak / (24 * 4 * 128 * 129)


def copies_in_models(strategy):
    """What the tracker counts for a hook's copy of each weight, over the bytes of them all."""
    module = Deep(is_frozen=False)
    cases.make_trainer(strategy, precision="32-true").fit(
        module, DataLoader(module.batches(0), None)
    )
    with MemoryTracker() as tracker:
        copies = [p.detach().clone() for p in module.parameters()]
    return tracker.level / sum(4 * copy.numel() for copy in copies)


def llama_costs(strategy):
    """The bytes that a mixed-precision step gathers and reduces for each parameter."""
    model, batches = llamas.build(hidden_size=128, num_hidden_layers=6), [llamas.batch()] * 2
    calls = llamas.last_step(
        llamas.Operators, model, batches, strategy, precision="bf16-mixed"
    ).calls
    moved = dict.fromkeys(["allgather", "reduce_scatter"], 0)
    for kind, own in ((kind, own) for name, own in calls for kind in moved if kind in name):
        moved[kind] += max(dtype.itemsize * shape.numel() for dtype, shape in own)
    return {kind: size / model.num_parameters() for kind, size in moved.items()}


class Router(nn.Linear):
    """Reads its weight in float32, and keeps what 16 bits would have lost of it."""

    def forward(self, x):
        return super().forward(x) + 1e3 * (self.weight - self.weight.bfloat16()).sum(1)


class RareRouter(Router):
    """Does so only for samples that a trial does not have."""

    def forward(self, x):
        is_own = bool((x.abs() < 1).all())
        return super().forward(x) if is_own else nn.Linear.forward(self, x).float()


class Routed(Matrices):
    def __init__(self):
        super().__init__()
        self.blocks[6], self.blocks[7] = RareRouter(8, 8, bias=False), Router(8, 8, bias=False)

    def forward(self, x):
        return super().forward(x.float())

    def on_train_batch_end(self, outputs, _, index):
        self.first = getattr(self, "first", outputs["loss"].item())


def first_loss(strategy):
    fit(module := Routed(), strategy, precision="bf16-mixed")
    return module.first


class Skips(nn.Linear):
    """A rank whose samples are all small has no gradient for the weights."""

    def forward(self, x):
        rows = (x[:, 0] > 0.4).nonzero()[:, 0]
        return x.index_add(0, rows, super().forward(x[rows])) if len(rows) else x


class Skipping(Matrices):
    def __init__(self):
        super().__init__(partial(torch.optim.AdamW, eps=1e-2, weight_decay=0.5))
        self.blocks[2], self.blocks[1].unused = Skips(8, 8), nn.Parameter(torch.ones(3, 3))


class ScaledSGD(torch.optim.SGD):
    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            p.grad.mul_(getattr(p, "scale", 1))
        super().step()


class Marked(Matrices):
    """Its constructor gives weights hooks and attributes."""

    def __init__(self):
        super().__init__(ScaledSGD)
        self.blocks[0].weight.register_hook(torch.triu)
        self.blocks[1].weight.register_post_accumulate_grad_hook(self.reverse)
        self.blocks[2].weight.scale = 0.25

    def reverse(self, weight):
        weight.grad.neg_()


class KeepsView(Matrices):
    def __init__(self):
        super().__init__()
        self.row = self.double().blocks[0].weight.detach()[0]


class Complex(Matrices):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(5, 1, dtype=torch.complex128))
        self.empty = nn.Parameter(torch.empty(0))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(super().forward(x)) * self.filter.T)


def own_rows(strategy):
    """The share of a stored matrix that a rank reads on resuming, and whether it is its own."""
    cases.make_trainer(strategy).fit(module := Matrices(), DataLoader([*module.batches(0)], None))
    shard, gather = module.blocks[0].weight, module.trainer.strategy.gather_objects
    share = tensor_store.own_share({"w": unwatched(shard)}, (), False, gather)
    tensor_store.write(share, Path(), module.trainer.strategy.host_group)
    gather(None)
    with mock.patch.object(torch, "load", wraps=torch.load) as load:
        read = tensor_store.Reader(Path()).read("w", shard)
    return load.call_count, len(share), torch.equal(local(read), local(shard))


JOBS |= {"llama_costs": llama_costs, "first_loss": first_loss, "own_rows": own_rows}
JOBS["skipping"] = lambda strategy: fit(Skipping(), strategy)
JOBS["marked"] = lambda strategy: fit(Marked(), strategy)
JOBS["keeps_view"] = lambda strategy: fit(KeepsView(), strategy)
JOBS["complex"] = lambda strategy: fit(Complex(), strategy)
JOBS["copies"] = copies_in_models
JOBS["peak"] = peak_in_models
JOBS["frozen_peak"] = partial(peak_in_models, precision="bf16-mixed", is_frozen=True)


def run_all(jobs):
    """Each job's result, or the words of its refusal."""
    results = []
    with cases.even_balance(), warnings.catch_warnings(action="ignore"):
        for number, (name, strategy) in enumerate(jobs):
            os.makedirs(str(number), exist_ok=True)
            with contextlib.chdir(str(number)):
                try:
                    results.append(JOBS[name](strategy))
                except ShoalError as error:
                    results.append(str(error))
    return results
