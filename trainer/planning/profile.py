"""What a model's layers cost at any size of chunk, from trials of one layer at a time."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shoal.strategies.batchnorm.patching import batch_norms_in
from shoal.strategies.compat import foreach_div_
from shoal.strategies.measuring.link import clock
from shoal.strategies.measuring.memory_tracker import MemoryTracker
from shoal.strategies.model.deferred_init import named_tensors
from shoal.strategies.pipeline.balance import Cost
from shoal.strategies.pipeline.layer_timing import LayerBench, typical
from shoal.strategies.step.batches import tensors_in
from shoal.trainer.planning.footprints import Footprint, footprint

_MOST_ROUNDS = 15
_CACHE_BYTES = 24 << 20
_LEAST_SLOPE = 0.9  # of a time's growth in proportion to the samples
_STEADY_ROUNDS = 3
_OPTIMIZER_VALUES, _OPTIMIZER_TENSORS = 1 << 21, 32


class Weights(NamedTuple):
    """The parameters and buffers that the same layers hold."""

    size: int  # bytes
    trained: int  # of those
    tensors: int  # that are trained


class Optimizer(NamedTuple):
    state: float = 2.0  # for each byte of the parameters
    scratch: float = 0.0  # the same, during a step
    byte_s: float = 0.0
    tensor_s: float = 0.0


def _along_line(table: dict[int, Any], samples: float) -> Any:
    """Through the two nearest sizes, or through zero if there is only one."""
    sizes = sorted(table)
    if len(sizes) == 1:
        return np.array(table[sizes[0]]) * samples / sizes[0]
    high = next((size for size in sizes[1:] if size >= samples), sizes[-1])
    low = sizes[sizes.index(high) - 1]
    share = (samples - low) / (high - low)
    return np.array(table[low]) * (1 - share) + np.array(table[high]) * share


@dataclass
class Profile:
    weights: dict[tuple[int, ...], Weights]  # by the layers that hold them
    norms: list[int]  # BatchNorm layers within each layer
    sample_bytes: float
    optimizer: Optimizer
    # By the samples in a chunk. The times list the layers twice: without recomputation, and with.
    times: dict[int, list[Cost]] = field(default_factory=dict)
    sizes: dict[int, list[Footprint]] = field(default_factory=dict)
    targets: float = 0.0  # in a sample
    loading_s: float = 0.0  # for a whole batch

    def costs(self, samples: float, recomputed: float) -> list[Cost]:
        """`recomputed` is the share of the chunks that are."""
        nearest = min(max(samples, min(self.times)), max(self.times))
        table, growth = _along_line(self.times, nearest), samples / nearest
        # Past the sizes that were tried, a line through two noisy times could lead anywhere.
        line = _along_line(self.times, samples)[:, :3].sum() / table[:, :3].sum()
        low, high = sorted((growth, 1 + _LEAST_SLOPE * (growth - 1)))
        table[:, :3] *= min(max(line, low), high)
        table[:, 3] *= growth
        kept, again = np.split(table, 2)
        again = np.maximum(again, kept)
        return list(map(Cost._make, (kept + recomputed * (again - kept)).tolist()))

    def footprints(self, samples: int) -> list[Footprint]:
        return list(map(Footprint._make, _along_line(self.sizes, samples).tolist()))


def _weights(bench: LayerBench, dtype: torch.dtype | None) -> dict[tuple[int, ...], Weights]:
    holders: dict[Tensor, list[int]] = defaultdict(list)
    for index, layer in enumerate(bench.layers):
        for _, tensor in named_tensors(layer):
            holders[tensor].append(index)
    groups: dict[tuple[int, ...], Weights] = {}
    for tensor, layers in holders.items():
        kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        size, trains = tensor.numel() * kind.itemsize, tensor.requires_grad
        old = groups.get(tuple(layers), Weights(0, 0, 0))
        groups[tuple(layers)] = Weights(
            old.size + size, old.trained + size * trains, old.tensors + trains
        )
    return groups


def _try_optimizer(
    build: Callable[[list[nn.Parameter]], Any], trained: int, dtype: Any, device: torch.device
) -> Optimizer:
    """On stand-ins: a few large tensors for the cost of a byte, and small ones for the rest."""

    def attempt(count: int, rows: int) -> tuple[float, float, float]:
        tensors = [torch.ones(rows, 64, dtype=dtype, device=device) for _ in range(count)]
        parameters, size = list(map(nn.Parameter, tensors)), count * tensors[0].nbytes
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer, times = build(parameters), []
        with MemoryTracker() as tracker:
            optimizer.step()
            state, scratch = tracker.level / size, (tracker.peak - tracker.level) / size
        for _ in range(_STEADY_ROUNDS):
            start = clock(device)
            foreach_div_([p.grad for p in parameters], 1.0)
            optimizer.step()
            times.append(clock(device) - start)
        return state, scratch, statistics.median(times) / size

    with contextlib.suppress(RuntimeError, ValueError):  # it needs sparse gradients, say
        state, scratch, byte_s = attempt(8, max(8, min(trained // 4, _OPTIMIZER_VALUES) // 512))
        small = attempt(_OPTIMIZER_TENSORS, 1)[2] * 64 * (dtype or torch.float32).itemsize
        return Optimizer(state, scratch, byte_s, small)
    return Optimizer()


def _ladder(wanted: Sequence[int]) -> list[int]:
    """Some of the sizes, from the least to the greatest, each about twice the one before."""
    sizes = [min(wanted)]
    for size in sorted(wanted):
        if size >= 2 * sizes[-1] or size == max(wanted) != sizes[-1]:
            sizes.append(size)
    return sizes


def measure_model(
    bench_for: Callable[[int], LayerBench],
    wanted: Sequence[int],
    build_optimizer: Callable[[list[nn.Parameter]], Any],
    limit: int,
    seconds: float,
    modes: Sequence[bool],
    gather: Callable[[Any], list[Any]],
) -> Profile:
    """Tries the `wanted` sizes of chunk, as far as `limit` bytes and about `seconds` allow.

    `modes` are those that the choices need: without recomputation, with it, or both. `gather`
    gives a value as each rank that is measuring has it.
    """
    ladder = _ladder(wanted)
    bench = bench_for(ladder[0])
    dtype = {"64-true": torch.float64, "bf16-true": torch.bfloat16}.get(bench.precision.precision)
    weights, chunk = _weights(bench, dtype), bench.chunk
    trained = sum(group.trained for group in weights.values())
    profile = Profile(
        weights,
        [len([norm for norm in batch_norms_in(layer) if norm.training]) for layer in bench.layers],
        sum(tensor.nbytes for tensor in tensors_in((chunk.input, chunk.target))) / chunk.samples,
        _try_optimizer(build_optimizer, trained, dtype, bench.device),
    )
    deadline, took = time.perf_counter() + seconds, 0.0
    profile.sizes[ladder[0]] = bench.each(footprint)
    profile.targets = float(bench.objective.sums.loss.targets) / chunk.samples
    # In a run, the other layers push a layer's weights out of the caches between two of its calls.
    stale = torch.zeros(min(_CACHE_BYTES, 16 * trained) // 4 * (bench.device.type == "cpu"))

    def time_round(size: int) -> list[Cost]:
        """As the slowest rank had it, since a step waits for that one."""
        own = bench_for(size).time_round(modes, stale.neg_)
        return list(max(gather(own), key=lambda costs: sum(cost.seconds for cost in costs)))

    rounds: list[list[Cost]] = [[]]
    sizes: list[int] = []
    for size in ladder:
        need = max(max(each) for each in profile.footprints(size))
        need += 2 * max((group.size for group in weights.values()), default=0)
        if sizes and (need > limit or (sizes[1:] and took * size / sizes[-1] > seconds / 4)):
            break
        start = time.perf_counter()
        rounds[0] += time_round(size)
        took = max(gather(time.perf_counter() - start))
        sizes.append(size)
    if sizes[1:]:
        profile.sizes[sizes[-1]] = bench_for(sizes[-1]).each(footprint)
    # The sizes take turns, so that a machine that drifts favours none of them.
    while len(rounds) < _MOST_ROUNDS and all(gather(time.perf_counter() < deadline)):
        rounds.append([cost for size in sizes for cost in time_round(size)])
    costs, count = typical(rounds), len(bench.layers) * len(modes)
    for i, size in enumerate(sizes):
        profile.times[size] = costs[i * count : (i + 1) * count] * (2 // len(modes))
    return profile
