"""Gives Hydra the schema's defaults, so that `conf/` need not repeat them."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from shoal.trainer.config import hydra_headers
from shoal.trainer.config.monitor import mode_or_min
from shoal.trainer.config.schema import KEYS
from shoal.trainer.config.values import as_text

# Config groups fill the first two, and the user adds the third with a plus sign.
_NOT_COMPOSED = ("callbacks", "logger", "data.val")
_COMMENT_COLUMN = 34


def composed_defaults() -> dict[str, Any]:
    """The default of each key that can be overridden without a plus sign, by its dotted name."""
    defaults = {name: key.default for name, key in KEYS.items() if name not in _NOT_COMPOSED}
    return {name: value for name, value in defaults.items() if value is not ...}


def _described(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        start = f"{'  ' * prefix.count('.')}{name}:"
        if isinstance(value, Mapping) and value:
            yield start
            yield from _described(value, f"{prefix}{name}.")
        else:
            key, line = KEYS.get(prefix + name), f"{start} {as_text(value)}"
            yield f"{line:{_COMMENT_COLUMN}} # {key.description}" if key else line


def _config_for_help(_root_: DictConfig) -> str:
    """The composed config with each key's description, escaped for Hydra's help template."""
    values: Any = OmegaConf.to_container(_root_)
    values.pop("hydra", None)
    return "\n".join(_described(values)).replace("$", "$$")


def register() -> None:
    """Stores the configs `shoal_defaults` and `shoal_trainer_defaults`, which `conf/` includes."""
    defaults = OmegaConf.create()
    for name, value in composed_defaults().items():
        OmegaConf.update(defaults, name, value)
    values: Any = OmegaConf.to_container(defaults)
    ConfigStore.instance().store("shoal_trainer_defaults", values.pop("trainer"))
    ConfigStore.instance().store("shoal_defaults", values)
    OmegaConf.register_new_resolver("shoal.described_config", _config_for_help, replace=True)
    OmegaConf.register_new_resolver(
        "shoal.path", lambda p: os.path.expanduser(str(p)), replace=True
    )
    OmegaConf.register_new_resolver("shoal.monitor_mode", mode_or_min, replace=True)
    hydra_headers.install()
