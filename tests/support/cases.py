"""Small training jobs, each of which can run under any strategy or in a plain PyTorch loop.

The data is skewed (uneven padding, uneven batches), so that a wrong average cannot pass.
"""

import copy
import functools
import os
from collections import Counter, OrderedDict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins.environments import LightningEnvironment
from ranks import hardware
from torch import nn
from torch.utils.data import DataLoader

from shoal.models import TransformerLM
from shoal.strategies import DataParallelStrategy, PipelineStrategy, SingleStrategy, build_deferred
from shoal.strategies.graph import fused_head
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.parallel.layout import plan_layout
from shoal.strategies.parallel.replicas import grad_sync
from shoal.strategies.parallel.sharding.dtensors import local, whole
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.profiling import layer_timing
from shoal.strategies.profiling.balance import Cost
from shoal.strategies.profiling.link import Link
from shoal.strategies.runtime import weight_grads

# So that these tiny models defer gradients, fill buckets and fuse heads, as real ones do.
weight_grads.SMALLEST_WEIGHT, grad_sync._LARGEST_BUCKET, fused_head._FEED_FORWARD = 0, 6000, 1

VOCAB = 11
ALL_CASES = bool(os.environ.get("SHOAL_ALL_CASES"))  # the whole of each table, and not in turns
WORLDS = (2, 3, 4)
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv")
MODES = ("always", "except_last", "never")


def is_due(world, row, schedule):
    """Whether a table's row meets the schedule on that world. It has one on each, in turns."""
    return ALL_CASES or (row + 2 * WORLDS.index(world)) % 5 == SCHEDULES.index(schedule)


@contextmanager
def even_balance():
    """Has `balance=auto` time each layer once, and then cut as if all cost the same.

    Cuts that went by the clock would differ from one run of the tests to the next.
    """
    with (
        mock.patch.object(layer_timing, "MAX_ROUNDS", 1),
        mock.patch.object(layer_timing, "median_costs", lambda r: [Cost(1, 1, 1)] * len(r[0])),
        mock.patch("shoal.strategies.lightning.pipeline.measure_link", return_value=Link()),
    ):
        yield


@dataclass(frozen=True)
class Case:
    model: str = "lm"
    batches: tuple = ((8, 6),) * 3  # samples and length of each
    padding: bool = False
    frozen: tuple = ()
    decay: bool = False  # of the learning rate, after a warm-up
    mean_loss: bool = False
    fused_head: bool = False
    trainer: tuple = ()
    strategy: dict = field(default_factory=dict, compare=False)

    def under(self, **strategy):
        return replace(self, strategy=self.strategy | strategy)


def layout(**changes):
    """Of ten layers on two ranks, but for the `changes`."""
    defaults = {"world_size": 2, "layers": 10, "batch_size": 32, "chunks": None, "stages": None}
    return plan_layout(**defaults | {"schedule": "auto", "balance": "auto"} | changes)


class Fork(nn.Module):
    """Starts a tuple of a float, an integer, a boolean and a float that needs no gradient."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8)

    def forward(self, tokens):
        return self.embed(tokens), tokens, tokens % 2 == 0, tokens[..., None] / 8


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.offset = nn.Embedding(60, 8)  # so large that its rows wait for further chunks
        self.unused = nn.Linear(2, 2)

    def forward(self, state):
        x, tokens, even, scale = state
        update = self.linear(x).tanh() * scale + self.offset(tokens)
        return torch.where(even[..., None], x, x + update), tokens, even, scale


class Join(nn.Linear):
    def forward(self, state):
        return super().forward(state[0])


class Swap(nn.Module):
    """Passes on a tensor that is not contiguous."""

    def forward(self, x):
        return x.transpose(1, 2)


def _lm(**options):
    return TransformerLM(VOCAB, 12, layers=4, dim=8, heads=2, **options)


def _awkward():
    """In-place layers, layers with no weights, and one layer used twice."""
    twice = nn.Linear(8, 8)
    parts = [nn.Embedding(VOCAB, 8), twice, nn.ReLU(inplace=True), Swap(), Swap(), nn.Linear(8, 8)]
    parts += [nn.LeakyReLU(inplace=True), twice, nn.Tanh(), nn.Linear(8, VOCAB)]
    return nn.Sequential(OrderedDict((f"part{i}", part) for i, part in enumerate(parts)))


MODELS = {
    "lm": _lm,
    "tied": lambda: _lm(tie_embeddings=True),
    "dropout": lambda: _lm(dropout=0.3),
    "post_norm": lambda: _lm(norm="post", activation="relu", positions="sinusoidal"),
    "tuples": lambda: nn.Sequential(Fork(), *(Gate() for _ in range(8)), Join(8, VOCAB)),
    "awkward": _awkward,
}


def make_batches(case, seed=0):
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for samples, length in case.batches:
        tokens = torch.randint(VOCAB, (samples, length + 1), generator=generator)
        target = tokens[:, 1:].clone()
        if case.padding:
            kept = torch.randint(length + 1, (samples, 1), generator=generator)
            kept[: samples // 3] = 0  # whole chunks without a target
            kept[-1] = length
            target[torch.arange(length) >= kept] = -100
        batches.append((tokens[:, :-1], target))
    return batches


def validation_batches(case):
    return make_batches(replace(case, batches=((5, 7), (9, 4), (1, 5))), seed=1)


def loaders(case):
    return [DataLoader(b, batch_size=None) for b in (make_batches(case), validation_batches(case))]


def _deferred(model):
    return build_deferred(MODELS[model], seed=3)


@functools.cache
def _built(model):
    return materialize(_deferred(model))


class Module(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case = case
        is_tied = case.model == "tied"  # the others are copied, which is far quicker
        self.layers = _deferred(case.model) if is_tied else copy.deepcopy(_built(case.model))
        for index in case.frozen:
            list(self.layers)[index].requires_grad_(False)
        self.fuse_head = case.fused_head

    def loss(self, output, target):
        total = F.cross_entropy(output.flatten(0, 1), target.flatten(), reduction="sum")
        count = (target != -100).sum()
        return total / count if self.case.mean_loss else (total, count)

    def metrics(self, output, target):
        is_read = not self.case.fused_head or target.shape[1] == 4  # so most logits stay lazy
        guesses = output.argmax(-1) if is_read else 0
        return {"accuracy": ((guesses == target).sum(), (target != -100).sum())}

    def configure_optimizers(self):
        # A large epsilon keeps Adam sensitive to the gradient's scale, which it otherwise hides.
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-2, weight_decay=0.1)
        rates = [0.25, 1.0, 0.5, 0.1] if self.case.decay else [1.0]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rates[n % len(rates)])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Watch(L.Callback):
    """Records the losses, the validations, and how often each layer runs in a training step."""

    def __init__(self):
        self.losses, self.validations, self.calls = [], [], []

    def on_train_batch_start(self, trainer, module, *_):
        calls, runner = Counter(), trainer.strategy.engine.runner
        self.calls.append(calls)

        def counted(block):
            """The head is opened, and its last layer stands for it."""
            owners = (b for b in runner.blocks.index if block in (b, [*b.modules()][-1]))
            calls.update(map(runner.blocks.name_of, owners))
            return type(runner.compiled).call_of(runner.compiled, block)

        runner.compiled.call_of = counted

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item() * trainer.accumulate_grad_batches)
        del trainer.strategy.engine.runner.compiled.call_of

    def on_validation_end(self, trainer, module):
        metrics = trainer.callback_metrics
        self.validations.append([metrics["val_loss"].item(), metrics["val_accuracy"].item()])


def make_trainer(strategy=None, callbacks=(), stock=False, **options):
    """Over the job's ranks, as a pipeline unless `ddp` is set; or one device outside a job.

    A `stock` one has none of Shoal's strategies.
    """
    strategy = dict(strategy or {})
    kind = DataParallelStrategy if strategy.pop("ddp", False) else PipelineStrategy
    in_job = dist.is_initialized()
    settings = {
        "strategy": kind(**strategy, cluster_environment=LightningEnvironment())
        if in_job
        else SingleStrategy(**strategy),
        **hardware(),
        "precision": "64-true",
        "max_epochs": 1,
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "callbacks": list(callbacks),
    }
    return L.Trainer(**settings | ({"strategy": "auto"} if stock else {}) | options)


def held_weights(trainer):
    strategy = trainer.strategy
    state = getattr(strategy, "local_state_dict", trainer.lightning_module.state_dict)()
    return {name: whole(tensor).cpu().clone() for name, tensor in state.items()}


def train(case):
    torch.manual_seed(0)
    watch = Watch()
    trainer = make_trainer(case.strategy, [watch], **dict(case.trainer))
    module = Module(case)
    trainer.fit(module, *loaders(case))
    return {
        "weights": held_weights(trainer),
        "losses": watch.losses,
        "validations": watch.validations,
        "calls": watch.calls,
        "elements": sum(local(p).numel() for p in module.parameters() if not isinstance(p, Absent)),
        "moments": sum(local(s["exp_avg"]).numel() for s in trainer.optimizers[0].state.values()),
        "table": trainer.strategy.stage_table,
    }


def train_all(cases):
    with even_balance():
        return [train(case) for case in cases]


def train_plainly(case):
    """The weights that a textbook loop gives, with none of Shoal's step."""
    options = dict(case.trainer)
    module = materialize(Module(case)).double()
    [optimizer], [schedule] = module.configure_optimizers()
    batches, together = make_batches(case), options.get("accumulate_grad_batches", 1)
    for start in range(0, len(batches), together):
        group = batches[start : start + together]
        output = torch.cat([module.layers(input).flatten(0, 1) for input, _ in group])
        optimizer.zero_grad()
        F.cross_entropy(output, torch.cat([target.flatten() for _, target in group])).backward()
        if limit := options.get("gradient_clip_val"):
            by_value = options.get("gradient_clip_algorithm") == "value"
            clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
            clip(module.parameters(), limit)
        optimizer.step()
        schedule["scheduler"].step()
    return module.state_dict()


def assert_same_weights(parts, expected, tolerance=1e-9):
    """Every tensor is on some rank, and every copy of it is as expected."""
    assert {name for part in parts for name in part} == set(expected)
    for part in parts:
        for name, tensor in part.items():
            torch.testing.assert_close(
                tensor, expected[name], rtol=0, atol=tolerance, msg=lambda m, n=name: f"{n}: {m}"
            )


_RAGGED = ((7, 6), (7, 9), (8, 3), (7, 6), (2, 12), (1, 5))
_CLIP = ("gradient_clip_val", 0.05)
FEATURES = {
    "plain": Case(),
    "uneven_chunks": Case(batches=((11, 6),) * 3).under(chunks=7),
    "one_chunk": Case().under(chunks=1),
    "chunk_per_sample": Case().under(chunks=8),
    "short_batches_and_new_lengths": Case(batches=_RAGGED),
    "tied": Case("tied"),
    "post_norm": Case("post_norm"),
    "frozen_start": Case(frozen=(0, 1, 2, 3, 4, 5)),
    "frozen_middle_and_end": Case(frozen=(2, 3, 4, 5, 6, 7, 8, 9)),
    "tuples": Case("tuples"),
    "awkward_layers": Case("awkward"),
    "padding": Case(padding=True),
    "mean_loss": Case(batches=((7, 6),) * 4, mean_loss=True),
    "accumulation": Case(batches=_RAGGED[:5], trainer=(("accumulate_grad_batches", 2),)),
    "clip_norm": Case("tied", trainer=(_CLIP,)),
    "clip_value": Case(
        trainer=(("gradient_clip_val", 0.005), ("gradient_clip_algorithm", "value"))
    ),
    "warm_up_and_decay": Case(batches=((8, 6),) * 4, decay=True),
    "validation": Case(trainer=(("num_sanity_val_steps", 2), ("val_check_interval", 1))),
    "fused_head": Case(
        "tied", _RAGGED, padding=True, fused_head=True, trainer=(("accumulate_grad_batches", 2),)
    ),
    "everything": Case(
        "tied",
        _RAGGED,
        padding=True,
        frozen=(1, 6),
        decay=True,
        trainer=(
            _CLIP,
            ("accumulate_grad_batches", 2),
            ("num_sanity_val_steps", -1),
            ("val_check_interval", 3),
        ),
    ),
}
