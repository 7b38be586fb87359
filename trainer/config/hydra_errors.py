"""Rewords Hydra's errors, which answer a misspelt key by offering to add it."""

import re
from collections.abc import Sequence
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shoal.strategies.errors import ShoalError, closest, not_a_choice
from shoal.trainer.config.built_in import CONF_DIR, options
from shoal.trainer.config.overrides import folder_flag, quote
from shoal.trainer.config.validation import unsupported
from shoal.trainer.config.values import dotted
from shoal.trainer.system.files import NO_ROOM


def _known_keys(words: Sequence[str]) -> list[str]:
    folders = [folder for folder in (CONF_DIR, folder_flag(words)) if folder and folder.is_dir()]
    groups = {path.name for folder in folders for path in folder.iterdir() if path.is_dir()}
    groups -= {"__pycache__", "hydra"}
    choices = [word.split(",")[0] for word in words if word.partition("=")[0] in groups]
    choices += [f"hydra.searchpath=[{quote(f'file://{folder}')}]" for folder in folders[1:]]
    with hydra.initialize_config_module("shoal.conf", version_base="1.3"):
        config: Any = OmegaConf.to_container(hydra.compose("config", choices))
    return [*sorted(groups), *(key for key, _ in dotted(config))]


def _unknown_key(key: str, words: Sequence[str]) -> str:
    value = next((w.partition("=")[2] for w in words if w.partition("=")[0] == key), "VALUE")
    if message := unsupported(key):
        return message
    known = _known_keys(words)
    group, _, name = key.rpartition(".")
    siblings = {k.rpartition(".")[2]: k for k in known if k.rpartition(".")[0] == group}
    # The right name in the wrong place, such as a bare batch_size, is as common as a typo.
    elsewhere = {k.rpartition(".")[2]: k for k in reversed(known)}
    guess = (
        elsewhere.get(name)
        or siblings.get(closest(name, siblings) or "")
        or elsewhere.get(closest(name, elsewhere) or "")
    )
    fixes = [f"{guess}={value}"] if guess else []
    if any(word.startswith(f"{group}._target_=") for word in words):
        fixes = [f"+{key}={value} to pass it to your own {group}"]
    elif owners := [f"{group}={n}" for n, own in options(group).items() if group and name in own]:
        return (
            f"{key} is not a config key of this {group}.\n"
            f"Leave it out, or try {' or '.join(sorted(owners))}."
        )
    return (
        f"{key} is not a config key.\nTry {', or '.join([*fixes, '--help for the list of keys'])}."
    )


def explain(error: Exception, words: Sequence[str]) -> str | None:
    """A short message if the error is a mistake in the command line or a config file."""
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return str(not_a_choice(group, option, error.options))
    if match := re.match(r"Could not override '([\w.]+)'\.\s+To append", text):
        return _unknown_key(match[1], words)
    if match := re.match(r"Ambiguous value for argument '(.*?)=(.*)'", text):
        return (
            f"{match[1]}={match[2]} has several values.\n"
            f"Add -m to run them one after another, or write {match[1]}=[{match[2]}] for a list."
        )
    if isinstance(error, yaml.YAMLError | UnicodeDecodeError):
        return f"A config file is not valid YAML in UTF-8:\n{text}"
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return (
            f"Cannot write {error.filename or 'the files of the run'}: {error.strerror}.\nMake "
            "room on that disk, or try another run_dir. The checkpoints are as they were."
        )
    if isinstance(error, OSError) and "No usable temporary directory" in text:
        return f"{error.strerror}, as on a full disk.\nMake room on that disk, or set TMPDIR."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}.\nTry another run_dir."
    if isinstance(error, ShoalError | HydraException | OmegaConfBaseException):
        return text.split("\n\nConfig search path")[0].strip()
    return None
