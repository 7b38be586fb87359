"""What a worker tells the launcher, which alone writes to the terminal and the run's log."""

from collections.abc import Callable
from dataclasses import dataclass

from shoal.trainer.protocol.planning import PlanResult, Prediction


@dataclass(frozen=True)
class StageRow:
    rank: int | None
    layers: tuple[str, ...]
    parameters: int
    seconds: float | None


@dataclass(frozen=True)
class Planned:
    answer: PlanResult


@dataclass(frozen=True)
class Chosen:
    prediction: Prediction


@dataclass(frozen=True)
class Started:
    stages: list[StageRow]


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float
    samples_per_s: float
    tokens_per_s: float | None
    peak_memory_bytes: list[int] | None  # at the steps that are logged


@dataclass(frozen=True)
class Validated:
    step: int
    scores: dict[str, float]
    samples: int


@dataclass(frozen=True)
class Training:
    """From every rank: a request to stop will now be answered with a checkpoint."""


@dataclass(frozen=True)
class Saved:
    step: int


@dataclass(frozen=True)
class Measured:
    """The meters' last word: figures for `summary.json`."""

    figures: dict[str, object]


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Printed:
    """A line from the user's own code."""

    text: str


Progress = Planned | Chosen | Started | Training | Stepped | Validated | Saved
Event = Progress | Measured | Notice | Printed
Send = Callable[[Event], None]
