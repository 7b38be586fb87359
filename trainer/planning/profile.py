"""Profiles a model one layer at a time, to give its costs at any micro-batch size."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from shoal.strategies.compat import foreach_div_
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.profiling.balance import Cost
from shoal.strategies.profiling.layer_timing import LayerProfiler, TracedLayer, median_costs
from shoal.strategies.profiling.link import clock
from shoal.strategies.profiling.memory_tracker import MemoryTracker
from shoal.strategies.profiling.trace import Trace
from shoal.strategies.runtime.weight_grads import is_linear
from shoal.trainer.planning.footprints import Footprint, footprint

TIMED_MODES = ("never", "always", "selective")  # of activation checkpointing
_MAX_ROUNDS = 15
_CACHE_BYTES = 24 << 20
_MIN_SLOPE = 0.9  # extrapolated times change at least this fast, where 1 is proportional
_OPTIMIZER_ROUNDS = 3
_SAMPLE_VALUES, _OPTIMIZER_TENSORS = 1 << 21, 32


class Weights(NamedTuple):
    """The size of a group of parameters and buffers that the same layers hold."""

    size: int = 0  # bytes
    trained: int = 0  # bytes that require gradients
    tensors: int = 0  # how many tensors require gradients
    parameters: int = 0  # bytes that are not buffers
    gathered: int = 0  # the bytes in which `shard=all` gathers those

    def plus(self, other: "Weights") -> "Weights":
        return Weights._make(map(sum, zip(self, other, strict=True)))


class Optimizer(NamedTuple):
    """The optimizer's cost in memory and in time."""

    state: float = 2.0  # bytes of state per byte of parameters
    scratch: float = 0.0  # temporary bytes during a step, likewise
    byte_s: float = 0.0  # seconds per byte of parameters
    tensor_s: float = 0.0  # seconds per parameter tensor


def _interpolate(table: dict[int, Any], samples: float) -> Any:
    """Interpolates or extrapolates from the two nearest sizes, or from zero and the only one."""
    sizes = sorted(table)
    if len(sizes) == 1:
        return np.array(table[sizes[0]]) * samples / sizes[0]
    high = next((size for size in sizes[1:] if size >= samples), sizes[-1])
    low = sizes[sizes.index(high) - 1]
    share = (samples - low) / (high - low)
    return np.array(table[low]) * (1 - share) + np.array(table[high]) * share


@dataclass
class Profile:
    """The measured time and memory of a model's layers, and of its optimizer."""

    weights: dict[tuple[int, ...], Weights]  # by the layers that hold them
    tensors: list[tuple[tuple[int, ...], Weights]]  # the same for each parameter and buffer
    norms: list[int]  # BatchNorm layers within each layer
    sample_bytes: float
    optimizer: Optimizer
    # By micro-batch size. `times` lists the layers once for each of `TIMED_MODES`.
    times: dict[int, list[Cost]] = field(default_factory=dict)
    sizes: dict[int, list[Footprint]] = field(default_factory=dict)
    fused_head: int = 0  # the bytes of its weight's gradient
    targets: float = 0.0  # per sample
    loading_s: float = 0.0  # to load a whole batch
    copy_s: float = 0.0  # to copy a byte on the device
    lookups: Collection[int] = ()  # the layers of embeddings, whose backward pass reads no weight
    tables: Sequence[int] = ()  # for each layer, the trained bytes of its embeddings
    linears: Sequence[int] = ()  # and of its linear layers' weights
    passes: int = 1  # how often a micro-batch goes forward, recomputation aside
    # For each layer, along the tensor and the context axis: the collectives of a forward pass, and
    # the bytes that a rank sends in them for each sample.
    exchanges: Sequence[Sequence[tuple[int, float]]] = ()

    def costs(self, samples: float, recomputed: float, is_selective: bool = False) -> list[Cost]:
        """Returns each layer's cost for a micro-batch of `samples`.

        `recomputed` is the fraction of the micro-batches that use activation checkpointing.
        """
        nearest = min(max(samples, min(self.times)), max(self.times))
        table, growth = _interpolate(self.times, nearest), samples / nearest
        # Outside the measured sizes the slope is bounded: a line through two noisy times is unsafe.
        line = _interpolate(self.times, samples)[:, :3].sum() / table[:, :3].sum()
        low, high = sorted((growth, 1 + _MIN_SLOPE * (growth - 1)))
        table[:, :3] *= min(max(line, low), high)
        table[:, 3] *= growth
        stored, *others = np.split(table, len(TIMED_MODES))
        checkpointed = np.maximum(others[is_selective], stored)
        return list(map(Cost._make, (stored + recomputed * (checkpointed - stored)).tolist()))

    def footprints(self, samples: int) -> list[Footprint]:
        return list(map(Footprint._make, _interpolate(self.sizes, samples).tolist()))


def _tensors(trace: Trace) -> list[tuple[tuple[int, ...], Weights]]:
    found, cast = [], {key for node in trace.plan.nodes for key in node.casts}
    for tensor, layers in trace.layers.holders(trace.module, trace.blocks).items():
        count = trace.meta_weights.numel(tensor)
        size, trains = count * trace.dtype_of(tensor).itemsize, tensor.requires_grad
        parameters = size * isinstance(tensor, nn.Parameter)
        is_cast = id(tensor) in cast and tensor.dim() > 1 and len(layers) == 1
        gathered = min(parameters, 2 * count) if is_cast else parameters
        own = Weights(size, size * trains, trains, parameters, gathered)
        found.append((tuple(sorted(layers)), own))
    return found


def _only_looks_up(block: nn.Module) -> bool:
    owners = (part for part in block.modules() if list(part.parameters(recurse=False)))
    return all(isinstance(part, nn.Embedding) for part in owners)


def _is_table(module: nn.Module) -> bool:
    return type(module) is nn.Embedding


def _trained_bytes(trace: Trace, is_kind: Callable[[nn.Module], bool]) -> list[int]:
    """For each layer, the size of the weights of its modules of that kind."""

    def size(part: nn.Module) -> int:
        weight = dict(part.named_parameters(recurse=False)).get("weight")
        if not is_kind(part) or weight is None or not weight.requires_grad:
            return 0
        return trace.meta_weights.numel(weight) * trace.dtype_of(weight).itemsize

    return [sum(map(size, block.modules())) for block in trace.called]


def _exchanges(axes: Axes, layer: TracedLayer) -> list[tuple[int, float]]:
    with axes.simulated():
        layer.run(layer.inputs())
    logs = axes.tensor.log, axes.context.log
    return [(len(log), sum(size for _, size in log)) for log in logs]


def _sample_values(trained: int, device: torch.device) -> int:
    """How many values to time. A GPU needs more, or starting its kernels is all that counts."""
    return min(1 + trained // 4, _SAMPLE_VALUES * (8 if device.type == "cuda" else 1))


def _copy_seconds(trained: int, device: torch.device) -> float:
    source = torch.ones(_sample_values(trained, device), dtype=torch.float32, device=device)
    marks = []
    for _ in range(2 + _OPTIMIZER_ROUNDS):
        source = source.clone()
        marks.append(clock(device))
    return float(np.median(np.diff(marks))) / source.nbytes


def _measure_optimizer(
    build: Callable[[list[nn.Parameter]], Any], trained: int, dtype: Any, device: torch.device
) -> Optimizer:
    """Measures the optimizer on dummy parameters.

    A few large tensors give the cost per byte, and many small ones the cost per tensor.
    """

    def attempt(count: int, rows: int) -> tuple[float, float, float]:
        tensors = [torch.ones(rows, 64, dtype=dtype, device=device) for _ in range(count)]
        parameters, size = list(map(nn.Parameter, tensors)), count * tensors[0].nbytes
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer, times = build(parameters), []
        with MemoryTracker() as tracker:
            optimizer.step(lambda: 0.0)
            state, scratch = tracker.level / size, (tracker.peak - tracker.level) / size
        for _ in range(_OPTIMIZER_ROUNDS):
            start = clock(device)
            foreach_div_([p.grad for p in parameters], 1.0)
            optimizer.step(lambda: 0.0)
            times.append(clock(device) - start)
        return state, scratch, statistics.median(times) / size

    with contextlib.suppress(Exception):  # it needs sparse gradients, say
        state, scratch, byte_s = attempt(8, max(8, _sample_values(trained, device) // 512))
        small = attempt(_OPTIMIZER_TENSORS, 1)[2] * 64 * (dtype or torch.float32).itemsize
        return Optimizer(state, scratch, byte_s, small)
    return Optimizer()


def _sizes_to_profile(wanted: Sequence[int]) -> list[int]:
    """Picks the sizes to profile, from the least to the greatest, each about double the last."""
    sizes = [min(wanted)]
    for size in sorted(wanted):
        if size >= 2 * sizes[-1] or size == max(wanted) != sizes[-1]:
            sizes.append(size)
    return sizes


def measure_model(
    trace: Trace,
    wanted: Sequence[int],
    build_optimizer: Callable[[list[nn.Parameter]], Any],
    limit: int,
    seconds: float,
    modes: Sequence[str],
    gather: Callable[[Any], list[Any]],
) -> Profile:
    """Profiles the `wanted` micro-batch sizes, within `limit` bytes and about `seconds`.

    `modes` are those of `TIMED_MODES` to time. The first stands for any other. `gather`
    collects a value from every rank that is profiling.
    """
    to_profile = _sizes_to_profile(wanted)
    profiler_for = partial(LayerProfiler, trace)
    measure = partial(footprint, is_selective="selective" in modes)
    dtype, device = trace.meta_weights.dtype, trace.device
    tensors, weights = _tensors(trace), dict[tuple[int, ...], Weights]()
    for layers, own in tensors:
        weights[layers] = own.plus(weights.get(layers, Weights()))
    trained = sum(group.trained for group in weights.values())
    profile = Profile(
        weights,
        tensors,
        [sum(norm.training for norm in batch_norms_in(block)) for block in trace.called],
        trace.sample_bytes,
        _measure_optimizer(build_optimizer, trained, dtype, device),
    )
    deadline, took = time.perf_counter() + seconds, 0.0
    profile.sizes[to_profile[0]] = profiler_for(to_profile[0]).map_layers(measure)
    profile.copy_s, profile.passes = _copy_seconds(trained, device), trace.passes
    profile.lookups = {i for i, block in enumerate(trace.called) if _only_looks_up(block)}
    profile.tables, profile.linears = (
        _trained_bytes(trace, is_kind) for is_kind in (_is_table, is_linear)
    )
    for weight in (node.inputs[2] for node in trace.plan.nodes if node.unfused):
        count = (
            math.prod(weight.spec.shape)
            if weight.weight is None
            else trace.meta_weights.numel(weight.weight)
        )
        profile.fused_head = count * weight.spec.dtype.itemsize * weight.requires_grad
    profile.targets = trace.targets
    if trace.axes is not None:
        profile.exchanges = profiler_for(1).map_layers(partial(_exchanges, trace.axes))
    # Rewritten before each timing, to evict a layer's weights from the CPU's caches, as the other
    # layers do in training.
    cache_flush = torch.zeros(min(_CACHE_BYTES, 16 * trained) // 4 * (device.type == "cpu"))

    def time_round(size: int) -> list[Cost]:
        """Times every layer once, and returns the slowest rank's costs: a step waits for it."""
        own = profiler_for(size).time_round(modes, cache_flush.neg_)
        return list(max(gather(own), key=lambda costs: sum(cost.seconds for cost in costs)))

    rounds: list[list[Cost]] = [[]]
    sizes: list[int] = []
    for size in to_profile:
        need = max(max(each) for each in profile.footprints(size))
        need += 2 * max((group.size for group in weights.values()), default=0)
        if sizes and (need > limit or (sizes[1:] and took * size / sizes[-1] > seconds / 4)):
            break
        start = time.perf_counter()
        rounds[0] += time_round(size)
        took = max(gather(time.perf_counter() - start))
        sizes.append(size)
    if sizes[1:]:
        profile.sizes[sizes[-1]] = profiler_for(sizes[-1]).map_layers(measure)
    # The sizes take turns, so that drift in the machine's speed favours none of them.
    while len(rounds) < _MAX_ROUNDS and all(gather(time.perf_counter() < deadline)):
        rounds.append([cost for size in sizes for cost in time_round(size)])
    costs = iter(median_costs(rounds))
    for size in sizes:
        timed = {mode: list(itertools.islice(costs, len(trace.layers))) for mode in modes}
        profile.times[size] = [cost for m in TIMED_MODES for cost in timed.get(m, timed[modes[0]])]
    return profile
