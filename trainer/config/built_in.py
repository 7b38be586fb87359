"""Reads the options that Shoal ships in `conf/`."""

import functools
from pathlib import Path
from typing import Any

import yaml

import shoal

CONF_DIR = Path(shoal.__file__).with_name("conf").resolve()
# The `_target_` of a config group's option, and the one that it had when a run may have been saved.
FORMER_TARGETS = {"shoal.models.AutoCausalLM": "shoal.models.HFCausalLM"}


@functools.cache
def options(group: str) -> dict[str, dict[str, Any]]:
    """The values that each option of a config group sets in that group, by the option's name."""
    files = {p.stem: yaml.safe_load(p.read_text()) for p in (CONF_DIR / group).glob("*.yaml")}
    return {name: file.get(group, file) for name, file in files.items()}  # some set other groups


def default_option(group: str) -> dict[str, Any]:
    """The values of the option that a group has when the command line names none."""
    choices = yaml.safe_load((CONF_DIR / "config.yaml").read_text())["defaults"]
    return options(group)[next(c[group] for c in choices if isinstance(c, dict) and group in c)]
