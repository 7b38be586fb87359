"""Assigns a folder to each job of a sweep: the one that it had before, or else a free one.

Hydra numbers the jobs, and the numbers shift when a sweep gains a value. So each folder has a
`job.json` that says which job it is, and why that job did not finish.
"""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from pydantic import BaseModel

from shoal.trainer.system.files import locked, write_atomically

FORMAT_VERSION = 1
RECORD = "job.json"


class Record(BaseModel):
    """The content of `job.json`."""

    format_version: int = FORMAT_VERSION
    overrides: dict[str, str]
    settings: dict[str, str]  # the config that they composed, by dotted key
    launch: str  # identifies the command that last claimed this job
    number: int | None = None  # among that command's jobs
    error: str | None = None

    def is_sibling_of(self, other: "Record") -> bool:
        """Whether it is another job of the same command. A requeued job meets its own record."""
        return self.launch == other.launch and self.number != other.number

    def is_same_job(self, other: "Record", only: Collection[str] | None) -> bool:
        """Compares the overrides in `only`, or if that is None, all overrides and settings."""
        if only is not None:
            return all(self.overrides.get(key) == other.overrides.get(key) for key in only)
        shared = self.settings.keys() & other.settings.keys()  # a release may add keys
        return self.overrides == other.overrides and all(
            self.settings[key] == other.settings[key] for key in shared
        )


def read_record(folder: Path) -> Record | None:
    with contextlib.suppress(OSError, ValueError):
        return Record.model_validate(json.loads((folder / RECORD).read_bytes()))
    return None


@dataclass
class Slot:
    """The folder that a job has claimed, and its record."""

    folder: Path
    record: Record
    is_restart: bool = False  # an earlier command has started this job here
    finished: dict[str, Any] | None = None  # the summary of a job that need not run

    def write(self, error: str | None = None) -> None:
        self.record.error = error
        write_atomically(
            self.folder / RECORD, json.dumps(self.record.model_dump(), indent=2) + "\n"
        )


def _finished_summary(folder: Path) -> dict[str, Any] | None:
    """Returns the folder's summary if its run has finished."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary = dict(json.loads((folder / "summary.json").read_bytes()))
        return summary if summary.get("status") == "finished" else None
    return None


def _candidate_folders(wanted: Path) -> Iterator[Path]:
    """Yields `wanted`, and then numbered alternatives to it."""
    yield wanted
    for number in itertools.count(2 * (not wanted.name.isdecimal())):
        yield wanted.with_name(
            f"{number}" if wanted.name.isdecimal() else f"{wanted.name}-{number}"
        )


def _find(wanted: Path, record: Record, swept: Collection[str] | None) -> Slot:
    """Finds the job's earlier folder, by an exact match or else by `swept`; or a free one."""
    folders = [wanted, *sorted(path.parent for path in wanted.parent.glob(f"*/{RECORD}"))]
    earlier = {f: old for f in folders if (old := read_record(f)) and not old.is_sibling_of(record)}
    if swept is not None:
        every = [old.overrides for folder in folders if (old := read_record(folder))]
        keys = {key for own in every for key in own if not key.startswith("trainer.max_")}
        swept = {*swept, *(key for key in keys if len({own.get(key) for own in every}) > 1)}
    for only in (None, swept):
        for folder, old in earlier.items():
            if old.is_same_job(record, only):
                is_done = only is None and old.error is None
                return Slot(folder, record, True, _finished_summary(folder) if is_done else None)
    if swept is not None and not (wanted / RECORD).exists():  # no record: match by job number
        return Slot(wanted, record)
    taken = (RECORD, "config.yaml", "checkpoints")
    return Slot(
        next(f for f in _candidate_folders(wanted) if not any((f / n).exists() for n in taken)),
        record,
    )


def claim(wanted: Path, record: Record, swept: Collection[str] | None) -> Slot:
    """Finds the job's folder, and writes its record there. `wanted` is the one that Hydra chose.

    `swept` is given under `resume=auto` and after a requeue. The keys that are or were swept are
    then enough to identify a job.
    """
    with locked(wanted.parent / ".sweep.lock", -1):  # a launcher plugin may run jobs in parallel
        slot = _find(wanted, record, swept)
        slot.folder.mkdir(exist_ok=True)
        slot.write()
        with contextlib.suppress(OSError):
            wanted.rmdir()  # Hydra has made it, and it may have stayed empty
    return slot


class NoteFolder(Callback):
    """A Hydra callback that records the sweep's folder, for the report at its end.

    The jobs cannot do that, since they may run on other machines.
    """

    folder: Path | None = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        NoteFolder.folder = Path(str(config.hydra.sweep.dir)).absolute()
