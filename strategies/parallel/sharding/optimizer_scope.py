"""Finds what sharding an optimizer allows, by trying it.

Sharding gives a rank's optimizer only some tensors, or only some rows of each. Whether that changes
the result cannot be told from its class, so a small one of its kind is run whole and in parts.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.strategies.containers import walk
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.options import ShardMode
from shoal.strategies.seeds import preserve_rng_state

Build = Callable[[list[nn.Parameter]], Optimizer]

_STEPS = 4
_SIZE = 128  # from which some optimizers factor a matrix's state
_TOLERANCE = 1e-3  # of an update
_OF_NO_EFFECT = ("params", "param_names", "lr", "initial_lr", "max_lr", "min_lr")  # on the finding


def builder_like(optimizer: Optimizer, group: dict[str, Any]) -> Build:
    """Makes optimizers of the same class and with a group's settings, for other parameters."""

    def build(parameters: list[nn.Parameter]) -> Optimizer:
        kept = {name.lstrip("_"): value for name, value in vars(optimizer).items()}
        known, kind = kept | optimizer.defaults, type(optimizer)
        taken = list(inspect.signature(kind).parameters.values())[1:]
        named = (p.name for p in taken if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        options = {name: known[name] for name in named}  # it fails on one that is not kept
        settings = {key: value for key, value in group.items() if key != "param_names"}
        return kind([settings | {"params": parameters}], **options)

    return build


def is_shardable_state(value: Any, shape: torch.Size) -> bool:
    """Whether an entry of an optimizer's state is of the weight's shape, or one number."""
    if isinstance(value, Tensor) and value.shape == shape:
        return True
    return all(item.numel() == 1 for _, item in walk(value) if isinstance(item, Tensor))


def _pull(parameters: Sequence[Tensor], targets: Sequence[Tensor]) -> Any:
    gaps = [p.detach() - target for p, target in zip(parameters, targets, strict=True)]
    for parameter, gap in zip(parameters, gaps, strict=True):
        parameter.grad = gap
    return sum(gap.square().sum() / 2 for gap in gaps)


def _try(build: Build, parts: Sequence[Tensor]) -> tuple[Tensor, Optimizer]:
    """Each part has a weight's start and its targets. Returns the weights' changes, joined."""
    parameters = [nn.Parameter(part[0].clone()) for part in parts]
    optimizer = build(parameters)
    for group in optimizer.param_groups:
        # A warm-up may have made it 0, and at 1 LBFGS solves the trial exactly in any split.
        if isinstance(group.get("lr"), float | int | Tensor):
            group["lr"] = 0.01
    getattr(optimizer, "train", lambda: None)()
    for step in range(1, _STEPS + 1):
        (closure := partial(_pull, parameters, [part[step] for part in parts]))()
        optimizer.step(closure)
    changes = [p.detach() - part[0] for p, part in zip(parameters, parts, strict=True)]
    return torch.cat(changes), optimizer


def obstacles(build: Build, device: torch.device) -> dict[str, str] | None:
    """Why such an optimizer rules out each kind of sharding that it does.

    Returns None if it cannot be tried on plain matrices, or is random.
    """
    draws = torch.randn(_STEPS + 1, 4 * _SIZE, _SIZE, generator=torch.Generator().manual_seed(0))
    scales = torch.tensor([0.01, 0.1, 3, 30]).repeat_interleave(_SIZE)[:, None]
    values = (draws * scales).to(device, torch.float32)
    try:
        with preserve_rng_state(device), warnings.catch_warnings(action="ignore"):
            (together, optimizer), (again, _) = (_try(build, values.chunk(2, 1)) for _ in range(2))
            tensors = torch.cat([_try(build, [part])[0] for part in values.chunk(2, 1)])
            rows, _ = _try(build, values.chunk(4, 1))
    except Exception:
        return None

    def agrees(other: Tensor) -> bool:
        pairs = zip(together.chunk(4), other.chunk(4), strict=True)
        return all((a - b).norm() <= _TOLERANCE * a.norm() for a, b in pairs)

    if not agrees(again):
        return None
    name, found = type(optimizer).__name__, {}
    if not agrees(tensors):
        return dict.fromkeys(("optimizer", "all"), f"{name} needs all the weights for its update")
    entries = ((value, p.shape) for p, state in optimizer.state.items() for value in state.values())
    if not agrees(rows) or not all(is_shardable_state(*entry) for entry in entries):
        found["all"] = f"{name} needs whole tensors for its update"
    if callable(getattr(optimizer, "eval", None)):  # as the schedule-free ones do
        found["optimizer"] = f"{name}.eval needs the state of every weight"
    return found


def refusal(found: dict[str, str], shard: str, tensor_parallel: int = 1) -> ShoalError:
    if tensor_parallel > 1:
        return ShoalError(
            f"{found[shard]}, and under tensor_parallel={tensor_parallel} a rank has only a part."
            "\nTry strategy.tensor_parallel=1, or an optimizer such as AdamW."
        )
    other = next(mode for mode in ("optimizer", "all", "none") if mode not in found)
    return ShoalError(
        f"{found[shard]}, and under shard={shard} a rank has only a part.\n"
        f"Try strategy.shard={other}, or an optimizer such as AdamW."
    )


def check_optimizer(
    optimizer: Optimizer, shard: ShardMode, device: torch.device, tensor_parallel: int = 1
) -> None:
    """Refuses an optimizer whose result `shard` would change. `tensor_parallel` is like "all"."""
    setting = f"tensor_parallel={tensor_parallel}" if tensor_parallel > 1 else f"shard={shard}"
    groups = {
        repr({key: value for key, value in group.items() if key not in _OF_NO_EFFECT}): group
        for group in optimizer.param_groups
    }
    for group in groups.values():
        if (found := obstacles(builder_like(optimizer, group), device)) is None:
            needs = "other values" if shard == "all" else "other parameters"
            text = (
                f"Shoal cannot try {type(optimizer).__name__} by itself. If its update of a weight "
                f"reads {needs}, as through a norm, {setting} may change the result. "
                "shoal verify shows that."
            )
            return warnings.warn(text, ShoalWarning, stacklevel=1)
        if shard in found:
            raise refusal(found, shard, tensor_parallel)
