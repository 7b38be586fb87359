"""The same training step without Shoal, written as each library's documentation shows it.

They use Shoal's model classes, data and fused optimizer, and torch's own loss. `step_turns` times
them.
"""

import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import hydra
import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.utils.data import DataLoader, DistributedSampler

from bench.runs import describe_machine
from bench.step_turns import Contender, wait_for_turn
from shoal.strategies.parallel.layout import even_balance
from shoal.trainer.config.components import factory
from shoal.trainer.config.validation import parse, resolve
from shoal.trainer.config.values import dotted
from shoal.trainer.data.loaders import open_data
from shoal.trainer.launcher.processes import launch
from shoal.trainer.protocol.run_spec import JobRequest, RunSpec
from shoal.trainer.system.cpu_tuning import keep_freed_memory, use_batch_scheduling
from shoal.trainer.system.memory import peak_memory

STAGES_PER_RANK = {
    "GPipe": 1,
    "1F1B": 1,
    "Interleaved1F1B": 2,
    "LoopedBFS": 2,
    "InterleavedZeroBubble": 2,
    "ZBVZeroBubble": 2,
    "DualPipeV": 2,
}
_ONLY = {
    "checkpoint": "never",
    "matmul_precision": "highest",
    "trainer.precision": "32-true",
    "trainer.accumulate_grad_batches": 1,
    "trainer.gradient_clip_val": None,
}
_show = partial(print, file=sys.stderr)  # the standard output is for the tables
_V_SHAPED = ("ZBVZeroBubble", "DualPipeV")


@dataclass(frozen=True)
class Job:
    spec: RunSpec  # Shoal's own, so that model, data, optimizer and chunks are the same
    tune_allocator: bool = False
    turns: str | None = None  # its address, if it takes turns step by step

    @classmethod
    def of(cls, overrides: list[str]) -> "Job":
        with hydra.initialize_config_module("shoal.conf", version_base="1.3"):
            config = hydra.compose("config", [*overrides, "run_dir=unused"])
        job = [JobRequest(parse(resolve(config)))]
        spec = launch("bench.peers:check", [job], _show)[0]
        settings = dict(dotted(spec.config.model_dump()))
        for key, value in _ONLY.items():
            if (settings[key] or None) != value:  # a limit of 0 is no clipping
                sys.exit(f"The other trainers here cannot follow {key}.\nLeave it out.")
        batch, ranks = spec.config.data.batch_size, spec.placement.ranks
        if spec.layout is None and batch % ranks:
            sys.exit(
                f"The other trainers need a batch that {ranks} ranks share equally.\n"
                f"Try data.batch_size={batch + -batch % ranks}."
            )
        return cls(spec)

    @property
    def machine(self) -> str:
        return describe_machine({"hardware": self.spec.hardware, "versions": self.spec.versions})

    def device(self, rank: int) -> torch.device:
        placement = self.spec.placement
        on_cuda = placement.accelerator == "cuda"
        return torch.device("cuda", placement.devices[rank]) if on_cuda else torch.device("cpu")

    def run(self, peer: str, *settings: Any) -> list[int]:
        """Returns each rank's peak memory, as Shoal reports it."""
        # Forked workers would inherit some of Shoal's malloc settings.
        spawns = self.spec.placement.accelerator == "cuda" or not self.tune_allocator
        ranks = 1 if peer == "torchgpipe" else self.spec.placement.ranks
        with tempfile.TemporaryDirectory() as folder:
            jobs = [(self, peer, settings, rank, ranks, folder) for rank in range(ranks)]
            return launch("bench.peers:start", jobs, print, spawns)

    def contender(self, peer: str, *settings: Any) -> Contender:
        return lambda address: replace(self, turns=address).run(peer, *settings)


def check(request: JobRequest, send: Any) -> RunSpec:
    from shoal.trainer.worker.preflight import preflight  # here, to add to no rival's memory

    with contextlib.redirect_stdout(sys.stderr):
        return preflight(request, send)


def start(
    job: Job, peer: str, settings: tuple[Any, ...], rank: int, ranks: int, folder: str, send: Any
) -> int:
    device, placement = job.device(rank), job.spec.placement
    torch.set_num_threads(placement.threads * placement.ranks // ranks)
    os.chdir(folder)
    os.environ["LOCAL_RANK"] = str(rank)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if job.tune_allocator:
        keep_freed_memory()
        use_batch_scheduling()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)

    def tick() -> None:
        if job.turns is not None:
            wait_for_turn(job.turns)

    globals()[peer](job, rank, tick, *settings)
    return peak_memory(device)


Tick = Callable[[], None]  # called after each step


def _loss(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


def equal_balance(layers: int, stages: int) -> list[int]:
    """As many of the blocks' layers in each stage; the embedding and the head go at the ends."""
    balance = even_balance(layers - 2, stages)
    balance[0] += 1
    balance[-1] += 1
    return balance


def _train(job: Job, model: nn.Module, loader: Any, passes: Callable[..., Any], tick: Tick) -> None:
    optimizer = factory(job.spec.config.optimizer, "optimizer")(model.parameters())
    for input, target in itertools.islice(loader, job.spec.total_steps):
        optimizer.zero_grad()
        passes(input, target)
        optimizer.step()
        tick()


def bare(job: Job, rank: int, tick: Tick, name: str) -> None:
    config, ranks, device = job.spec.config, job.spec.placement.ranks, job.device(rank)
    layers = list(factory(config.model, "model")())
    count = ranks * STAGES_PER_RANK[name]
    ends = [0, *itertools.accumulate(equal_balance(len(layers), count))]
    own = [rank, count - 1 - rank] if name in _V_SHAPED else list(range(rank, count, ranks))
    parts = nn.ModuleList(nn.Sequential(*layers[ends[i] : ends[i + 1]]) for i in own).to(device)
    del layers
    stages = [
        pipelining.PipelineStage(part, index, count, device)
        for part, index in zip(parts, own, strict=True)
    ]
    schedule = get_schedule_class(name)(
        stages if len(stages) > 1 else stages[0], config.chunks, loss_fn=_loss
    )

    def passes(input: Tensor, target: Tensor) -> None:
        inputs = [input.to(device)] if 0 in own else []
        wanted = target.to(device) if count - 1 in own else None
        schedule.step(*inputs, target=wanted, return_outputs=False)

    _train(job, parts, open_data(config).train, passes, tick)


def torchgpipe(job: Job, rank: int, tick: Tick, chunks: int) -> None:
    """It is confined to one process, which has the threads of all the ranks."""
    from torchgpipe import GPipe
    from torchgpipe.balance import balance_by_time

    config, ranks = job.spec.config, job.spec.placement.ranks
    layers, loader = nn.Sequential(*factory(config.model, "model")()), open_data(config).train
    devices = [job.device(rank) for rank in range(ranks)]
    sample = next(iter(loader))[0].chunk(chunks)[0]
    balance = balance_by_time(ranks, layers, sample, timeout=0.5, device=devices[0])
    model = GPipe(layers, balance, devices=devices, chunks=chunks, checkpoint=config.checkpoint)

    def passes(input: Tensor, target: Tensor) -> None:
        _loss(model(input.to(devices[0])), target.to(devices[-1])).backward()

    _train(job, model, loader, passes, tick)


def _own_share(job: Job, rank: int) -> DataLoader:
    config, samples = job.spec.config, open_data(job.spec.config).train.dataset
    size, on_cuda = (
        config.data.batch_size // job.spec.placement.ranks,
        job.device(rank).type == "cuda",
    )
    return DataLoader(samples, size, sampler=DistributedSampler(samples), pin_memory=on_cuda)


def _train_replica(job: Job, rank: int, tick: Tick, model: nn.Module) -> None:
    device = job.device(rank)

    def passes(*batch: Tensor) -> None:
        input, target = (tensor.to(device, non_blocking=True) for tensor in batch)
        _loss(model(input), target).backward()

    _train(job, model, _own_share(job, rank), passes, tick)


def ddp(job: Job, rank: int, tick: Tick) -> None:
    model = factory(job.spec.config.model, "model")().to(job.device(rank))
    _train_replica(job, rank, tick, nn.parallel.DistributedDataParallel(model))


def sharded_llama(
    job: Job, rank: int, tick: Tick, sizes: Any, compiles: bool, address: str
) -> None:
    from bench.llama import sharded  # here, to add to no other rival's memory
    from bench.probe import Probe

    turn = Probe(address).on_train_batch_end
    sharded(sizes, job.device(rank), job.spec.total_steps, compiles, turn)


def parallelized_llama(job: Job, rank: int, tick: Tick, sizes: Any, address: str) -> None:
    from bench.llama import parallelized
    from bench.probe import Probe

    turn = Probe(address).on_train_batch_end
    parallelized(sizes, job.device(rank), job.spec.total_steps, turn)


def lightning(job: Job, rank: int, tick: Tick) -> None:
    config, placement = job.spec.config, job.spec.placement

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = factory(config.model, "model")()

        def training_step(self, batch: Any) -> Tensor:
            self.log("train_loss", loss := _loss(self.model(batch[0]), batch[1]))
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            tick()

        def configure_optimizers(self) -> Any:
            return factory(config.optimizer, "optimizer")(self.parameters())

    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
    L.Trainer(
        strategy=DDPStrategy(cluster_environment=LightningEnvironment()),
        accelerator=placement.accelerator,
        devices=placement.ranks,
        max_steps=job.spec.total_steps,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), _own_share(job, rank))
