"""A bucket: sharded weights of one type, which one collective gathers and one reduces.

rank 0   a a a b b c        Each weight's rows are dealt out in equal, padded runs,
rank 1   a a a b b c        and a rank's runs of all the weights travel as one row.
rank 2   a . . b . c        Every rank has the scalar c.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies.parallel.sharding import collectives
from shoal.strategies.parallel.sharding.dtensors import local


@dataclass(eq=False)
class Weight:
    """One parameter in its two forms. `places` are the modules that have it, with its key."""

    name: str
    shard: Any  # a `DTensor`: the modules have it between steps, the optimizer between updates
    whole: nn.Parameter  # what they have in a step; it has values only while it is gathered
    strides: tuple[int, ...]  # of those values
    places: list[tuple[nn.Module, str]]
    summed: Tensor | None = None  # this rank's rows of the gradient, over this batch's passes

    def __post_init__(self) -> None:
        self.shape = shape = self.shard.shape
        rows = math.ceil(shape[0] / dist.get_world_size()) if shape else 1
        self.width = rows * math.prod(shape[1:])  # of a rank's run

    def unpack(self, runs: Tensor, copy: bool) -> Tensor:
        """The whole tensor, at the start of a storage of its own."""
        flat = runs.clone(memory_format=torch.contiguous_format) if copy else runs
        values = flat.view(-1)[: self.shape.numel()].view(self.shape)
        if values.stride() == self.strides:
            return values
        return values.new_empty_strided(self.shape, self.strides).copy_(values)

    def take_gradient(self) -> Tensor:
        """Takes the whole gradient, or zeros, as a run for each rank."""
        (grad, self.whole.grad), ranks = (self.whole.grad, None), dist.get_world_size()
        if grad is None:
            return local(self.shard).new_zeros(ranks, self.width)
        flat = grad.to_dense().reshape(-1)
        if not self.shape:
            return flat.expand(ranks, 1)
        padding = ranks * self.width - len(flat)
        return (F.pad(flat, (0, padding)) if padding else flat).view(ranks, self.width)


@dataclass(eq=False)
class Bucket:
    """Every rank must start the same collectives in the same order, without grad mode."""

    weights: list[Weight]
    siblings: set["Bucket"] = field(default_factory=set)  # that one block needs with it

    def trained(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.whole.requires_grad]

    def start_gather(self) -> Callable[[], list[Tensor]]:
        """Returns a function that waits for the whole weights."""
        shards, widths = [local(w.shard) for w in self.weights], [w.width for w in self.weights]
        rows = shards[0].new_empty(dist.get_world_size(), sum(widths))
        for run, shard in zip(rows[dist.get_rank()].split(widths), shards, strict=True):
            run[: shard.numel()].copy_(shard.reshape(-1))
        wait = collectives.all_gather(rows)

        def finish() -> list[Tensor]:
            pairs = zip(self.weights, wait().split(widths, 1), strict=True)
            return [weight.unpack(runs, copy=len(widths) > 1) for weight, runs in pairs]

        return finish

    def start_reduce(self) -> Callable[[], None]:
        """Frees the whole gradients. Returns a function that waits, and adds to each `summed`."""
        if not (trained := self.trained()):
            return lambda: None
        runs = [weight.take_gradient() for weight in trained]
        runs = [torch.cat(runs, 1) if runs[1:] else runs[0].contiguous()]
        wait = collectives.reduce_scatter(runs[0])

        def finish() -> None:
            for weight, run in zip(trained, wait().split([w.width for w in trained]), strict=True):
                shard = local(weight.shard)
                rows = run[: shard.numel()].view(shard.shape)
                weight.summed = rows if weight.summed is None else weight.summed.add_(rows)

        return finish
