"""Refuses a job whose weights alone cannot fit, before any of them is made."""

import math

import torch
from torch import nn

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.schema import Config
from shoal.trainer.config.units import size
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system.hardware import usable_memory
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


def _least_bytes(spec: RunSpec, model: nn.Module) -> int:
    """Of one copy of the model, with its gradients and its optimizer's state."""
    config, copies = spec.config, 0
    if spec.trains:
        copies = 1 + (0 if module_checks.has_own_optimizer(model) else _optimizer_copies(config))
    width = _BYTES.get(config.trainer.precision)
    return sum(
        p.numel() * (width or p.element_size()) * (1 + copies * p.requires_grad)
        for p in model.parameters()
    )


def check_memory(spec: RunSpec, model: nn.Module) -> None:
    placement, stages = spec.placement, spec.layout.ranks if spec.layout else 1
    whole, on_cuda = _least_bytes(spec, model), placement.accelerator == "cuda"
    sharing, noun = (1, "GPU") if on_cuda else (placement.local_ranks, "machine")
    if not placement.devices:
        return
    gpus = (torch.cuda.get_device_properties(index).total_memory for index in placement.devices)
    room = max(gpus) if on_cuda else usable_memory()
    if (need := whole * sharing // stages) <= room:
        return
    held = "weights, gradients and optimizer state" if spec.trains else "weights"
    devices = math.ceil(whole / room)
    fix = f"It takes strategy=pipe over at least {plural(devices, noun)} like this one"
    if devices <= (placement.ranks if on_cuda else placement.machines):
        fix = f"Try strategy=pipe strategy.stages={placement.ranks}, which holds the model once"
    width = _BYTES.get(spec.config.trainer.precision, 4)
    halves = "; or try trainer.precision=bf16-true" if need * 2 / width <= room else ""
    raise ShoalError(
        f"{spec.model_name} has {plural(spec.parameters, 'parameter')}. Its {held} need at least "
        f"{size(need)} on a {noun} that has {size(room)}, before any activations.\n"
        f"{fix}{halves}. Or choose a smaller model."
    )
