"""Checks that all launchers run the same job. Otherwise they would hang, or train on a mixture."""

from collections.abc import Mapping
from typing import Any

import shoal
from shoal.strategies.errors import ShoalError
from shoal.trainer.config.schema import KEYS, Config
from shoal.trainer.config.values import as_text, dotted
from shoal.trainer.launcher.cluster.coordinator import Coordinator
from shoal.trainer.protocol.run_spec import RunSpec

_PER_MACHINE_KEYS = [name for name, key in KEYS.items() if key.per_machine]


def _difference(
    coordinator: Coordinator, values: Mapping[str, str], with_servers: bool = False
) -> tuple[str, str] | None:
    """Returns the first key whose value differs from the leader's, and a description of how."""
    first, *others = coordinator.all_gather(values, with_servers)
    for index, theirs in (each for each in enumerate(others, 1) if each[1] is not None):
        for key in (key for key in first | theirs if first.get(key) != theirs.get(key)):
            here, there = (each.get(key, "not set") for each in (first, theirs))
            return (
                key,
                f"{here} for {coordinator.name(0)}, but {there} for {coordinator.name(index)}",
            )
    return None


def check_version(coordinator: Coordinator) -> None:
    """Raises if the launchers have different versions of Shoal."""
    if found := _difference(coordinator, {"version": shoal.__version__}, with_servers=True):
        raise ShoalError(
            f"Shoal's version differs: it is {found[1]}.\n"
            "Install the same version on every machine."
        )


def check_configs(coordinator: Coordinator, config: Config, with_servers: bool = False) -> None:
    """Raises if the launchers' configs differ in a key that is not per machine.

    `with_servers`, it compares only the keys of `strategy`, since a server reads no others.
    """
    own = config.model_dump(include={"strategy"} if with_servers else None)
    values = {k: as_text(v) for k, v in dotted(own) if k not in _PER_MACHINE_KEYS}
    if found := _difference(coordinator, values, with_servers):
        raise ShoalError(
            f"The configs differ: {found[0]} is {found[1]}.\n"
            "Run the same command, with the same config files, on every machine."
        )


def check_specs(coordinator: Coordinator, spec: RunSpec) -> list[str]:
    """Raises if the launchers' `RunSpec`s conflict. Returns notices of harmless differences."""
    same: dict[str, tuple[Any, str]] = {
        "The accelerator": (spec.placement.accelerator, "Set trainer.accelerator alike"),
        "The data": (spec.data_fingerprint, "Put the same files"),
        "The start": (spec.config.init_from, "Name the same checkpoint as init_from"),
        "The number of parameters": (spec.parameters, "Put the same code of the model"),
    }
    if found := _difference(coordinator, {key: str(value) for key, (value, _) in same.items()}):
        key, how = found
        raise ShoalError(f"{key} differs: it is {how}.\n{same[key][1]} on every machine.")
    found = _difference(coordinator, {name: spec.versions[name] for name in ("torch", "lightning")})
    return [f"The version of {found[0]} is {found[1]}."] if found else []
