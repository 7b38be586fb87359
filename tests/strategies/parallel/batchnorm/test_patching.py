"""Patched layers within blocks that `torch.compile` wraps."""

import copy

import torch
from batchnorm_jobs import NormAct
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from shoal.strategies import convert_sync_batchnorm
from shoal.strategies.parallel.batchnorm.exchange import Exchange
from shoal.strategies.parallel.batchnorm.patching import (
    batch_norms_in,
    local_kernel,
    patch_batch_norms,
)
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.plain, self.subclass = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), NormAct(3)

    def forward(self, x):
        return x + self.subclass(self.plain(self.conv(x)).tanh())


def step(model, blocks, kernel, chunks, seed):
    """The first micro-batch is recomputed in its backward pass."""
    pool = PendingUpdates() if chunks > 1 else None
    data = torch.randn(chunks, 4, 3, 2, 2, generator=torch.Generator().manual_seed(seed))
    with patch_batch_norms(batch_norms_in(model), kernel, pool):
        for index, part in enumerate(data):
            if pool:
                pool.begin_call(0)
            x = part.double().requires_grad_()
            for block in blocks:
                x = block(x) if index else checkpoint(block, x, use_reentrant=False)
            x.square().sum().backward()
    if pool:
        pool.finish()


def test_compiled_blocks_train_alike_and_are_not_compiled_again():
    torch.compiler.reset()
    exchange = object.__new__(Exchange)
    exchange.size = 1
    eager = nn.Sequential(Block(), Block()).double()
    model = copy.deepcopy(eager)
    compiled = [torch.compile(block, backend="aot_eager") for block in model]
    for each in (eager, compiled):  # a graph of the unpatched layers must not serve the patched
        each[0](torch.arange(48.0).view(4, 3, 2, 2).double().requires_grad_())
    graphs = counters["stats"]["unique_graphs"]
    ways = [(local_kernel, 3), (SyncKernel(exchange), 3), (SyncKernel(exchange), 1)]
    for seed, way in enumerate(ways * 2):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            step(model, compiled, *way, seed)
        step(eager, eager, *way, seed)
    assert counters["stats"]["unique_graphs"] > graphs
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))


def test_a_converted_layer_in_eval_mode_stays_in_the_graph():
    torch.compiler.reset()
    block, x = convert_sync_batchnorm(Block()).eval(), torch.randn(4, 3, 2, 2)
    torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), block(x))
