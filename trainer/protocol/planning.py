"""The planner's inputs and results. Imports no torch."""

import math
from dataclasses import dataclass, replace

from shoal.strategies.parallel.layout import as_override
from shoal.trainer.config import units

HEADROOM = 1.05  # a margin for error in the predicted memory
PLANNED_KEYS = ("chunks", "checkpoint", "schedule")  # the keys that a run may leave at `auto`
AUTO = "auto"  # as the name of the strategy, the planner chooses that and all of `CHOSEN_KEYS`
AXES = ("tensor_parallel", "context_parallel")
CHOSEN_KEYS = (*PLANNED_KEYS, *(f"strategy.{key}" for key in ("shard", "stages", "balance", *AXES)))
NOTHING_FITS = "Nothing fits in"


@dataclass(frozen=True)
class CostModel:
    """What the planner must know of a strategy to predict its time and memory."""

    strategy: str  # its name
    pipelined: bool = False  # a rank holds some stages, and not the whole model
    hierarchical: bool = False  # each machine sums its gradients before they cross the link
    shards: tuple[str, ...] = ("none",)  # the values of `strategy.shard` to try
    has_axes: bool = False  # whether it takes `tensor_parallel` and `context_parallel`


@dataclass(frozen=True)
class SearchSpace:
    """The choices that the planner may consider. A setting that is None is left to the planner."""

    ranks: int  # the world size
    per_machine: int  # ranks on each machine
    strategies: tuple[CostModel, ...]  # to choose from
    stages: int | None = None
    chunks: int | None = None
    checkpoint: str | None = None
    schedules: tuple[str, ...] | None = None
    balance: tuple[int, ...] | None = None
    limit: int | None = None  # the memory limit, in bytes on each rank
    leaner_strategy: str | None = None  # to suggest if nothing fits
    tensor_parallel: int | None = 1
    context_parallel: int | None = 1

    def of_groups(self, tensor: int, context: int) -> "SearchSpace":
        """The space in which the ranks that share a stage's weights and tokens count as one."""
        size = tensor * context
        return replace(
            self,
            ranks=self.ranks // size,
            per_machine=max(1, self.per_machine // size),
            strategies=tuple(own for own in self.strategies if own.has_axes or size == 1),
            tensor_parallel=tensor,
            context_parallel=context,
        )

    def cost_model(self, strategy: str) -> CostModel:
        return next(model for model in self.strategies if model.strategy == strategy)


@dataclass(frozen=True)
class Choice:
    """One way to split the work: a point in the search space."""

    strategy: str
    chunks: int  # the number of micro-batches
    checkpoint: str  # the mode of activation checkpointing
    stages: int = 1  # ranks in one pipeline
    schedule: str | None = None
    balance: tuple[int, ...] | None = None  # layers in each stage; None without a pipeline
    shard: str = "none"
    tensor_parallel: int = 1
    context_parallel: int = 1

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.stages * self.tensor_parallel * self.context_parallel

    @property
    def recomputes(self) -> bool:
        return self.checkpoint != "never" and (self.checkpoint != "except_last" or self.chunks > 1)

    def overrides(self) -> list[str]:
        """Returns the command-line overrides that select this choice."""
        args = [f"strategy={self.strategy}", f"chunks={self.chunks}"]
        args.append(f"checkpoint={self.checkpoint}")
        args += [f"strategy.shard={self.shard}"] if self.shard != "none" else []
        args += [f"strategy.{key}={size}" for key in AXES if (size := getattr(self, key)) > 1]
        if self.balance is not None:
            args += [f"schedule={self.schedule}", f"strategy.stages={self.stages}"]
            args.append(f"strategy.balance={as_override(self.balance)}")
        return args


@dataclass(frozen=True)
class Prediction:
    """The predicted step time and memory of a choice."""

    choice: Choice
    step_s: float
    memory: tuple[int, ...]  # peak bytes of tensors, on each rank of one replica
    fits: bool  # within the memory limit
    traffic: int = 0  # the most bytes that a rank sends in a step


@dataclass(frozen=True)
class PlanResult:
    """The planner's ranked predictions, and what they rest on."""

    space: SearchSpace
    predictions: list[Prediction]  # the best first
    samples: int  # in an optimizer step
    tokens: float | None  # likewise, if the task counts them
    notes: list[str]  # on what was measured, and what was assumed
    measuring_s: float
    searching_s: float
    has_batch_norm: bool


def nothing_fits_message(result: PlanResult) -> str:
    """Returns the error message for a memory limit that no choice meets."""
    space, least = result.space, result.predictions[0]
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
