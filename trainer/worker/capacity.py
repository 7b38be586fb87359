"""Refuses a job whose weights alone cannot fit, before any of them is made."""

import math
import resource
from dataclasses import replace

import psutil
import torch
from torch import nn

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.schema import Config
from shoal.trainer.config.units import size
from shoal.trainer.protocol.run_spec import MemoryHints, Placement, RunSpec
from shoal.trainer.system.hardware import free_memory, usable_memory
from shoal.trainer.tuning.narrow_base import narrow_dtypes
from shoal.trainer.worker import builders, module_checks

_BYTES = {"64-true": 8, "bf16-true": 2}  # of a weight, where the precision sets its type


def _optimizer_copies(config: Config) -> int:
    """How many tensors of a weight's size the optimizer keeps, found by a step on a small one."""
    weight = nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.ones_like(weight)
    optimizer = builders.build_optimizer(config, [weight])
    try:
        optimizer.step()
    except Exception:  # it wants a closure, or sparse gradients
        return 0
    return sum(getattr(t, "shape", None) == weight.shape for t in optimizer.state[weight].values())


def _least_bytes(spec: RunSpec, model: nn.Module, shard: str = "none", replicas: int = 1) -> int:
    """Of one replica of the model, with its gradients and its optimizer's state."""
    config, copies = spec.config, 0.0
    replicas = min(
        replicas, (config.strategy.shard_group_size or replicas) * config.strategy.context_parallel
    )
    if spec.trains:
        state = 0 if module_checks.has_own_optimizer(model) else _optimizer_copies(config)
        copies = 1 + state / (replicas if shard == "optimizer" else 1)
    width = _BYTES.get(config.trainer.precision)
    narrow = narrow_dtypes(model, config.trainer.precision)
    sizes = (
        p.numel() * (width or narrow.get(p, p.dtype).itemsize) * (1 + copies * p.requires_grad)
        for p in model.parameters()
    )
    return int(sum(sizes) / (replicas if shard == "all" else 1))


def _held_bytes(spec: RunSpec, model: nn.Module) -> int:
    """The same of one rank, if the stages are equal and tensor parallelism splits every weight."""
    settings, ranks = spec.config.strategy, spec.placement.ranks
    parts = min(ranks, (spec.layout.ranks if spec.layout else 1) * settings.tensor_parallel)
    return _least_bytes(spec, model, settings.shard, ranks // parts) // parts


def _gpu_bytes(placement: Placement) -> int:
    return max(torch.cuda.get_device_properties(i).total_memory for i in placement.devices)


def with_figures(hints: MemoryHints, spec: RunSpec, model: nn.Module) -> MemoryHints:
    if not (placement := spec.placement).devices:
        return hints
    room = free_memory() // placement.local_ranks
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room = min(room, max(0, limit - psutil.Process().memory_info().vms))
    room = _gpu_bytes(placement) if placement.accelerator == "cuda" else room
    return replace(hints, held=_held_bytes(spec, model), room=room)


def check_memory(spec: RunSpec, model: nn.Module) -> None:
    placement = spec.placement
    whole, on_cuda = _least_bytes(spec, model), placement.accelerator == "cuda"
    sharing, noun = (1, "GPU") if on_cuda else (placement.local_ranks, "machine")
    if not placement.devices:
        return
    room = _gpu_bytes(placement) if on_cuda else usable_memory()
    if (need := _held_bytes(spec, model) * sharing) <= room:
        return
    held = "weights, gradients and optimizer state" if spec.trains else "weights"
    devices = math.ceil(whole / room)
    fix = f"It takes strategy=fsdp or pipe over at least {plural(devices, noun)} like this one"
    if devices <= (placement.ranks if on_cuda else placement.machines):
        fix = f"Try strategy=fsdp, or strategy=pipe strategy.stages={placement.ranks}"
        fix += ", which hold the model once"
    width = _BYTES.get(spec.config.trainer.precision, 4)
    halves = "; or try trainer.precision=bf16-true" if need * 2 / width <= room else ""
    raise ShoalError(
        f"{spec.model_name} has {plural(spec.parameters, 'parameter')}. Its {held} need at least "
        f"{size(need)} on a {noun} that has {size(room)}, before any activations.\n"
        f"{fix}{halves}. Or choose a smaller model."
    )
