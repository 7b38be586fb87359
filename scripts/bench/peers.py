"""The same training step without Shoal, written as each library's documentation shows it."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import get_schedule_class

from shoal.strategies.pipeline.layout import even_balance
from shoal.trainer.components import factory
from shoal.trainer.data.sources import open_data
from shoal.trainer.machine import keep_freed_memory
from shoal.trainer.meters import WARMUP_STEPS
from shoal.trainer.plan import Plan

STAGES_PER_RANK = {
    "GPipe": 1,
    "1F1B": 1,
    "Interleaved1F1B": 2,
    "LoopedBFS": 2,
    "InterleavedZeroBubble": 2,
    "ZBVZeroBubble": 2,
    "DualPipeV": 2,
}
_V_SHAPED = ("ZBVZeroBubble", "DualPipeV")


@dataclass(frozen=True)
class Job:
    plan: Plan  # Shoal's own, so that model, data, optimizer and chunks are the same
    tune_allocator: bool

    @property
    def spawns(self) -> bool:
        """Forked workers would inherit some of Shoal's malloc settings."""
        return self.plan.placement.accelerator == "cuda" or not self.tune_allocator

    def device(self, rank: int) -> torch.device:
        placement = self.plan.placement
        on_cuda = placement.accelerator == "cuda"
        return torch.device("cuda", placement.devices[rank]) if on_cuda else torch.device("cpu")


def _loss(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


def _equal_balance(layers: int, stages: int) -> list[int]:
    """As many of the blocks' layers in each stage; the embedding and the head go at the ends."""
    balance = even_balance(layers - 2, stages)
    balance[0] += 1
    balance[-1] += 1
    return balance


def _tokens_per_s(job: Job, model: nn.Module, passes: Callable[[Tensor, Tensor], Any]) -> float:
    config = job.plan.config
    if job.tune_allocator:
        keep_freed_memory()
    optimizer = factory(config.optimizer, "optimizer")(model.parameters())
    rates, mark = [], time.perf_counter()
    for input, target in itertools.islice(open_data(config).train, job.plan.total_steps):
        optimizer.zero_grad()
        passes(input, target)
        optimizer.step()
        if job.plan.placement.accelerator == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        rates.append(target.numel() / (now - mark))
        mark = now
    return statistics.median(rates[WARMUP_STEPS:])


def bare(job: Job, name: str, rank: int, store: str, send: Any) -> float:
    ranks, device = job.plan.placement.ranks, job.device(rank)
    torch.set_num_threads(job.plan.placement.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)

    layers = list(factory(job.plan.config.model, "model")())
    count = ranks * STAGES_PER_RANK[name]
    ends = [0, *itertools.accumulate(_equal_balance(len(layers), count))]
    own = [rank, count - 1 - rank] if name in _V_SHAPED else list(range(rank, count, ranks))
    parts = nn.ModuleList(nn.Sequential(*layers[ends[i] : ends[i + 1]]) for i in own).to(device)
    del layers
    stages = [
        pipelining.PipelineStage(part, index, count, device)
        for part, index in zip(parts, own, strict=True)
    ]
    schedule = get_schedule_class(name)(
        stages if len(stages) > 1 else stages[0], job.plan.config.chunks, loss_fn=_loss
    )

    def passes(input: Tensor, target: Tensor) -> None:
        inputs = [input.to(device)] if 0 in own else []
        wanted = target.to(device) if count - 1 in own else None
        schedule.step(*inputs, target=wanted, return_outputs=False)

    return _tokens_per_s(job, parts, passes)


def torchgpipe(job: Job, send: Any) -> float:
    """It is confined to one process, which gets the threads of all the ranks."""
    from torchgpipe import GPipe

    config, placement = job.plan.config, job.plan.placement
    torch.set_num_threads(placement.threads * placement.ranks)
    layers = nn.Sequential(*factory(config.model, "model")())
    devices = [job.device(rank) for rank in range(placement.ranks)]
    balance = _equal_balance(len(layers), placement.ranks)
    model = GPipe(layers, balance, devices=devices, chunks=config.chunks, checkpoint="never")

    def passes(input: Tensor, target: Tensor) -> None:
        _loss(model(input.to(devices[0])), target.to(devices[-1])).backward()

    return _tokens_per_s(job, model, passes)
