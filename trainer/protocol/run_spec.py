"""The records that describe a job: the preflight check's input, and what the ranks get."""

import math
from dataclasses import dataclass
from typing import Any

from shoal.strategies.parallel.layout import Layout
from shoal.trainer.config.schema import Config
from shoal.trainer.protocol.checkpoint import Checkpoint, Position
from shoal.trainer.protocol.planning import Choice, SearchSpace


@dataclass(frozen=True)
class Placement:
    """The ranks that one launcher starts, and their place among all of the job's."""

    accelerator: str  # cpu or cuda
    devices: list[int]  # one for each of this launcher's ranks
    threads: int  # for each rank
    ranks: int  # the world size
    local_ranks: int  # the ranks on this machine
    first_rank: int = 0
    first_local_rank: int = 0
    machines: int = 1  # that have ranks
    server_nodes: int = 0  # further machines, which only sum gradients

    def describe(self) -> dict[str, Any]:
        """Returns the placement's part of `hardware` in `summary.json`."""
        return {
            "accelerator": self.accelerator,
            "ranks": self.ranks,
            "machines": self.machines,
            "server_nodes": self.server_nodes,
            "threads_per_rank": self.threads,
        }


@dataclass(frozen=True)
class RendezvousInfo:
    """Where a launcher's ranks rendezvous with the others, and where they write."""

    store: Any  # a FileStore's path; or a TCPStore's host, port and key prefix
    folder: str  # the run folder, or a temporary one on a machine that cannot see it
    interface: str | None = None  # the network interface for gloo


@dataclass(frozen=True)
class ServerInfo:
    """Where Herring's dedicated servers and the ranks find each other."""

    store: tuple[str, int, str]  # a TCPStore's host, port and key prefix
    count: int
    timeout_s: float


@dataclass(frozen=True)
class StartPoint:
    """The checkpoint that a job resumes, or only evaluates."""

    checkpoint: Checkpoint
    position: Position
    best_loss: float = math.inf  # the lowest `Score.cost` of the checkpoints in the job's folder
    eval_only: bool = False  # for `shoal eval`


@dataclass(frozen=True)
class JobRequest:
    """A job as the launcher has it, before the preflight check."""

    config: Config
    overridden: frozenset[str] = frozenset()  # the keys that the command line sets
    placement: Placement | None = None  # given where several launchers share the job
    start: StartPoint | None = None
    plan_only: bool = False  # for `shoal plan`
    choice: Choice | None = None  # for `strategy=auto`, once the planner has made it
    stated: frozenset[str] = frozenset()  # the keys that the user's own config files set


@dataclass(frozen=True)
class MemoryHints:
    """What to suggest if memory runs out, by its cause."""

    for_activations: tuple[str, ...] = ()  # overrides
    for_weights: tuple[str, ...] = ()
    held: int = 0  # a rank's bytes of weights, gradients and optimizer state
    room: int = 0  # the bytes that it can have


@dataclass(frozen=True)
class RunSpec:
    """A job that has passed the preflight check, as each rank gets it."""

    config: Config  # with the defaults that depend on other settings filled in
    placement: Placement
    layout: Layout | None  # of a pipeline
    total_steps: int | None
    parameters: int
    trainable_parameters: int
    counts_tokens: bool
    classes: list[str] | None
    versions: dict[str, str]
    hardware: dict[str, Any]
    data_fingerprint: str | None  # to compare between launchers; None with a single launcher
    train_fingerprint: str | None = None  # this and the next are stored in checkpoints
    val_fingerprint: str | None = None
    start: StartPoint | None = None
    balance: list[int] | None = None  # the checkpoint's, if `balance=auto` is to reuse it
    auto_keys: tuple[str, ...] = ()  # the keys left at `auto`; `config` has a default or a choice
    space: SearchSpace | None = None  # if set, the planner searches it before the model is built
    plan_only: bool = False  # for `shoal plan`, and for the first run of `strategy=auto`
    asked: Config | None = None  # with `strategy=auto`, the config before the choice
    fixed_keys: tuple[str, ...] = ()  # and the keys that the choice had to leave as they were
    target_argument: str | None = None  # of the model's `forward`, if it computes its own loss
    has_perplexity: bool = True  # whether a loss that counts tokens is their cross-entropy
    masks_padding: bool = False  # for a balancing loss
    base_checksum: int | None = None  # of the frozen weights, under LoRA
    memory_hints: MemoryHints = MemoryHints()
    servers: ServerInfo | None = None  # if the job runs dedicated servers

    @property
    def model_name(self) -> str:
        return str(self.config.model["_target_"]).rpartition(".")[2]

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that the job resumes or evaluates."""
        return self.start.checkpoint if self.start else None

    @property
    def trains(self) -> bool:
        return self.start is None or not self.start.eval_only
