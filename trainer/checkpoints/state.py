"""Collects and loads one rank's training state, under keys that do not depend on the strategy.

    model/NAME, task/NAME          the state dicts
    optimizer/model/NAME/FIELD     such as exp_avg
    optimizer/(other)/INDEX/FIELD  likewise for a tensor that is no parameter, by its place there
    optimizer/(other)/INDEX        that tensor
    optimizer_groups               the learning rate and the other settings

The fields and the groups of a second optimizer end in `#1`, and so on.

The rest is in `extra_state.py`. No RNG state is saved: every random draw is seeded from `seed` and
the position in the run.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.strategies.errors import ShoalWarning
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.parallel.sharding.dtensors import local, unwatched
from shoal.strategies.parallel.stages.absent import Absent
from shoal.trainer.checkpoints import json_codec
from shoal.trainer.tuning import lora

Fetch = Callable[[Mapping[str, Any]], Iterable[tuple[str, Tensor]]]

OPTIMIZER, _OTHER, _GROUPS = "optimizer/", "(other)/", "optimizer_groups"


def key_for(trainer: Trainer, name: str) -> str:
    """Returns the checkpoint's key for a name in the LightningModule's state dict."""
    if not getattr(trainer.lightning_module, "wraps_model", False):
        return f"model/{name}"
    owner, _, rest = name.partition(".")
    return f"{'model' if owner == 'layers' else owner}/{rest}"


def _optimizers(trainer: Trainer) -> Iterator[tuple[Optimizer, str]]:
    """Each optimizer, and the end of its keys."""
    return ((each, f"#{i}" if i else "") for i, each in enumerate(trainer.optimizers))


def _tensors_of(trainer: Trainer, optimizer: Optimizer) -> dict[str, Any]:
    """What the optimizer trains, in its order, by the start of its keys."""
    names = {p: key_for(trainer, name) for name, p in trainer.lightning_module.named_parameters()}
    trained = (p for group in optimizer.param_groups for p in group["params"])
    return {OPTIMIZER + names.get(p, f"{_OTHER}{i}"): p for i, p in enumerate(trained)}


def entries(trainer: Trainer, weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields this rank's weights and optimizer state. `weights` replace the module's."""
    module = trainer.lightning_module
    model: Any = module.layers if getattr(module, "wraps_model", False) else module
    base = {f"model/{name}" for name in lora.base_names(model)}
    for name, value in strategy_of(trainer).local_state_dict().items():
        if (key := key_for(trainer, name)) not in base:
            yield key, weights.get(name, value)
    for optimizer, end in _optimizers(trainer):
        for key, parameter in _tensors_of(trainer, optimizer).items():
            if strategy_of(trainer).updates(optimizer, parameter):
                for field, value in optimizer.state.get(parameter, {}).items():
                    yield f"{key}/{field}{end}", value
                if key.startswith(OPTIMIZER + _OTHER):
                    yield key + end, parameter.detach()
        groups = optimizer.param_groups
        yield _GROUPS + end, [{k: v for k, v in g.items() if k != "params"} for g in groups]


def encode(entries: Iterable[tuple[str, Any]]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors, and the other values as `json_codec` packs them."""
    tensors, values = {}, {}
    for key, value in entries:
        if isinstance(value, Tensor):
            tensors[key] = unwatched(value)
            continue
        try:
            values[key] = json_codec.pack(value)
        except TypeError as kind:
            text = f"Checkpoints leave out {key}: it holds a {kind}, which is not data."
            warnings.warn(text, ShoalWarning, stacklevel=1)
    return tensors, values


def trained_keys(trainer: Trainer, keys: Iterable[str]) -> set[str]:
    """Those of the trained weights and of the optimizer's state."""
    named = trainer.lightning_module.named_parameters(remove_duplicate=False)
    trained = {key_for(trainer, name) for name, parameter in named if parameter.requires_grad}
    return {key for key in keys if key in trained or key.startswith(OPTIMIZER)}


def first_nonfinite(tensors: dict[str, Tensor], trained: Container[str]) -> str | None:
    """Returns the key of the first tensor that is not finite, or None.

    One that is not `trained` may hold infinities, as masks do, but no NaN.
    """
    for key, tensor in zip(tensors, map(local, tensors.values()), strict=True):
        is_real = tensor.is_floating_point() and tensor.element_size() > 1  # float8 has no aminmax
        if is_real and tensor.numel() and not tensor.is_sparse:
            ends = torch.stack(tensor.aminmax())  # needs no large temporary, and propagates NaN
            if not ends.isfinite().all() if key in trained else ends.isnan().any():
                return key
    return None


def load_model(
    trainer: Trainer, fetch: Fetch, keys: Collection[str], values: dict[str, Any]
) -> None:
    """Loads this rank's part of the model's and the task's state dicts, as far as `keys` has it."""
    own = strategy_of(trainer).local_state_dict()
    names = {key_for(trainer, name): name for name in own}
    state = {names[key]: json_codec.unpack(values[key]) for key in names if key in values}
    wanted = {key: own[name] for key, name in names.items() if key in keys and key not in values}
    state |= {names[key]: tensor for key, tensor in fetch(wanted)}
    trainer.lightning_module.load_state_dict(state, strict=False)  # it lacks other ranks' layers


def _laid_out_as(parameter: nn.Parameter, tensor: Tensor) -> Tensor:
    """Returns an optimizer state tensor in its parameter's memory format.

    Fused optimizers assume that the two match, without checking.
    """
    if tensor.shape != parameter.shape or not tensor.dim() or local(tensor) is not tensor:
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)


def load_optimizer(
    trainer: Trainer, fetch: Fetch, keys: Collection[str], values: dict[str, Any], groups: bool
) -> None:
    """Loads the optimizer state of the parameters that this rank updates.

    `keys` name all the checkpoint's tensors. With `groups`, it also restores the parameter groups'
    settings, except the learning rate, which the scheduler sets.
    """
    for optimizer, end in _optimizers(trainer):
        state = _saved_state(trainer, optimizer, end, fetch, keys, values)
        tensors = _tensors_of(trainer, optimizer).items()
        others = {key + end: p for key, p in tensors if key + end in keys and type(p) is not Absent}
        for key, tensor in fetch({key: p.detach() for key, p in others.items()}):
            others[key].detach().copy_(tensor)
        settings = optimizer.state_dict()["param_groups"]
        if groups and _GROUPS + end in values:
            stored = json_codec.unpack(values[_GROUPS + end])
            for group, saved in zip(settings, stored, strict=False):
                group.update({key: value for key, value in saved.items() if key != "lr"})
        optimizer.load_state_dict({"state": state, "param_groups": settings})


def _saved_state(
    trainer: Trainer,
    optimizer: Optimizer,
    end: str,
    fetch: Fetch,
    keys: Collection[str],
    values: dict[str, Any],
) -> dict[int, dict[str, Any]]:
    tensors, updates = _tensors_of(trainer, optimizer).items(), strategy_of(trainer).updates
    owners = {key: p for key, p in tensors if updates(optimizer, p)}
    indices = {p: i for i, p in enumerate(p for g in optimizer.param_groups for p in g["params"])}

    def local_keys(keys: Iterable[str]) -> list[str]:
        own = (key for key in keys if owners.get(key.rpartition("/")[0]) in indices)
        return [key for key in own if "".join(re.findall(r"#\d+$", key)) == end]

    state: dict[int, dict[str, Any]] = defaultdict(dict)
    wanted = {key: owners[key.rpartition("/")[0]] for key in local_keys(keys)}
    for key, tensor in fetch({key: p if p.dim() else None for key, p in wanted.items()}):
        owner, _, field = key.removesuffix(end).rpartition("/")
        state[indices[owners[owner]]][field] = _laid_out_as(owners[owner], tensor)
    for key in local_keys(values):
        owner, _, field = key.removesuffix(end).rpartition("/")
        state[indices[owners[owner]]][field] = json_codec.unpack(values[key])
    return dict(state)


def load_rates(trainer: Trainer, values: dict[str, Any]) -> None:
    """Restores the learning rates, where no scheduler has set them."""
    for optimizer, end in _optimizers(trainer):
        saved = json_codec.unpack(values.get(_GROUPS + end, []))
        for group, own in zip(optimizer.param_groups, saved, strict=False):
            group["lr"] = own["lr"]
