"""`--config-path RUN`: starts from a run's config.yaml, which may be someone else's.

Hydra calls what a config names under `hydra`, loads what its `defaults` list, and looks for its own
plugins' configs in the config's folder. So Hydra never sees a run's folder. It gets the file's
values, as plain data, once they have passed the trust check of `resume`.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import trust
from shoal.trainer.config import overrides
from shoal.trainer.config.values import dotted

NAME = "shoal_run"  # in Hydra's store, which a launcher plugin passes on to its jobs
_TRUSTS = re.compile(r"\+*trust_checkpoint=true", re.IGNORECASE)


def _checked(file: Path, words: Sequence[str]) -> dict[str, Any]:
    values = yaml.safe_load(file.read_bytes())
    if not isinstance(values, dict):
        raise ShoalError(f"{file} is not a run's config.\nTry resume={file.parent}.")
    active = [f"the key {key}" for key in ("hydra", "defaults") if key in values]
    active += [f"an interpolation in {key}" for key, value in dotted(values) if "${" in str(value)]
    if active:
        raise ShoalError(
            f"{file} is a run's config, and has {active[0]}, which can make Hydra run code.\n"
            "Remove that. Or, if you wrote it or trust whoever did, add trust_checkpoint=true."
        )
    named = {
        key.lstrip("+"): overrides.value_of(word)
        for word in words
        if (key := word.partition("=")[0]).endswith("._target_") and "=" in word
    }
    trust.check_targets(values, file, file.parent, set(named.values()), replaced=named)
    return values | {"trust_checkpoint": False}


def prepare(words: Sequence[str], scratch: str | None) -> list[str]:
    """As `overrides.prepare`, but with a run's config in Hydra's store instead of on its path."""
    prepared = overrides.prepare(words, scratch)
    if any(map(_TRUSTS.fullmatch, words)):
        return prepared
    if (folder := overrides.folder_flag(words)) is not None and overrides.is_run(folder):
        raise ShoalError(
            f"{folder} is a run's folder, and --config-dir would let it choose Hydra's plugins.\n"
            f"Try --config-path {folder}, or add trust_checkpoint=true."
        )
    if (file := overrides.run_config_in(words)) is None:
        return prepared
    ConfigStore.instance().store(NAME, _checked(file, prepared))
    return [*prepared, "--config-path", "pkg://shoal.conf", "--config-name", NAME]
