"""Refuses launchers that are not running the same job. They would hang, or train on a mixture."""

from collections.abc import Mapping
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.arguments import dotted
from shoal.trainer.cluster.crew import Crew
from shoal.trainer.plan import Plan
from shoal.trainer.schema import Config, as_text

_OWN_TO_A_MACHINE = ("trainer.devices", "data.cache_dir", "data.num_workers")


def _difference(crew: Crew, values: Mapping[str, str]) -> tuple[str, str] | None:
    """The first key that differs from the leader's, and words for how."""
    first, *others = crew.share(values)
    for index, theirs in enumerate(others, 1):
        for key in (key for key in first | theirs if first.get(key) != theirs.get(key)):
            here, there = (each.get(key, "not set") for each in (first, theirs))
            return key, f"{here} for {crew.name(0)}, but {there} for {crew.name(index)}"
    return None


def check_configs(crew: Crew, config: Config) -> None:
    values = {k: as_text(v) for k, v in dotted(config.model_dump()) if k not in _OWN_TO_A_MACHINE}
    if found := _difference(crew, values):
        raise ShoalError(
            f"The configs differ: {found[0]} is {found[1]}.\n"
            "Run the same command, with the same config files, on every machine."
        )


def check_plans(crew: Crew, plan: Plan) -> list[str]:
    """Returns notices, of differences that a job can live with."""
    same: dict[str, tuple[Any, str]] = {
        "Shoal's version": (plan.versions["shoal"], "Install the same version"),
        "The accelerator": (plan.placement.accelerator, "Set trainer.accelerator alike"),
        "The data": (plan.data_fingerprint, "Put the same files"),
        "The start": (plan.config.init_from, "Name the same checkpoint as init_from"),
        "The number of parameters": (plan.parameters, "Put the same code of the model"),
    }
    if found := _difference(crew, {key: str(value) for key, (value, _) in same.items()}):
        key, how = found
        raise ShoalError(f"{key} differs: it is {how}.\n{same[key][1]} on every machine.")
    found = _difference(crew, {name: plan.versions[name] for name in ("torch", "lightning")})
    return [f"The version of {found[0]} is {found[1]}."] if found else []
