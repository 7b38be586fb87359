"""What the planner is asked, and what it answers. Imports no torch."""

from dataclasses import dataclass

from shoal.strategies.pipeline.layout import as_override

HEADROOM = 1.05  # for the error in a prediction of memory


@dataclass(frozen=True)
class Question:
    """None leaves a setting to the planner."""

    ranks: int
    per_machine: int
    strategy: str | None = None
    stages: int | None = None
    chunks: int | None = None
    checkpoint: str | None = None
    schedules: tuple[str, ...] | None = None
    balance: tuple[int, ...] | None = None
    limit: int | None = None  # bytes on each rank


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
class Answer:
    question: Question
    predictions: list[Prediction]  # the best first
    samples: int  # in a step
    tokens: float | None
    notes: list[str]  # on what was measured, and what was assumed
    measuring_s: float
    searching_s: float
    has_batch_norm: bool
