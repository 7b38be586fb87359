"""A job, on its way to the preflight check and from there to the ranks."""

import math
from dataclasses import dataclass
from typing import Any

from shoal.strategies.pipeline.layout import Layout
from shoal.trainer.config.schema import Config
from shoal.trainer.protocol.checkpoint import Checkpoint, Position
from shoal.trainer.protocol.planning import SearchSpace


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

    def describe(self) -> dict[str, Any]:
        """Its part of the `hardware` in `summary.json`."""
        return {
            "accelerator": self.accelerator,
            "ranks": self.ranks,
            "machines": self.machines,
            "threads_per_rank": self.threads,
        }


@dataclass(frozen=True)
class RendezvousInfo:
    """How a launcher's ranks reach the others, and where they write."""

    store: Any  # a file's path; or a host, a port and a prefix
    folder: str  # the run's, or a stand-in on a machine that cannot see that
    interface: str | None = None


@dataclass(frozen=True)
class StartPoint:
    """The checkpoint that a job continues, or only scores."""

    checkpoint: Checkpoint
    position: Position
    best_loss: float = math.inf  # of the checkpoints in the job's own folder
    only_scores: bool = False


@dataclass(frozen=True)
class JobRequest:
    """A job as the launcher has it, before the preflight check."""

    config: Config
    overridden: frozenset[str] = frozenset()  # the keys that the command line sets
    placement: Placement | None = None  # given where several launchers share the job
    start: StartPoint | None = None
    only_plans: bool = False


@dataclass(frozen=True)
class RunSpec:
    """A job that has passed the preflight check, as each rank gets it."""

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
    start: StartPoint | None = None
    balance: list[int] | None = None  # the saved one, where `auto` is not to measure again
    open_keys: tuple[str, ...] = ()  # that were `auto`; the config has a default or a choice
    space: SearchSpace | None = None  # for the planner to answer before the model is built
    only_plans: bool = False
    memory_hints: tuple[str, ...] = ()  # overrides to suggest if memory runs out

    @property
    def model_name(self) -> str:
        return str(self.config.model["_target_"]).rpartition(".")[2]

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one that the job resumes or scores."""
        return self.start.checkpoint if self.start else None

    @property
    def trains(self) -> bool:
        return self.start is None or not self.start.only_scores
