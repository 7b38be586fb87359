"""The synchronised layer by itself, on each rank's part of a batch that all of them know."""

import copy
import os
import pickle
import time
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
from batchnorm_jobs import NormAct
from ddp_jobs import counting
from fused_kernels import as_on_cuda
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal.strategies import SyncBatchNormPlugin, convert_sync_batchnorm
from shoal.strategies.parallel.batchnorm.exchange import Exchange, new_subgroup
from shoal.strategies.parallel.batchnorm.shared_memory import SharedMemoryGather

_KINDS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


@dataclass(frozen=True)
class Trial:
    sizes: tuple = (3, 1, 5, 2)
    shape: tuple = (5, 4, 3)
    options: tuple = ()
    subclass: bool = False
    channels_last: bool = False
    dtype: torch.dtype = torch.float64
    offset: float = 0.0
    group_size: int = 4
    shared_memory: bool = True
    autocast: bool = True  # or else a 16-bit input has a 16-bit layer

    def layer(self):
        torch.manual_seed(0)
        kind = NormAct if self.subclass else _KINDS[len(self.shape) + 1]
        layer = kind(self.shape[0], **dict(self.options))
        for parameter in layer.parameters():
            nn.init.normal_(parameter)
        return layer.to(
            torch.promote_types(self.dtype, torch.float32) if self.autocast else self.dtype
        )

    def data(self):
        """Input and output gradient. The ranks' parts differ in mean."""
        torch.manual_seed(1)
        x, grad = torch.randn(2, sum(self.sizes), *self.shape).unbind()
        x = x + torch.linspace(-1, 1, len(x)).view(-1, *(1,) * len(self.shape)) + self.offset
        return x.to(self.dtype), grad.to(self.dtype)

    def rows(self, first, count=1):
        return slice(sum(self.sizes[:first]), sum(self.sizes[: first + count]))


def passes(layer, x, grad, channels_last=False):
    """Two steps, for the running statistics."""
    for scale in (0.5, 1):
        layer.zero_grad()
        input = (
            (x * scale).contiguous(memory_format=torch.channels_last)
            if channels_last
            else x * scale
        )
        input.requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
            output = layer(input)
        output.backward(grad)
    return {
        "output": output.detach().cpu(),
        "input_grad": input.grad.cpu(),
        "grads": {name: p.grad.cpu() for name, p in layer.named_parameters()},
        "buffers": {name: buffer.cpu() for name, buffer in layer.named_buffers()},
    }


def run_trials(trials):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    results = []
    for trial in trials:
        layer = convert_sync_batchnorm(trial.layer().to(device), new_subgroup(trial.group_size))
        x, grad = (part[trial.rows(dist.get_rank())].to(device) for part in trial.data())
        connect = SharedMemoryGather.connect if trial.shared_memory else lambda *_: None
        with mock.patch.object(SharedMemoryGather, "connect", connect):
            results.append(passes(layer, x, grad, trial.channels_last))
    return results


def messages(shared_memory):
    """What three layers send: forward, backward, and in eval mode."""
    connect = SharedMemoryGather.connect if shared_memory else lambda *_: None
    model = convert_sync_batchnorm(nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(3))))
    x, calls, counts = torch.randn(4, 2, requires_grad=True), Counter(), []
    with mock.patch.object(SharedMemoryGather, "connect", connect):
        model(x)
    gather = SharedMemoryGather.gather
    with (
        counting(calls),
        mock.patch.object(
            SharedMemoryGather, "gather", lambda *a: (calls.update(["board"]), gather(*a))[1]
        ),
    ):
        for action in (
            lambda: model(x),
            lambda: model(x).sum().backward(),
            lambda: model.eval()(x),
        ):
            action()
            counts.append(dict(calls))
            calls.clear()
    return counts


def rows_survive_random_delays():
    exchange, rank = Exchange(new_subgroup(None)), dist.get_rank()
    for turn in range(300):
        time.sleep(0.003 * (hash((turn, rank)) % 23 == 0))
        length = 40_000 if turn % 100 == 0 else 1 + turn % 7  # too long for shared memory
        expected = torch.arange(4.0 * length, dtype=torch.float64).view(4, -1) + turn
        if not torch.equal(exchange.gather(expected[rank].clone()), expected):
            return False
    return exchange.board is not None


class OwnStep(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    def training_step(self, batch, index):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def under_stock_ddp():
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    plugins = [SyncBatchNormPlugin(), LightningEnvironment()] if ranks > 1 else []
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp" if ranks > 1 else "auto",
        devices=ranks,
        plugins=plugins,
        precision="64-true",
        max_epochs=3,
        barebones=True,
    )
    module = OwnStep()
    trainer.fit(module, DataLoader(TensorDataset(torch.randn(8, 3)), 8 // ranks))
    return module.state_dict()


def copies_stay_synchronised():
    layer, x = (
        convert_sync_batchnorm(nn.BatchNorm1d(1, momentum=1)),
        torch.full((1, 1), dist.get_rank() * 1.0),
    )
    layer(x)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    for each in copies:
        each(x + 10)
    return [each.running_mean.item() for each in (layer, *copies)]


def everything(trials):
    with as_on_cuda():
        fused = run_trials(trials)
    return {
        "fused": fused,
        "trials": run_trials(trials),
        "messages": [messages(True), messages(False)],
        "delays": rows_survive_random_delays(),
        "stock": under_stock_ddp(),
        "copies": copies_stay_synchronised(),
    }


def _complaint(exchange, length=2):
    try:
        exchange.gather(torch.zeros(length))
    except (OSError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "none"


def lose_the_peer():
    """Rank 1 strays, then stalls, then closes its end while a child of it lives on."""
    rank = dist.get_rank()
    strays, stalls = (
        Exchange(new_subgroup(None)),
        Exchange(new_subgroup(None), timedelta(seconds=0.3)),
    )
    leaves = Exchange(new_subgroup(None), timedelta(seconds=20))
    complaints = [_complaint(strays, 2 + rank)]
    if rank == 0:
        complaints += [_complaint(stalls), _complaint(leaves)]
        dist.barrier()
    else:
        child = os.fork()
        if not child:
            time.sleep(60)
            os._exit(0)
        leaves.board.peers[0].close()  # as the kernel does for a process that dies
        dist.barrier()
        os.kill(child, 9)
    return complaints
