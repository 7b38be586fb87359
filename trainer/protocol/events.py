"""The events that workers send to the launcher, which alone writes to the terminal and the log."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shoal.trainer.protocol.planning import PlanResult, Prediction


@dataclass(frozen=True)
class StageRow:
    """One row of the table of stages."""

    rank: int | None  # None if every rank holds the stage
    layers: tuple[str, ...]
    parameters: int
    seconds: float | None  # for one micro-batch, if it was measured
    split: int | None = None  # how many of the parameters tensor parallelism splits


@dataclass(frozen=True)
class Planned:
    """The planner has finished, in `shoal plan`."""

    result: PlanResult


@dataclass(frozen=True)
class Verified:
    """`shoal verify` has compared its runs."""

    agrees: bool
    report: str


@dataclass(frozen=True)
class Chosen:
    """The planner has chosen the settings of a training run."""

    prediction: Prediction


@dataclass(frozen=True)
class StagesReady:
    """The model has been set up, with these stages."""

    stages: list[StageRow]


@dataclass(frozen=True)
class Stepped:
    """An optimizer step has finished."""

    step: int
    loss: float | None  # None if the step had no targets
    samples_per_s: float
    tokens_per_s: float | None
    peak_memory_bytes: list[int] | None  # by rank; only at the steps that are logged
    shown: dict[str, float] = field(default_factory=dict)  # what a step logs with `prog_bar`


@dataclass(frozen=True)
class Validated:
    """A validation has finished."""

    step: int
    scores: dict[str, float]
    samples: int


@dataclass(frozen=True)
class TrainingStarted:
    """A rank has started training, so a stop signal leads to a checkpoint. Every rank sends it."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint has been written."""

    step: int


@dataclass(frozen=True)
class Measured:
    """Final measurements, to merge into `summary.json`."""

    measurements: dict[str, object]


@dataclass(frozen=True)
class NeedsTime:
    """A rank has something to finish when the job ends, and is not to be killed at once."""

    seconds: float


@dataclass(frozen=True)
class Notice:
    """A warning or remark for the user. The same text is shown only once."""

    text: str


@dataclass(frozen=True)
class Printed:
    """A line that the user's own code has printed."""

    text: str


Progress = Planned | Chosen | StagesReady | TrainingStarted | Stepped | Validated | Saved
Event = Progress | Verified | Measured | NeedsTime | Notice | Printed
Send = Callable[[Event], None]
