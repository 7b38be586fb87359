"""The state that callbacks, hooks and a data module keep, beside the weights and the optimizer's.

    callbacks/KEY, datamodule      their `state_dict`
    loss_scale                     of 16-mixed
    plateau_schedulers             which go by a metric or by hand, and so cannot be replayed
    hooks                          what `on_save_checkpoint` adds to a checkpoint

Each is one JSON value. Its large tensors and its copies of weights are in the tensor files, under
KEY/PATH, and written by a rank that holds them. If a hook replaces the checkpoint's `state_dict`,
as weight averaging does, that is saved as the model.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed.tensor import DTensor

from shoal.strategies.containers import Path, walk, with_items
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.parallel.sharding.dtensors import local
from shoal.strategies.parallel.stages.absent import Absent
from shoal.trainer.checkpoints import json_codec
from shoal.trainer.checkpoints.json_codec import Stored
from shoal.trainer.checkpoints.state import Fetch

_PLATEAU, _HOOKS, _DATA = "plateau_schedulers", "hooks", "datamodule"
_MAX_INLINE = 4096  # elements of a tensor in JSON


class Extras(NamedTuple):
    entries: list[tuple[str, Any]]
    weights: dict[str, Any]  # to be saved as the module's state dict
    keeps_weights: bool
    replaces_weights: bool


def _stateful(trainer: Any) -> dict[str, Any]:
    owners = {f"callbacks/{callback.state_key}": callback for callback in trainer.callbacks}
    owners["loss_scale"] = trainer.precision_plugin
    return owners | ({_DATA: trainer.datamodule} if trainer.datamodule else {})


def _stored_schedulers(trainer: Trainer) -> list[Any]:
    is_manual, configs = (
        not trainer.lightning_module.automatic_optimization,
        trainer.lr_scheduler_configs,
    )
    return [each.scheduler for each in configs if each.reduce_on_plateau or is_manual]


def _call_hooks(trainer: Any, name: str, extras: dict[str, Any]) -> dict[str, Any]:
    """Calls a checkpoint hook of the callbacks and the module. Returns the checkpoint."""
    module = trainer.lightning_module
    calls: list[tuple[Any, Any]] = [(each, (trainer, module)) for each in trainer.callbacks]
    calls = [(owner, args) for owner, args in (*calls, (module, ())) if is_overridden(name, owner)]
    progress = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
    checkpoint = {"state_dict": module.state_dict() if calls else {}} | progress | extras
    for owner, args in calls:
        try:
            getattr(owner, name)(*args, checkpoint)
        except KeyError as key:
            text = (
                f"{type(owner).__name__}.{name} needs {key}, which this checkpoint does not have."
            )
            warnings.warn(text, ShoalWarning, stacklevel=1)
    return {key: value for key, value in checkpoint.items() if key not in progress}


def _states(trainer: Trainer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns each key's state, and the state dict as the hooks have left it."""
    states = {key: owner.state_dict() for key, owner in _stateful(trainer).items()}
    if schedulers := _stored_schedulers(trainer):
        rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
        states[_PLATEAU] = {"rates": rates, "states": [each.state_dict() for each in schedulers]}
    states[_HOOKS] = _call_hooks(trainer, "on_save_checkpoint", {})
    weights = states[_HOOKS].pop("state_dict", {})
    return {key: state for key, state in states.items() if state}, weights


def _tensors_in(states: dict[str, Any]) -> dict[Path, Tensor]:
    return {path: item for path, item in walk(states) if isinstance(item, Tensor)}


class ExtraState:
    """Collects the state for each save of one run."""

    def __init__(self) -> None:
        self._with_weights: set[str] = set()  # the keys that had stored tensors in the last save

    def collect(self, trainer: Trainer) -> Extras:
        """Every rank must call it."""
        (states, weights), module = _states(trainer), trainer.lightning_module
        tensors, own = _tensors_in(states), module.state_dict()
        absent = [path for path, tensor in tensors.items() if isinstance(tensor, Absent)]
        large = [
            path
            for path, tensor in tensors.items()
            if tensor.numel() > _MAX_INLINE or path[-1] in own or isinstance(tensor, DTensor)
        ]
        on_all = strategy_of(trainer).gather_objects((absent + large, _replaces(weights, own)))
        keys = {path: "/".join(map(str, path)) for paths, _ in on_all for path in paths}
        self._with_weights = {path[0] for path in keys}
        marks = {path: Stored(key) for path, key in keys.items() if path in tensors}
        held = [(keys[path], tensors[path]) for path in marks if path not in set(absent)]
        entries = [*with_items(states, marks).items(), *held]
        return Extras(entries, weights, bool(keys), any(replaces for _, replaces in on_all))

    def without_weights(self, trainer: Trainer) -> Iterator[tuple[str, Any]]:
        """The entries that can be brought up to date without the tensor files. For one rank."""
        states = _states(trainer)[0]
        tensors = _tensors_in(states).items()
        skipped = {path[0] for path, tensor in tensors if isinstance(tensor, Absent | DTensor)}
        return ((k, v) for k, v in states.items() if k not in self._with_weights | skipped)


def _replaces(weights: dict[str, Any], own: dict[str, Any]) -> bool:
    pairs = ((value, own.get(name)) for name, value in weights.items())
    tensors = (pair for pair in pairs if all(type(local(t)) is Tensor for t in pair))
    return any(local(saved).data_ptr() != local(live).data_ptr() for saved, live in tensors)


def _saved_states(trainer: Trainer, fetch: Fetch, values: dict[str, Any]) -> dict[str, Any]:
    """Reads the states, but for the tensors that are another rank's."""
    keys = (*_stateful(trainer), _PLATEAU, _HOOKS)
    states = {key: json_codec.unpack(values[key]) for key in keys if key in values}
    saved = {path: item for path, item in walk(states) if isinstance(item, Stored | Tensor)}
    now, weights = _tensors_in(_states(trainer)[0]), trainer.lightning_module.state_dict()
    like = {path: now.get(path, weights.get(path[-1])) for path in saved}
    items: dict[Path, Any] = {
        p: each.clone() for p, each in like.items() if isinstance(each, Absent)
    }
    paths = {str(key): p for p, key in saved.items() if isinstance(key, Stored) and p not in items}
    items |= {paths[key]: t for key, t in fetch({key: like[path] for key, path in paths.items()})}
    return with_items(states, items)


def load(trainer: Trainer, fetch: Fetch, values: dict[str, Any], same_optimizer: bool) -> None:
    """Restores the state, once the module has the checkpoint's weights. Every rank must call it."""
    states = _saved_states(trainer, fetch, values)
    _call_hooks(trainer, "on_load_checkpoint", states.get(_HOOKS, {}))
    for key, owner in _stateful(trainer).items():
        try:
            owner.load_state_dict(states[key]) if key in states else None
        except Exception as error:
            raise ShoalError(
                f"{type(owner).__name__} cannot load its saved state: {error!r}.\n"
                "Mend its load_state_dict, or resume without it."
            ) from error
    if same_optimizer and (saved := states.get(_PLATEAU)):
        for scheduler, own in zip(_stored_schedulers(trainer), saved["states"], strict=False):
            scheduler.load_state_dict(own)
        for group, rate in zip(trainer.optimizers[0].param_groups, saved["rates"], strict=False):
            group["lr"] = rate
