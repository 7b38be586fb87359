"""One run, as the launcher sees it: claim a folder, check, start the ranks, and sum up.

This process imports neither torch nor the user's code, so a sweep's jobs share no state.
"""

import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shoal.strategies.errors import ShoalError
from shoal.trainer import schema, summary
from shoal.trainer.display import Display
from shoal.trainer.events import Event, Notice
from shoal.trainer.launch import WorkerFailed, launch
from shoal.trainer.plan import Plan


def _claim(wanted: Path, may_rename: bool) -> Path:
    """A folder that no other run has: the one who creates its config.yaml owns it."""
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / "config.yaml").touch(exist_ok=False)
        except FileExistsError:
            if may_rename:
                continue
            raise ShoalError(
                f"{folder} already has a config.yaml, and a run never overwrites another.\n"
                "Try another run_dir, or remove that folder."
            ) from None
        return folder
    raise AssertionError


def _resolve(config: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ShoalError(
            f"{error.full_key} has no value: {reason}\nSet {error.full_key}."
        ) from None


def _check(config: DictConfig, keys: set[str], display: Display) -> Plan:
    parsed = schema.parse(_resolve(config))
    try:
        [plan] = launch("shoal.trainer.preflight:preflight", [(parsed, keys)], display.show)
    except WorkerFailed as failure:
        if failure.mistake:
            raise
        raise ShoalError(f"The check before the run failed.\n{failure}") from None
    assert isinstance(plan, Plan)
    return plan


def _train(plan: Plan, figures: summary.Summary, display: Display) -> None:
    def on_event(event: Event) -> None:
        summary.update(figures, event)
        display.show(event)

    with tempfile.TemporaryDirectory(prefix="shoal-") as scratch:
        jobs = [(plan, rank, f"{scratch}/store") for rank in range(plan.placement.ranks)]
        try:
            on_cuda = plan.placement.accelerator == "cuda"
            launch("shoal.trainer.worker:train_rank", jobs, on_event, on_cuda)
        except WorkerFailed as failure:
            log = Path(plan.config.run_dir, "logs", f"rank{failure.rank}.log")
            log.parent.mkdir(exist_ok=True)
            with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(failure.details)
            if failure.mistake:
                raise
            raise ShoalError(f"Rank {failure.rank} failed.\n{failure}\nMore is in {log}") from None


def run(config: DictConfig, overrides: Sequence[str], notices: Sequence[str]) -> summary.Summary:
    """Raises ShoalError if the job is refused or fails. A refused job leaves nothing behind."""
    start = time.monotonic()
    keys = {override.partition("=")[0].lstrip("+~") for override in overrides}
    folder = _claim(Path(config.run_dir), may_rename="run_dir" not in keys)
    config.run_dir = str(folder)
    display = Display()
    try:
        for text in notices:
            display.show(Notice(text))
        plan = _check(config, keys, display)
    except BaseException:
        (folder / "config.yaml").unlink()
        raise
    text = yaml.safe_dump(plan.config.model_dump(), sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(text, encoding="utf-8")

    figures = summary.begin(plan)
    display.begin(plan)
    try:
        _train(plan, figures, display)
        figures["status"] = "finished"
    except KeyboardInterrupt:
        figures["status"] = "interrupted"
        raise
    except ShoalError as error:
        figures["error"] = str(error)
        raise
    finally:
        figures["wall_s"] = time.monotonic() - start
        summary.write(figures, folder)
        display.end(figures)
    return figures
