"""`shoal train`, and Hydra under it, which `shoal eval` and `shoal plan` go through too."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
from omegaconf import DictConfig

import shoal.conf  # noqa: F401 (it gives Hydra the defaults, wherever the primary config is)
from shoal.trainer.commands import report
from shoal.trainer.commands.hydra_job import HydraJob, add_cwd_to_path, follows, print_error
from shoal.trainer.config import overrides
from shoal.trainer.config.hydra_errors import explain
from shoal.trainer.config.units import near
from shoal.trainer.launcher import restarts
from shoal.trainer.sweeps.jobs import NoteFolder
from shoal.trainer.system import signals

INTERRUPTED = 130


def _hydras_folder(action: str) -> AbstractContextManager[str | None]:
    """Only the launcher that leads a run makes a folder. Any other's Hydra gets a scratch one."""
    return TemporaryDirectory(prefix="shoal-") if follows() or action == "plan" else nullcontext()


def _close_sweep(folder: Path, entry: HydraJob) -> None:
    print(flush=True)
    records = (run.record for run in report.report(folder) if run.record)
    entry.has_failed |= any(r.error for r in records if r.launch == entry.launch)
    if (results := folder / "optimization_results.yaml").exists():
        print(f"The sweeper's best is in {near(results)}")


def _run_hydra(action: str) -> bool:
    """Whether all went well."""

    @hydra.main(config_path="pkg://shoal.conf", config_name="config", version_base="1.3")
    def objective(config: DictConfig) -> Any:
        return entry(config)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors arrive here, instead of on screen
    words, NoteFolder.folder = sys.argv[1:], None
    scoring = time.strftime("eval_%Y-%m-%d_%H-%M-%S") if action == "eval" else None
    if name := scoring or restarts.stable_run_name(words):
        os.environ["SHOAL_RUN_NAME"] = name
    try:
        with _hydras_folder(action) as scratch:
            sys.argv[1:] = overrides.prepare(words, scratch)
            entry = HydraJob(action, words, sys.argv[1:])
            objective()
            if NoteFolder.folder is not None and scratch is None:
                _close_sweep(NoteFolder.folder, entry)
    except KeyboardInterrupt:
        if signals.request.signal == signal.SIGUSR1 and not follows():
            restarts.requeue()
        sys.exit(INTERRUPTED)
    return not entry.has_failed


def run(action: str) -> None:
    """Runs the jobs that `sys.argv` describes. `action` is train, eval or plan."""
    add_cwd_to_path()
    try:
        with signals.in_launcher():
            went_well = _run_hydra(action)
    except Exception as error:
        if (message := explain(error, sys.argv[1:])) is None:
            raise
        print_error(message)
        sys.exit(1)
    if not went_well:
        sys.exit(1)


def main(words: Sequence[str]) -> None:
    sys.argv[:] = ["shoal train", *words]
    run("train")
