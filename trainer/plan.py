"""A job that has passed every check, as the launcher hands it to each worker. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from shoal.strategies.pipeline.layout import Layout
from shoal.trainer.schema import Config

DEFAULT_STEPS = 150


@dataclass(frozen=True)
class Placement:
    accelerator: str  # cpu or cuda
    devices: list[int]  # one for each rank
    threads: int  # for each rank

    @property
    def ranks(self) -> int:
        return len(self.devices)


@dataclass(frozen=True)
class Plan:
    config: Config  # with the defaults that depend on other settings filled in
    placement: Placement
    layout: Layout | None  # of a pipeline
    total_steps: int | None
    parameters: int
    counts_tokens: bool
    classes: list[str] | None
    versions: dict[str, str]
    hardware: dict[str, Any]
