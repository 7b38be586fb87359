"""Forward and backward passes under each way of synchronising BatchNorm.

The schemes differ only in their `Exchange`. They share one model, and so its kernels and memory
format, and take turns step by step, so that a drifting machine slows all of them alike. On GPUs,
"Shoal" alone runs the fused kernels.
"""

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shoal.models import EfficientNet, MobileNetV2
from shoal.strategies.parallel.batchnorm.exchange import Exchange, new_subgroup
from shoal.strategies.parallel.batchnorm.moments import Moments
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in, patch_batch_norms
from shoal.strategies.parallel.batchnorm.shared_memory import SharedMemoryGather
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel
from shoal.trainer.system.cpu_tuning import keep_freed_memory

MODELS = {
    "B0": lambda: EfficientNet(1000, "b0"),
    "B3": lambda: EfficientNet(1000, "b3"),
    "MobileNetV2": lambda: MobileNetV2(1000),
}
_WARMUP_ROUNDS = 2


class Batched(Exchange):
    """One all-gather forward and one all-reduce backward, as torch's SyncBatchNorm has it."""

    def gather(self, row: Tensor) -> Tensor:
        rows = row.new_empty(self.size, len(row))
        dist.all_gather(list(rows), row, group=self.group)
        return rows

    def total(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self.group)
        return values

    def sums(self, *vectors: Tensor) -> Tensor:
        return self.total(torch.stack(vectors))


class PerStatistic(Batched):
    def moments(self, own: Moments, dtype: torch.dtype) -> Moments:
        rows = torch.cat([self.gather(part.double()) for part in own[:3]], 1)
        return Moments.merge(rows, own.has_spread, dtype)

    def sums(self, *vectors: Tensor) -> Tensor:
        return torch.cat([self.total(torch.stack(part)) for part in (vectors[:1], vectors[1:])])


class CountWeighted(Batched):
    """Reduces sums and sums of squares, in float64, where the variance survives."""

    def moments(self, own: Moments, dtype: torch.dtype) -> Moments:
        mean = own.mean.double()
        sums = torch.cat([mean * own.values, (own.var + mean * mean) * own.values, own.values])
        first, second, values = self.total(sums).split([len(mean), len(mean), 1])
        mean = first / values
        return Moments(mean.to(dtype), (second / values - mean * mean).to(dtype), values)


@dataclass(frozen=True)
class Setting:
    model: str
    ranks: int
    threads: int
    image_size: int
    batch_size: int
    rounds: int
    cuda: bool


@contextlib.contextmanager
def _counting(calls: Counter[str], name: str) -> Iterator[None]:
    def counted(function: Any) -> Any:
        return lambda *args, **kwargs: (calls.update([name]), function(*args, **kwargs))[1]

    names = (
        "all_gather",
        "all_gather_into_tensor",
        "all_gather_single",
        "all_reduce",
        "all_to_all_single",
    )
    patches = {each: counted(getattr(dist, each)) for each in names if hasattr(dist, each)}
    with (
        mock.patch.multiple(dist, **patches),
        mock.patch.object(SharedMemoryGather, "gather", counted(SharedMemoryGather.gather)),
    ):
        yield


def time_schemes(setting: Setting, rank: int, store: str, send: Any) -> tuple[Any, Counter[str]]:
    """Each scheme's seconds in each round, and the messages of its BatchNorm layers in a step."""
    device = torch.device("cuda", rank) if setting.cuda else torch.device("cpu")
    torch.cuda.set_device(device) if setting.cuda else keep_freed_memory()
    torch.set_num_threads(setting.threads)
    warnings.filterwarnings("ignore", "Grad strides do not match")  # of dimensions of size 1
    backend = "nccl" if setting.cuda else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=setting.ranks)

    def wrap(model: nn.Module) -> nn.Module:
        options = {"forward_sync_buffers": False, "gradient_as_bucket_view": True}
        return DistributedDataParallel(model.to(device), **options)

    model, group = wrap(MODELS[setting.model]()), new_subgroup(None)
    exchanges = {
        "per statistic": PerStatistic(group, shared_memory=False),
        "batched": Batched(group, shared_memory=False),
        "count-weighted": CountWeighted(group, shared_memory=False),
        "Shoal, not fused" if setting.cuda else "Shoal, no shared memory": Exchange(
            group, shared_memory=False
        ),
        "Shoal": Exchange(group),
    }
    kernels = {name: SyncKernel(each, name == "Shoal") for name, each in exchanges.items()}
    schemes = {"local": (model, None)} | {name: (model, each) for name, each in kernels.items()}
    if setting.cuda:
        schemes["torch"] = (
            wrap(nn.SyncBatchNorm.convert_sync_batchnorm(MODELS[setting.model]())),
            None,
        )
    torch.manual_seed(rank)
    images = torch.randn(setting.batch_size, 3, *[setting.image_size] * 2, device=device)
    labels = torch.randint(1000, (setting.batch_size,), device=device)

    def step(net: nn.Module, kernel: Any) -> float:
        net.zero_grad()
        dist.barrier()
        start = time.perf_counter()
        with patch_batch_norms(batch_norms_in(net) if kernel else [], kernel):
            F.cross_entropy(net(images), labels).backward()
        if setting.cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    calls: Counter[str] = Counter()
    seconds: dict[str, list[float]] = {name: [] for name in schemes}
    for name, scheme in schemes.items():
        with _counting(calls, name):
            step(*scheme)
    for number in range(1 - _WARMUP_ROUNDS, setting.rounds):
        for name in list(schemes)[:: -1 if number % 2 else 1]:
            elapsed = step(*schemes[name])
            seconds[name] += [elapsed] if number >= 0 else []
    return seconds, calls
