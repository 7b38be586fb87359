"""Models, tasks and data as users write them, for the command line to name."""

import gc
import os
import resource
import signal
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from shoal.models import TransformerLM
from shoal.trainer.checkpoints import tensor_store


class Faulty(nn.Linear):
    def __init__(self, fault):
        super().__init__(4, 1)
        self.fault = fault
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 5 and self.fault == "nan":
            x = x * torch.nan
        if self.calls == 5 and self.fault == "nan_gradient":
            x.register_hook(lambda grad: grad * torch.nan)
        if self.calls == 5 and (not dist.is_initialized() or dist.get_rank()):
            if self.fault == "raise":
                raise KeyError(f"broken on rank {dist.get_rank()}")
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            if self.fault == "greed":
                torch.empty(1 << 60, dtype=torch.uint8)
            if self.fault == "talk":
                warnings.warn("a [bold]warning", stacklevel=1)
        return super().forward(x)


def net(fault: str = "none"):
    print("building the net")
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), Faulty(fault))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, scale, x):
        return self.linear(x) * scale


def points():
    x = torch.randn(50, 3)
    return TensorDataset(x, x.sum(1, keepdim=True))


def records():
    return [{"x": x, "scale": torch.ones(1), "name": "text", "target": y} for x, y in points()]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points())


class Once(IterableDataset):
    def __init__(self):
        self.samples = iter(points())

    def __iter__(self):
        return self.samples


def flat_targets():
    return [(x, y[0]) for x, y in points()]


class Points(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.points = points()

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points, 7)


class Talker(L.Callback):
    def on_train_start(self, trainer, module):
        print("[red]hello[/red] :smile:")


def convnet(num_classes: int):
    def block(inputs):
        return nn.Conv2d(inputs, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes)
    return nn.Sequential(*block(3), *block(4), *head).to(memory_format=torch.channels_last)


class Noise(IterableDataset):
    def __iter__(self):
        return ((x := torch.randn(3), x.sum(0, keepdim=True)) for _ in range(40))


class AtStep(L.Callback):
    """Has something happen to the last rank in the course of a step."""

    reads_only_totals = True  # so that gradients are summed, and rounded, as without it

    def __init__(self, step: int, what: str = "stop"):
        self.step, self.what = step, what

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step + 1 != self.step or trainer.global_rank + 1 != trainer.world_size:
            return
        if self.what == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
        if self.what in ("fill_disk", "die_once"):  # once the save in the background has ended
            while not any(Path(trainer.default_root_dir).glob("checkpoints/step_*")):
                time.sleep(0.01)
        if self.what == "fill_disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        if self.what == "fill_disk_briefly":
            limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE)
            limit((0, resource.RLIM_INFINITY))
            threading.Timer(2, limit, [(resource.RLIM_INFINITY,) * 2]).start()
        if self.what == "die_once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)


class SlowDisk(L.Callback):
    """Holds up the writing of the first checkpoint until the step after it has ended."""

    def __init__(self, fails: bool = False):
        self.fails, self.has_stepped = fails, threading.Event()

    def on_train_start(self, trainer, module):
        write = tensor_store.write

        def held_up(*arguments):
            assert self.has_stepped.wait(30), "training has waited for the save"
            write(*arguments)

        tensor_store.write = held_up

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            self.has_stepped.set()
            assert not self.fails


def watched_lm(vocab_size: int, max_len: int, layers: int, dim: int):
    """Notes, whenever a layer runs, the bytes of all the parameters that its process has made."""

    class Watched(nn.LayerNorm):
        def forward(self, x):
            real = (it for it in gc.get_objects() if type(it) is nn.Parameter and not it.is_meta)
            with open("held.txt", "a") as file, torch._C.DisableTorchFunction():
                print(sum({torch._C._data_address(p): p.nbytes for p in real}.values()), file=file)
            return super().forward(x)

    model = TransformerLM(vocab_size, max_len, layers, dim)
    for part in model.modules():
        part.__class__ = Watched if type(part) is nn.LayerNorm else type(part)
    return model


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_functions():
    """Two layers that differ only in a function, and a BatchNorm."""
    doubling = Apply(torch.relu), Apply(lambda x: x.repeat(1, 2))
    return nn.Sequential(nn.Linear(3, 4), *doubling, nn.BatchNorm1d(8), nn.Linear(8, 1))


def with_paths(drop_path=None, skip_path=0.1, table_path=None):
    """Arguments with no types, of which only the last names a file."""
    return net()


class Wide(nn.Module):
    """No sequence, and nearly all of its memory is activations."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, scale, x):
        return self.linear(x).repeat(1, 1 << 16).tanh().mean(1, keepdim=True) * scale


def collated_subset():
    whole = points()
    whole.collate_fn = lambda samples: f"{len(samples)} samples"
    return torch.utils.data.Subset(whole, range(10))


def depthwise():
    convolutions = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 6, 3, 2, 1, groups=6)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(24, 2))


class NoGradient(nn.Linear):
    """Its loss is finite, and its gradient never is."""

    def __init__(self):
        super().__init__(3, 1)

    def forward(self, x):
        return super().forward(x) + (0 * self.bias).sqrt()


def dense_targets():
    x = torch.randn(8, 16384, 3)
    return TensorDataset(x, x.sum(-1, keepdim=True))
