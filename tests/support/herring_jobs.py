"""Jobs for the Herring all-reduce, each a function that every rank runs."""

import copy
import gc
import itertools
import random
import threading
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from cases import train_all
from stock_trainer_jobs import refusal
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shoal.strategies import Herring, herring_hook

SIZES = (1, 2, 3, 5, 97, 0, 1000, 4099)
SERVERS = ("per_machine", "per_device")
LANES = (3, 0)  # 0 is the order of messages that NCCL gets


def device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def buckets(dtype=torch.float64):
    generator = torch.Generator().manual_seed(dist.get_rank())
    values = (torch.randn(n, generator=generator, dtype=dtype) + torch.arange(n) % 7 for n in SIZES)
    return [(each * (1 + dist.get_rank())).to(device()) for each in values]


def reduced(herring, dtype=torch.float64):
    """All the buckets at once, while each rank dawdles in its own way."""
    dice, futures, tensors = random.Random(dist.get_rank()), [], buckets(dtype)
    for tensor in tensors:
        time.sleep(dice.choice([0, 0, 0.002, 0.02]))
        futures.append(herring.all_reduce(tensor, last=tensor is tensors[-1]))
    return [future.wait().cpu() for future in futures]


def sums(layouts, kinds=SERVERS):
    results = {"expected": [(dist.all_reduce(each), each.cpu())[1] for each in buckets()]}
    for layout, servers, lanes in itertools.product(layouts, kinds, LANES):
        settings = {"servers": servers, "ranks_per_machine": layout, "lanes": lanes}
        for wire in (None, torch.bfloat16):
            herring = Herring(**settings, wire_dtype=wire, slice_bytes=1500)
            results[layout, servers, lanes, wire] = reduced(herring)
    return results


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(9, 64, sparse=dist.get_backend() == "gloo")
        self.layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))

    def forward(self, tokens):
        return self.layers(self.embed(tokens)).square().mean()


def gradients(herring):
    """Under a plain DistributedDataParallel, before and after it has rebuilt its buckets."""
    model, calls = DistributedDataParallel(Net().double().to(device()), bucket_cap_mb=0.05), []

    def counted(state, bucket):
        calls.append(bucket.index())
        return herring_hook(state, bucket)

    if herring is not None:
        model.register_comm_hook(herring, counted)
    for step in range(3):
        model.zero_grad()
        model(torch.tensor([step, dist.get_rank(), 8], device=device())).backward()
    return [p.grad.to_dense().cpu() for p in model.parameters()], calls


def memory_over_steps():
    model = DistributedDataParallel(nn.Linear(512, 512), bucket_cap_mb=0.5)
    herring = Herring(None, "per_device", 2, torch.bfloat16, slice_bytes=1 << 18)
    model.register_comm_hook(herring, herring_hook)
    marks = []
    for step in range(221):
        model(torch.ones(1, 512)).sum().backward()
        if step in (20, 220):
            dist.barrier()
            gc.collect()
            tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
            marks.append((psutil.Process().memory_info().rss, tensors, threading.active_count()))
    return marks


def without_a_peer():
    group = dist.new_group(timeout=timedelta(seconds=1))
    model = DistributedDataParallel(nn.Linear(2, 2), process_group=group)
    model.register_comm_hook(herring := Herring(group, ranks_per_machine=2), herring_hook)
    herring.connect()
    try:
        if dist.get_rank():
            model(torch.ones(2)).sum().backward()
    except RuntimeError as error:
        return str(error)
    finally:
        dist.barrier()


def with_servers(servers, layouts, cases=()):
    results = sums(layouts, [servers]) | {"ddp": gradients(None), "cases": train_all(cases)}
    for lanes in LANES:
        results[lanes] = gradients(Herring(None, servers, layouts[0], lanes=lanes))
    servers.close()
    return results


def on_four():
    found = Herring()
    found.connect()
    return {
        "found": found.machines,
        "copied": reduced(copy.deepcopy(found)),
        "ddp": gradients(None),
        **{lanes: gradients(Herring(ranks_per_machine=2, lanes=lanes)) for lanes in LANES},
        "memory": memory_over_steps(),
        "unlike": refusal(Herring(servers=SERVERS[dist.get_rank() % 2]).connect),
        "uneven": refusal(Herring(ranks_per_machine=3).connect),
        "alone": without_a_peer(),
    }
