"""Which checkpoints a run has, and whether they are whole. Imports no torch.

A checkpoint is written under a hidden name and renamed when it is complete. It is renamed again
before it is deleted. So whatever is called step_N was once whole, and its checksums say if it is.
"""

import contextlib
import json
import math
import os
import re
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from shoal.strategies.errors import ShoalError
from shoal.trainer.schema import Whole

FORMAT_VERSION = 1
FOLDER, FACTS, TENSORS, ASSETS = "checkpoints", "checkpoint.json", "tensors", "assets"
PARTIAL, _DOOMED = ".partial", ".doomed"
_NAME = re.compile(r"step_(\d+)")
_BLOCK = 8 << 20

_FileName = Annotated[str, Field(pattern=rf"^({TENSORS}|{ASSETS})/[\w.-]+$")]


class Position(BaseModel):
    """Between two optimizer steps."""

    step: Whole = 0
    epoch: Whole = 0
    batch: Whole = 0  # done in that epoch
    batches: Whole = 0  # done in all


class Facts(BaseModel):
    """What `checkpoint.json` holds."""

    format_version: int = FORMAT_VERSION
    position: Position
    train_loss: float | None
    val_loss: float | None
    config: dict[str, Any]
    classes: list[str] | None
    data_fingerprint: str | None
    val_fingerprint: str | None = None
    awaits_validation: bool = False  # one was due at this step, and has not ended
    stopped_early: bool = False  # by a callback, or trainer.max_time
    stages: int | None
    balance: list[int] | None
    choice: dict[str, Any] | None = None  # the ranks, and what `auto` came to on them
    versions: dict[str, str]
    values: dict[str, Any]  # the state that is not among the tensors, as `plain` packs it
    files: dict[_FileName, tuple[int, int]]  # size and CRC-32

    def is_validated_as(self, fingerprint: str | None, limit: Any) -> bool:
        own_limit = self.config.get("trainer", {}).get("limit_val_batches")
        return (self.val_fingerprint, own_limit) == (fingerprint, limit)


class Damaged(ShoalError):
    def __init__(self, folder: Path, reason: str) -> None:
        self.cause = f"The checkpoint {folder} is damaged: {reason}."
        super().__init__(f"{self.cause}\nCopy it again, or name an earlier one.")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    facts: Facts

    @property
    def step(self) -> int:
        return self.facts.position.step


def measure(file: Path) -> tuple[int, int]:
    size = checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return size, checksum


def sync(path: Path) -> None:
    """Makes a file, or the names in a folder, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot do it for a folder
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(values: Any) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def write_facts(folder: Path, facts: Facts) -> None:
    values = json.loads(json.dumps(facts.model_dump()))  # as it will be read
    text = json.dumps(values | {"checksum": _checksum(values)}, indent=1)
    write_atomically(folder / FACTS, text + "\n")


def read(folder: Path) -> Checkpoint:
    """With no look at the other files."""
    try:
        values = json.loads((folder / FACTS).read_bytes())
        is_newer = values["format_version"] > FORMAT_VERSION
        if not is_newer and values.pop("checksum") == _checksum(values):
            return Checkpoint(folder, Facts.model_validate(values))
    except FileNotFoundError:
        raise Damaged(folder, f"{FACTS} is missing") from None
    except OSError as error:
        raise ShoalError(f"Cannot read {error.filename}: {error.strerror}.\nMend that.") from None
    except (ValueError, LookupError, TypeError, RecursionError, ValidationError):
        raise Damaged(folder, f"{FACTS} cannot be understood") from None
    if is_newer:
        raise ShoalError(
            f"{folder} has the format {values['format_version']}, and this Shoal reads up to "
            f"{FORMAT_VERSION}.\nUpgrade Shoal."
        )
    raise Damaged(folder, f"{FACTS} has been changed")


def verified(folder: Path) -> Checkpoint:
    checkpoint = read(folder)

    def check(name: str) -> None:
        file, expected = folder / name, checkpoint.facts.files[name]
        if not file.is_file():
            raise Damaged(folder, f"{name} is missing")
        if (size := file.stat().st_size) != expected[0]:
            raise Damaged(folder, f"{name} has {size:,} bytes instead of {expected[0]:,}")
        if measure(file) != expected:
            raise Damaged(folder, f"{name} has the wrong checksum")

    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(check, checkpoint.facts.files))
    except OSError as error:
        raise ShoalError(f"Cannot read all of {folder}: {error}.\nMend that.") from None
    return checkpoint


def folder_for(run: Path, step: int) -> Path:
    return run / FOLDER / f"step_{step}"


def listed(run: Path) -> list[Path]:
    """The newest first."""
    found = (folder for folder in run.glob(f"{FOLDER}/step_*") if _NAME.fullmatch(folder.name))
    return sorted(found, key=lambda folder: -int(folder.name.removeprefix("step_")))


def best(run: Path, up_to: float = math.inf) -> Checkpoint | None:
    """The one with the lowest validation loss, of those validated as the newest such one was."""
    scored = []
    for folder in listed(run):
        with contextlib.suppress(ShoalError):
            if (checkpoint := read(folder)).facts.val_loss is not None and checkpoint.step <= up_to:
                scored.append(checkpoint)
    if not scored:
        return None
    newest = scored[0].facts
    way = (newest.val_fingerprint, newest.config.get("trainer", {}).get("limit_val_batches"))
    alike = (each for each in scored if each.facts.is_validated_as(*way))
    return min(alike, key=lambda each: each.facts.val_loss or 0.0)


def find(named: str | Path) -> Checkpoint:
    """From the name of a run, of one of its checkpoints, or RUN/checkpoints/best."""
    path = Path(named).expanduser()
    if path.parts[-2:] == (FOLDER, "best") and not path.exists():
        if (lowest := best(path.parents[1])) is None:
            raise ShoalError(
                f"No checkpoint of {path.parents[1]} has a validation loss.\nName the run itself."
            )
        return verified(lowest.folder)
    if (path / FACTS).exists() or (path / TENSORS).is_dir():
        return verified(path)
    if folders := listed(path) or (listed(path.parent) if path.name == FOLDER else []):
        try:
            return verified(folders[0])
        except Damaged as damage:
            fix = f"Try {folders[1]}, the one before." if folders[1:] else "Copy it again."
            raise ShoalError(f"{damage.cause}\n{fix}") from None
    fault = "holds no checkpoint" if path.exists() else "does not exist"
    inside = sorted(path.glob(f"*/{FOLDER}/step_*"))
    fix = (
        f"Try {inside[-1].parents[1]}." if inside else "Name a run's folder, as in runs/DATE_TIME."
    )
    raise ShoalError(f"{named} {fault}.\n{fix}")


def prune(run: Path, keep: int) -> None:
    """Leaves the newest `keep`, and the best."""
    lowest = best(run)
    for folder in listed(run)[keep:]:
        if lowest is None or folder != lowest.folder:
            shutil.rmtree(doomed := run / FOLDER / _DOOMED, ignore_errors=True)
            with contextlib.suppress(OSError):  # no reason to end a run
                folder.unlink() if folder.is_symlink() else shutil.rmtree(folder.rename(doomed))


def clear_leftovers(run: Path) -> None:
    for name in (PARTIAL, _DOOMED):
        shutil.rmtree(run / FOLDER / name, ignore_errors=True)
