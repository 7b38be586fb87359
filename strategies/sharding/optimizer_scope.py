"""Finds how much of the model an optimizer reads to update one value, by trying it.

Sharding gives a rank's optimizer only some tensors, or only some rows of each. Whether that changes
the result cannot be told from its class, so a small one of its kind is run whole and in parts.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.options import ShardMode
from shoal.strategies.step.seeds import preserve_rng_state

Scope = Literal["value", "tensor", "model"]
Build = Callable[[list[nn.Parameter]], Optimizer]

_STEPS, _SIZE = 4, 64
_TOLERANCE = 1e-3  # of an update


def builder_like(optimizer: Optimizer, group: dict[str, Any]) -> Build:
    """Makes optimizers of the same class and with a group's settings, for other parameters."""
    kind, settings = type(optimizer), {**optimizer.defaults, **group}
    taken = inspect.signature(kind).parameters
    options = {key: value for key, value in optimizer.defaults.items() if key in taken}
    settings = {key: value for key, value in settings.items() if key != "param_names"}
    if isinstance(rate := settings.get("lr"), float | Tensor):  # a warm-up may have made it 0
        settings["lr"] = max(float(rate), 0.01)
    return lambda parameters: kind([settings | {"params": parameters}], **options)


def _updates(build: Build, parts: Sequence[Tensor]) -> Tensor:
    """Each part has a weight's start and targets. Returns the weights' changes, joined."""
    parameters = [nn.Parameter(part[0].clone()) for part in parts]
    optimizer = build(parameters)
    for step in range(1, _STEPS + 1):

        def closure(step: int = step) -> Any:
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.grad = parameter.detach() - part[step]
            return sum(
                (p.detach() - t[step]).square().sum() / 2
                for p, t in zip(parameters, parts, strict=True)
            )

        closure()
        optimizer.step(closure)
    return torch.cat([p.detach() - part[0] for p, part in zip(parameters, parts, strict=True)])


def scope_of(build: Build, device: torch.device) -> Scope | None:
    """Returns None if such an optimizer cannot be tried on plain matrices, or is random."""
    draws = torch.randn(_STEPS + 1, 4 * _SIZE, _SIZE, generator=torch.Generator().manual_seed(0))
    scales = torch.tensor([0.01, 0.1, 3, 30]).repeat_interleave(_SIZE)[:, None]
    values = (draws * scales).to(device, torch.float32)
    try:
        with preserve_rng_state(device), warnings.catch_warnings(action="ignore"):
            together, again = (_updates(build, values.chunk(2, 1)) for _ in range(2))
            tensors = torch.cat([_updates(build, [part]) for part in values.chunk(2, 1)])
            rows = _updates(build, values.chunk(4, 1))
    except Exception:
        return None

    def agrees(other: Tensor) -> bool:
        pairs = zip(together.chunk(4), other.chunk(4), strict=True)
        return all((a - b).norm() <= _TOLERANCE * a.norm() for a, b in pairs)

    if not agrees(again):
        return None
    return "model" if not agrees(tensors) else "value" if agrees(rows) else "tensor"


def allows(scope: Scope | None, shard: ShardMode) -> bool:
    return shard == "none" or scope == "value" or (scope, shard) == ("tensor", "optimizer")


def check_scope(optimizer: Optimizer, shard: ShardMode, device: torch.device) -> None:
    """Refuses an optimizer whose result `shard` would change."""
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        if allows(scope := scope_of(builder_like(optimizer, group), device), shard):
            continue
        if scope is None:
            needs = "other values" if shard == "all" else "other parameters"
            text = (
                f"Shoal cannot try {name} by itself. If its update of a weight reads {needs}, as "
                f"through a norm, shard={shard} may change the result. shoal verify shows that."
            )
            return warnings.warn(text, ShoalWarning, stacklevel=1)
        needs, fix = (
            ("whole tensors", "optimizer") if scope == "tensor" else ("all weights", "none")
        )
        raise ShoalError(
            f"{name} needs {needs} for its update, and under shard={shard} a rank has only a part."
            f"\nTry strategy.shard={fix}, or an optimizer such as AdamW."
        )
