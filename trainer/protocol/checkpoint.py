"""The records that describe a checkpoint. docs/checkpoints.md gives their stored form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from shoal.trainer.config.schema import Whole

FORMAT_VERSION = 1

TENSORS, ASSETS = "tensors", "assets"  # the folders within a checkpoint
ASSET_NAME = r"[\w.-]+"

_FileName = Annotated[str, Field(pattern=rf"^({TENSORS}|{ASSETS})/{ASSET_NAME}$")]


class Position(BaseModel):
    """How far a run has trained, at a point between two optimizer steps."""

    step: Whole = 0
    epoch: Whole = 0
    batch: Whole = 0  # batches done in that epoch
    batches: Whole = 0  # batches done in all epochs


class Score(BaseModel):
    """The value of the `monitor` metric in one validation."""

    name: str = "val_loss"
    value: float
    mode: str = "min"  # or max

    @property
    def cost(self) -> float:
        """The lower, the better."""
        return self.value if self.mode == "min" else -self.value


class CheckpointMetadata(BaseModel):
    """What `checkpoint.json` holds."""

    format_version: int = FORMAT_VERSION
    position: Position
    train_loss: float | None
    val_loss: float | None
    score: Score | None = None  # Shoal 0.1.0 wrote none, and went by `val_loss`
    config: dict[str, Any]
    classes: list[str] | None
    data_fingerprint: str | None
    val_fingerprint: str | None = None
    awaits_validation: bool = False  # a validation was due at this step, and has not finished
    stopped_early: bool = False  # by a callback, or trainer.max_time
    stages: int | None  # ranks in one pipeline
    balance: list[int] | None  # layers in each stage
    choice: dict[str, Any] | None = None  # the world size, and the `PLANNED_KEYS` that ran on it
    working_folder: str | None = None  # from which the config's relative paths lead
    base_checksum: int | None = None  # of the frozen weights, which a checkpoint of LoRA leaves out
    versions: dict[str, str]
    values: dict[str, Any]  # the state that is not among the tensors, as `json_codec` packs it
    files: dict[_FileName, tuple[int, int]]  # size and CRC-32

    @property
    def monitored(self) -> Score | None:
        return self.score or (None if self.val_loss is None else Score(value=self.val_loss))

    @property
    def label_type(self) -> str | None:
        """Of a run on labelled texts, or of a reward model."""
        return self.config["data"].get("label_type") or self.config["model"].get("label_type")

    def has_same_validation(self, fingerprint: str | None, limit: Any) -> bool:
        """Whether the run validated on the same data, with the same `limit_val_batches`."""
        own_limit = self.config.get("trainer", {}).get("limit_val_batches")
        return (self.val_fingerprint, own_limit) == (fingerprint, limit)


class LoadOptions(BaseModel):
    """How a run's model is built again."""

    trust_checkpoint: bool = False
    # Where the base model of LoRA is now.
    base_name: Annotated[str | None, Field(alias="model.name")] = None
    init_from: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk, and its parsed metadata."""

    folder: Path
    metadata: CheckpointMetadata

    @property
    def step(self) -> int:
        return self.metadata.position.step
