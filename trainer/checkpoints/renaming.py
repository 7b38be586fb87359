"""Gives a checkpoint's entries the names that the model's weights have today."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from shoal.trainer.checkpoints.state import OPTIMIZER, key_for
from shoal.trainer.tuning.former_names import renamed_keys


class Renaming:
    """Renames weights, their optimizer state, and the copies that callbacks keep by name.

    `stored` are the checkpoint's keys. If none is a former one, nothing changes.
    """

    def __init__(self, trainer: Trainer, stored: Iterable[str]) -> None:
        names = renamed_keys(trainer.lightning_module)
        self._keys = {key_for(trainer, old): key_for(trainer, new) for old, new in names.items()}
        # A callback may go by the LightningModule's names, or by those of the model in it.
        in_model = {old.partition("/")[2]: new.partition("/")[2] for old, new in self._keys.items()}
        self._names = {} if self._keys.keys().isdisjoint(stored) else in_model | names

    def key(self, stored: str) -> str:
        if not stored.startswith(OPTIMIZER):
            return self._keys.get(stored, stored)
        weight, _, field = stored.removeprefix(OPTIMIZER).rpartition("/")
        return f"{OPTIMIZER}{self._keys.get(weight, weight)}/{field}"

    def values(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Renames the values of `checkpoint.json`, which `json_codec` has packed."""
        return {self.key(key): self._within(value) for key, value in stored.items()}

    def _within(self, packed: Any) -> Any:
        match packed:
            case str():
                return self._names.get(packed, packed)
            case list():
                return [self._within(item) for item in packed]
            case {"dict": items}:
                return {"dict": self._within(items)}
            case {"tuple": items}:
                return {"tuple": self._within(items)}
        return packed
