"""What the planner is asked, and what it answers. Imports no torch."""

import math
from dataclasses import dataclass

from shoal.strategies.pipeline.layout import as_override
from shoal.trainer.config import units

HEADROOM = 1.05  # for the error in a prediction of memory
PLANNED_KEYS = ("chunks", "checkpoint", "schedule")  # that a run may leave at `auto`
NOTHING_FITS = "Nothing fits in"


@dataclass(frozen=True)
class CostModel:
    """What the planner must know of a strategy to predict its time and memory."""

    strategy: str  # its name
    pipelined: bool = False  # a rank holds some stages, and not the whole model
    ddp_buckets: bool = False  # gradients live in the buckets of torch's DistributedDataParallel
    hierarchical: bool = False  # each machine sums its gradients before they cross the link


@dataclass(frozen=True)
class SearchSpace:
    """The settings that are fixed. None leaves one to the planner."""

    ranks: int
    per_machine: int
    strategies: tuple[CostModel, ...]  # to choose from
    stages: int | None = None
    chunks: int | None = None
    checkpoint: str | None = None
    schedules: tuple[str, ...] | None = None
    balance: tuple[int, ...] | None = None
    limit: int | None = None  # bytes on each rank
    leaner_strategy: str | None = None  # to suggest if nothing fits

    def cost_model(self, strategy: str) -> CostModel:
        return next(model for model in self.strategies if model.strategy == strategy)


@dataclass(frozen=True)
class Choice:
    strategy: str
    chunks: int
    checkpoint: str
    stages: int = 1  # ranks in one pipeline
    schedule: str | None = None
    balance: tuple[int, ...] | None = None

    def overrides(self) -> list[str]:
        words = [f"strategy={self.strategy}", f"chunks={self.chunks}"]
        words.append(f"checkpoint={self.checkpoint}")
        if self.balance is not None:
            words += [f"schedule={self.schedule}", f"strategy.stages={self.stages}"]
            words.append(f"strategy.balance={as_override(self.balance)}")
        return words


@dataclass(frozen=True)
class Prediction:
    choice: Choice
    step_s: float
    memory: tuple[int, ...]  # peak bytes of tensors, on each rank of one replica
    fits: bool


@dataclass(frozen=True)
class PlanResult:
    space: SearchSpace
    predictions: list[Prediction]  # the best first
    samples: int  # in a step
    tokens: float | None
    notes: list[str]  # on what was measured, and what was assumed
    measuring_s: float
    searching_s: float
    has_batch_norm: bool


def nothing_fits(answer: PlanResult) -> str:
    """The error message for a memory limit that no choice meets."""
    space, least = answer.space, answer.predictions[0]
    fixed = {"chunks": space.chunks, "checkpoint": space.checkpoint}
    fixes = [" ".join(f"{key}=auto" for key, value in fixed.items() if value)]
    fixes += [f"strategy={space.leaner_strategy}"] if space.leaner_strategy else []
    fixes += ["more trainer.devices", "a smaller data.batch_size"]
    enough = math.ceil(max(least.memory) * HEADROOM / 2**20 * 10) / 10
    return (
        f"{NOTHING_FITS} {units.size(space.limit or 0)} on each rank, with 5% to spare. "
        f"The least is a predicted {units.size(max(least.memory))}, "
        f"with {' '.join(least.choice.overrides())}.\n"
        f"Try {', '.join(filter(None, fixes))}, or memory_limit={enough}MiB."
    )
