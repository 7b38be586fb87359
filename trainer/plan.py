"""A job that has passed every check, as the launcher hands it to each worker. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Any

from shoal.strategies.pipeline.layout import Layout
from shoal.trainer.checkpoints.catalog import Checkpoint, Position
from shoal.trainer.planning.choices import Question
from shoal.trainer.schema import Config

DEFAULT_STEPS = 150


@dataclass(frozen=True)
class Placement:
    """The ranks that one launcher starts, and their place among all of the job's."""

    accelerator: str  # cpu or cuda
    devices: list[int]  # one for each of them
    threads: int  # for each of them
    ranks: int  # in the whole job
    local_ranks: int  # on this machine
    first_rank: int = 0
    first_local_rank: int = 0
    machines: int = 1


@dataclass(frozen=True)
class Post:
    """How a launcher's ranks reach the others, and where they write."""

    store: Any  # a file's path; or a host, a port and a prefix
    folder: str  # the run's, or a stand-in on a machine that cannot see that
    interface: str | None = None


@dataclass(frozen=True)
class Start:
    """The checkpoint that a job continues, or only scores."""

    checkpoint: Checkpoint
    position: Position
    best_loss: float = math.inf  # of the checkpoints in the job's own folder
    only_scores: bool = False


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
    data_fingerprint: str | None  # where there are other launchers to compare it with
    train_fingerprint: str | None = None
    val_fingerprint: str | None = None
    start: Start | None = None
    balance: list[int] | None = None  # the saved one, where `auto` is not to measure again
    open_keys: tuple[str, ...] = ()  # that were `auto`; the config has a default or a choice
    question: Question | None = None  # for the planner to answer before the model is built
    only_plans: bool = False

    @property
    def model_name(self) -> str:
        return str(self.config.model["_target_"]).rpartition(".")[2]

    @property
    def trains(self) -> bool:
        return self.start is None or not self.start.only_scores
