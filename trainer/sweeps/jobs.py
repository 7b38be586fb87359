"""Assigns a folder to each job of a sweep: the one that it had before, or else a free one.

Hydra numbers the jobs, and the numbers shift when a sweep gains a value. So each folder has a
`job.json` that says which job it is, and why that job did not finish.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from pydantic import BaseModel

from shoal.trainer.launcher.run_folder import foreign_files
from shoal.trainer.sweeps import data_version
from shoal.trainer.sweeps.data_version import DataVersion
from shoal.trainer.system import own_files
from shoal.trainer.system.files import locked

FORMAT_VERSION = 1
RECORD, _LOCK = "job.json", ".sweep.lock"


class Record(BaseModel):
    """The content of `job.json`."""

    format_version: int = FORMAT_VERSION
    overrides: dict[str, str]
    settings: dict[str, str]  # the config that they composed, by dotted key
    launch: str  # identifies the command that last claimed this job
    number: int | None = None  # among that command's jobs
    error: str | None = None
    data: DataVersion | None = None  # Shoal 0.1.0 wrote none
    is_stale: bool = False  # a later command has found other data under the same settings

    @property
    def data_settings(self) -> dict[str, str]:
        return {k: v for k, v in self.settings.items() if k.split(".")[0] in ("data", "seed")}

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


def _write_record(folder: Path, record: Record) -> None:
    own_files.publish(folder / RECORD, json.dumps(record.model_dump(), indent=2) + "\n")


def _records(sweep: Path) -> dict[Path, Record]:
    folders = sorted(path.parent for path in sweep.glob(f"*/{RECORD}"))
    return {folder: record for folder in folders if (record := read_record(folder))}


def data_versions(sweep: Path) -> list[DataVersion]:
    return [record.data for record in _records(sweep).values() if record.data]


def _mark_stale(sweep: Path, new: Record) -> None:
    """Marks the jobs with the data settings of `new`, by whether they had the same data."""
    for folder, old in _records(sweep).items():
        before, now = old.data_settings, new.data_settings
        if new.data is None or any(before[key] != now[key] for key in before.keys() & now.keys()):
            continue
        if old.data is None:
            is_stale = old.is_stale or data_version.has_newer_file(new.data, folder / "config.yaml")
        else:
            is_stale = not old.data.is_same(new.data)
        if is_stale != old.is_stale:
            _write_record(folder, old.model_copy(update={"is_stale": is_stale}))


@dataclass
class Slot:
    """The folder that a job has claimed, and its record."""

    folder: Path
    record: Record
    is_restart: bool = False  # an earlier command has started this job here
    finished: dict[str, Any] | None = None  # the summary of a job that need not run
    replaces: Path | None = None  # the folder in which the job ran on other data

    def write(self, error: str | None = None) -> None:
        self.record.error = error
        _write_record(self.folder, self.record)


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


def _is_free(folder: Path) -> bool:
    is_taken = any(os.path.lexists(folder / n) for n in (RECORD, "config.yaml", "checkpoints"))
    return not (is_taken or folder.is_file() or any(foreign_files(folder)))


def _find(wanted: Path, record: Record, swept: Collection[str] | None) -> Slot:
    """Finds the job's earlier folder, by an exact match or else by `swept`; or a free one."""
    records = dict(sorted(_records(wanted.parent).items(), key=lambda pair: pair[0] != wanted))
    earlier = {folder: old for folder, old in records.items() if not old.is_sibling_of(record)}
    stale = [folder for folder, old in earlier.items() if old.is_stale]
    if swept is not None:
        every = [old.overrides for old in records.values()]
        keys = {key for own in every for key in own if not key.startswith("trainer.max_")}
        swept = {*swept, *(key for key in keys if len({own.get(key) for own in every}) > 1)}
    for only in (None, swept):
        for folder, old in earlier.items():
            if folder not in stale and old.is_same_job(record, only):
                is_done = only is None and old.error is None
                return Slot(folder, record, True, _finished_summary(folder) if is_done else None)
    replaced = None
    for folder in (each for each in stale if earlier[each].is_same_job(record, swept)):
        is_done = earlier[folder].is_same_job(record, None) and bool(_finished_summary(folder))
        if swept is not None and not is_done:  # it is to go on, as a resumed run does on new data
            return Slot(folder, record, True)
        replaced = folder
    if swept is not None and not replaced and not os.path.lexists(wanted / RECORD):
        return Slot(wanted, record)  # no record: match by job number
    return Slot(next(filter(_is_free, _candidate_folders(wanted))), record, replaces=replaced)


def claim(wanted: Path, record: Record, swept: Collection[str] | None) -> Slot:
    """Finds the job's folder, and writes its record there. `wanted` is the one that Hydra chose.

    `swept` is given under `resume=auto` and after a requeue. The keys that are or were swept are
    then enough to identify a job.
    """
    with locked(wanted.parent / _LOCK, -1):  # a launcher plugin may run jobs in parallel
        _mark_stale(wanted.parent, record)
        slot = _find(wanted, record, swept)
        slot.folder.mkdir(exist_ok=True)
        slot.write()
        with contextlib.suppress(OSError):
            wanted.rmdir()  # Hydra has made it, and it may have stayed empty
    return slot


class FolderRefused(BaseException):
    """Ends a sweep from a Hydra callback, where an `Exception` would become a warning."""


class NoteFolder(Callback):
    """A Hydra callback that records the sweep's folder, for the report at its end.

    The jobs cannot do that, since they may run on other machines.
    """

    folder: Path | None = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = NoteFolder.folder = Path(str(config.hydra.sweep.dir)).absolute()
        kinds = {_LOCK: ".lock", "multirun.yaml": None}  # Hydra would replace the last ones
        if "optuna" in str(config.hydra.sweeper.get("_target_")):
            kinds["optimization_results.yaml"] = None
        for name in (name for name in kinds if own_files.is_foreign(folder / name, kinds[name])):
            raise FolderRefused(own_files.in_the_way(folder / name))
