"""Finds, verifies and prunes a run's checkpoints. Imports no torch.

A checkpoint is written under a hidden name and renamed when it is complete. It is renamed again
before it is deleted. So any step_N was once complete, and its checksums show whether it still is.
"""

import contextlib
import json
import math
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shoal.strategies.errors import ShoalError
from shoal.trainer.protocol.checkpoint import (
    ASSETS,
    FORMAT_VERSION,
    TENSORS,
    Checkpoint,
    CheckpointMetadata,
)
from shoal.trainer.system.files import write_atomically

FOLDER, METADATA = "checkpoints", "checkpoint.json"
_PARTIAL, _TRASH = ".partial", ".doomed"
_NAME = re.compile(r"step_(\d+)")
_BLOCK = 8 << 20


class CheckpointDamaged(ShoalError):
    """A checkpoint has a file that is missing, changed or not in the expected format."""

    def __init__(self, folder: Path, reason: str) -> None:
        self.cause = f"The checkpoint {folder} is damaged: {reason}."
        super().__init__(f"{self.cause}\nCopy it again, or name an earlier one.")


def size_and_crc(file: Path) -> tuple[int, int]:
    """Returns the file's size and CRC-32."""
    size = checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return size, checksum


def _checksum(values: Any) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def write_metadata(folder: Path, metadata: CheckpointMetadata) -> None:
    """Writes `checkpoint.json` atomically, with a checksum of its own contents."""
    values = json.loads(json.dumps(metadata.model_dump()))  # as it will be read
    text = json.dumps(values | {"checksum": _checksum(values)}, indent=1)
    write_atomically(folder / METADATA, text + "\n")


def read(folder: Path) -> Checkpoint:
    """Reads and checks `checkpoint.json`, without looking at the other files."""
    try:
        values = json.loads((folder / METADATA).read_bytes())
        is_newer = values["format_version"] > FORMAT_VERSION
        if not is_newer and values.pop("checksum") == _checksum(values):
            return Checkpoint(folder, CheckpointMetadata.model_validate(values))
    except FileNotFoundError:
        raise CheckpointDamaged(folder, f"{METADATA} is missing") from None
    except OSError as error:
        raise ShoalError(f"Cannot read {error.filename}: {error.strerror}.\nMend that.") from None
    except (ValueError, LookupError, TypeError, RecursionError, ValidationError):
        raise CheckpointDamaged(folder, f"{METADATA} cannot be understood") from None
    if is_newer:
        raise ShoalError(
            f"{folder} has the format {values['format_version']}, and this Shoal reads up to "
            f"{FORMAT_VERSION}.\nUpgrade Shoal."
        )
    raise CheckpointDamaged(folder, f"{METADATA} has been changed")


def read_verified(folder: Path) -> Checkpoint:
    """Reads a checkpoint's metadata, and checks the size and checksum of each of its files."""
    checkpoint = read(folder)

    def check(name: str) -> None:
        file, expected = folder / name, checkpoint.metadata.files[name]
        if not file.is_file():
            raise CheckpointDamaged(folder, f"{name} is missing")
        if (size := file.stat().st_size) != expected[0]:
            raise CheckpointDamaged(folder, f"{name} has {size:,} bytes instead of {expected[0]:,}")
        if size_and_crc(file) != expected:
            raise CheckpointDamaged(folder, f"{name} has the wrong checksum")

    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(check, checkpoint.metadata.files))
    except OSError as error:
        raise ShoalError(f"Cannot read all of {folder}: {error}.\nMend that.") from None
    return checkpoint


def folder_for(run: Path, step: int) -> Path:
    return run / FOLDER / f"step_{step}"


def new_partial_name() -> str:
    """Returns a name to write a checkpoint under, which no earlier one has had.

    Over NFS, another machine may remember where a name led, and so write into a finished one.
    """
    return f"{_PARTIAL}-{secrets.token_hex(8)}"


def partial_folders(run: Path) -> list[Path]:
    return list(run.glob(f"{FOLDER}/{_PARTIAL}-{'[0-9a-f]' * 16}"))


def list_folders(run: Path) -> list[Path]:
    """Returns the run's checkpoint folders, the newest first."""
    found = (folder for folder in run.glob(f"{FOLDER}/step_*") if _NAME.fullmatch(folder.name))
    return sorted(found, key=lambda folder: -int(folder.name.removeprefix("step_")))


def _readable(run: Path) -> Iterator[Checkpoint]:
    for folder in list_folders(run):
        with contextlib.suppress(ShoalError):
            yield read(folder)


def cost_of(checkpoint: Checkpoint) -> float:
    score = checkpoint.metadata.monitored
    return math.inf if score is None else score.cost


def _best_of_each_search(run: Path, up_to: float = math.inf) -> list[Checkpoint]:
    """The best checkpoint of each way in which the run has been validated, the newest way first.

    Scores are comparable only with the same metric, validation data and `limit_val_batches`. Of
    equals the first counts.
    """
    by_validation: dict[Any, list[Checkpoint]] = {}
    for checkpoint in _readable(run):
        own = checkpoint.metadata
        if (score := own.monitored) is not None and checkpoint.step <= up_to:
            limit = own.config.get("trainer", {}).get("limit_val_batches")
            validation = (score.name, score.mode, own.val_fingerprint, str(limit))
            by_validation.setdefault(validation, []).append(checkpoint)
    return [min(reversed(scored), key=cost_of) for scored in by_validation.values()]


def best(run: Path, up_to: float = math.inf) -> Checkpoint | None:
    """Returns the checkpoint with the best `monitor` metric, at or before step `up_to`."""
    return next(iter(_best_of_each_search(run, up_to)), None)


def _newest(folders: list[Path]) -> Checkpoint:
    """Verifies the first. If it is damaged, the error names the newest that is whole."""
    causes, fix = [], "No whole one is left. Copy the run again."
    for folder in folders:
        try:
            checkpoint = read_verified(folder)
        except CheckpointDamaged as damage:
            causes.append(damage.cause)
            continue
        if not causes:
            return checkpoint
        fix = f"Name {folder} instead, the newest that is whole; resume=auto finds it itself."
        break
    raise ShoalError("\n".join([*causes, fix]))


def find(named: str | Path) -> Checkpoint:
    """Finds and verifies a checkpoint, given its folder, its run's, or RUN/checkpoints/best.

    A run's folder means its newest checkpoint.
    """
    path = Path(named).expanduser()
    if path.parts[-2:] == (FOLDER, "best") and not path.exists():
        if (lowest := best(path.parents[1])) is None:
            raise ShoalError(
                f"No checkpoint of {path.parents[1]} has a validation loss.\nName the run itself."
            )
        return read_verified(lowest.folder)
    if (path / METADATA).exists() or (path / TENSORS).is_dir():
        return read_verified(path)
    if folders := list_folders(path) or (list_folders(path.parent) if path.name == FOLDER else []):
        return _newest(folders)
    fault = "holds no checkpoint" if path.exists() else "does not exist"
    inside = sorted(path.glob(f"*/{FOLDER}/step_*"))
    fix = (
        f"Try {inside[-1].parents[1]}." if inside else "Name a run's folder, as in runs/DATE_TIME."
    )
    raise ShoalError(f"{named} {fault}.\n{fix}")


def _is_all_shoals(checkpoint: Checkpoint) -> bool:
    folder, own = checkpoint.folder, {*checkpoint.metadata.files, METADATA, TENSORS, ASSETS}
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    others = (name for name in names if name not in own and not name.endswith(_PARTIAL))
    return not folder.is_symlink() and not any(others)


def prune(run: Path, keep: int) -> None:
    """Deletes the checkpoints but the newest `keep`, and the best of each search.

    A folder stays if it is a link, or has any file that Shoal did not write.
    """
    kept = {checkpoint.folder for checkpoint in _best_of_each_search(run)}
    for checkpoint in list(_readable(run))[keep:]:
        with contextlib.suppress(OSError):  # a failed deletion must not end the run
            if checkpoint.folder not in kept and _is_all_shoals(checkpoint):
                shutil.rmtree(trash := run / FOLDER / _TRASH, ignore_errors=True)
                shutil.rmtree(checkpoint.folder.rename(trash))


def clear_leftovers(run: Path) -> None:
    """Deletes what an interrupted save or deletion has left."""
    for folder in (*partial_folders(run), run / FOLDER / _TRASH):
        shutil.rmtree(folder, ignore_errors=True)


def is_here(checkpoint: Checkpoint) -> bool:
    """Whether this machine sees the same checkpoint at the checkpoint's path."""
    try:
        return read(checkpoint.folder).metadata.files == checkpoint.metadata.files
    except ShoalError:
        return False
