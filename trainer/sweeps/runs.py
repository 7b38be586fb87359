"""Reads the runs under a folder, finished or not, for a report."""

import contextlib
import csv
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, model_validator

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.values import as_text, dotted
from shoal.trainer.launcher import oom_hints, summary
from shoal.trainer.protocol.planning import NOTHING_FITS, PLANNED_KEYS
from shoal.trainer.sweeps import data_version
from shoal.trainer.sweeps.jobs import RECORD, Record, read_record

Curve = dict[int, float]  # loss by step

STALE = "stale"
_TAGS = ("train/loss", "val/loss")
_IGNORED_KEYS = re.compile(r"run_dir|resume|(logger|plan)\..*")


class Results(BaseModel):
    """The fields of `summary.json` that a report uses."""

    format_version: int
    status: str
    error: str | None = None
    steps: int | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    step_s: float | None = None
    peak_memory_bytes: list[int] | None = None
    train_loss: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    idle_share: list[float] | None = None
    chunks: int | None = None
    checkpoint: str | None = None
    schedule: str | None = None
    metrics: dict[str, float] = {}  # the task's, by their keys

    @model_validator(mode="before")
    @classmethod
    def _collect_metrics(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        numbers = {k: v for k, v in values.items() if isinstance(v, int | float)}
        names = (
            k for k in numbers if k.startswith("val_") and k not in ("val_loss", "val_samples")
        )
        return values | {"metrics": {name: numbers[name] for name in names}}


@dataclass
class Run:
    """One run of a report."""

    name: str
    folder: Path
    results: Results
    record: Record | None
    keys: dict[str, str] = field(default_factory=dict)  # its values of the keys that vary

    @property
    def peak(self) -> int | None:
        """The largest peak memory of any rank, in bytes."""
        return max(self.results.peak_memory_bytes or (), default=None)

    @property
    def reason(self) -> str:
        """Why the run did not finish, on one line and without the frames of a traceback."""
        lines = (self.results.error or "").partition("\nMore is in ")[0].splitlines()
        return " ".join(line for line in lines if not line.startswith((" ", "Traceback")))

    def curves(self) -> dict[str, Curve]:
        """Reads the training and validation loss, from TensorBoard's events and metrics.csv."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        curves: dict[str, Curve] = {tag: {} for tag in _TAGS}
        for file in sorted(self.folder.glob("events.out.tfevents.*")):
            with contextlib.suppress(Exception):  # a damaged file costs only its own points
                for event in LegacyEventFileLoader(str(file)).Load():
                    for value in (value for value in event.summary.value if value.tag in curves):
                        curves[value.tag][event.step] = value.simple_value
        with contextlib.suppress(OSError, ValueError, KeyError, csv.Error):
            lines = (self.folder / "metrics.csv").read_text("utf-8-sig").splitlines()
            for row in csv.DictReader(lines):
                for tag in (tag for tag in _TAGS if row.get(tag)):
                    curves[tag][int(row["step"])] = float(row[tag])
        return curves


def _read_results(folder: Path, record: Record | None) -> Results:
    """Reads a run's results. Without a usable summary.json, their status says why."""

    def placeholder(status: str, error: str | None) -> Results:
        return Results(format_version=summary.FORMAT_VERSION, status=status, error=error)

    error = record and record.error
    try:
        results = Results.model_validate(json.loads((folder / "summary.json").read_bytes()))
    except FileNotFoundError:
        return placeholder(
            "refused" if error else "unfinished", error or "It is running, or was killed."
        )
    except (OSError, ValueError):
        return placeholder("unreadable", "Its summary.json is damaged, or is not one of Shoal's.")
    if results.format_version > summary.FORMAT_VERSION:
        return placeholder("unreadable", "A newer Shoal wrote it. Upgrade to read it.")
    if error and results.status != "failed":
        return placeholder("refused", error)
    if results.status == "failed" and oom_hints.OUT_OF_MEMORY in (results.error or ""):
        results.status = "out of memory"
    if (results.error or "").startswith(NOTHING_FITS):
        results.status = "refused"
    return results


def _settings(run: Run) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError, AttributeError):
        config = yaml.safe_load((run.folder / "config.yaml").read_bytes())
        return {key: as_text(value) for key, value in dotted(config)}
    return run.record.settings if run.record else {}


def _fill_varied_keys(runs: list[Run]) -> None:
    """Fills each run's `keys` with the settings that differ between the runs.

    It compares the sweep's overrides if every run has them, and else the configs.
    """
    is_sweep = all(run.record for run in runs)
    every = [run.record.overrides if run.record and is_sweep else _settings(run) for run in runs]
    known = [own for own in every if own or is_sweep]
    for key in dict.fromkeys(key for own in known for key in own):
        values = {own.get(key) for own in known}
        # Among configs, the keys that only some models have would bury the rest.
        if len(values) > 1 and (is_sweep or not (None in values or _IGNORED_KEYS.fullmatch(key))):
            short = key if is_sweep else re.sub(r"\._target_$|(?<=^strategy)\.name", "", key)
            for run, own in zip(runs, every, strict=True):
                value = own.get(key, "")
                if (
                    value == "auto"
                    and key in PLANNED_KEYS
                    and (chosen := getattr(run.results, key))
                ):
                    value = f"auto ({chosen})"
                run.keys[short] = value.rpartition(".")[2] if "_target_" in key else value


def _mark_stale(runs: list[Run]) -> None:
    known = [run.record.data for run in runs if run.record and run.record.data]
    for run in runs:
        if (record := run.record) is None or run.results.status not in ("finished", "interrupted"):
            continue
        if record.is_stale or (record.data and data_version.has_changed(record.data, known)):
            run.results.status, run.results.error = STALE, "Its data has changed since it ran."


def find_runs(root: Path) -> list[Run]:
    """Returns the runs under `root`, in natural order of their names. Raises if there is none."""
    if not root.is_dir():
        raise ShoalError(f"{root} is not a folder.\nName a sweep's run_dir, or one that has runs.")
    runs = []
    for path, children, files in os.walk(root):
        if RECORD in files or "summary.json" in files or {"config.yaml", "train.log"} <= {*files}:
            folder, record = Path(path), read_record(Path(path))
            name = folder.relative_to(root).as_posix() if folder != root else root.resolve().name
            runs.append(Run(name, folder, _read_results(folder, record), record))
        children[:] = (name for name in children if name != "checkpoints" and name[0] != ".")
    if not runs:
        raise ShoalError(f"There is no run in {root}.\nName a sweep's run_dir, such as runs/DATE.")
    runs.sort(key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(12), run.name))
    _fill_varied_keys(runs)
    _mark_stale(runs)
    return runs
