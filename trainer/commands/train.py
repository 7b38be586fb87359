"""The `shoal train` command, and the Hydra entry point that `eval`, `plan` and `verify` share."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import hydra
from omegaconf import DictConfig

import shoal.conf  # noqa: F401 (it gives Hydra the defaults, wherever the primary config is)
from shoal.strategies.errors import ShoalError
from shoal.trainer.commands import report, run_config
from shoal.trainer.commands.hydra_job import HydraJob, is_follower, print_error
from shoal.trainer.config import import_path
from shoal.trainer.config.hydra_errors import explain
from shoal.trainer.config.units import near
from shoal.trainer.launcher import restarts
from shoal.trainer.launcher.job import DRY_RUNS
from shoal.trainer.sweeps.jobs import FolderRefused, NoteFolder
from shoal.trainer.system import signals
from shoal.trainer.system.output import forgiving_streams

INTERRUPTED = 130  # the exit code


class Outcome(NamedTuple):
    summaries: list[dict[str, Any]]  # of the jobs that have finished
    errors: list[str]
    is_interrupted: bool = False


def _scratch_folder(action: str) -> AbstractContextManager[str | None]:
    """Gives Hydra a temporary output folder in a follower or a dry run, and else None.

    Only the leader of a run creates the run folder.
    """
    is_scratch = is_follower() or action in DRY_RUNS
    return TemporaryDirectory(prefix="shoal-") if is_scratch else nullcontext()


def _report_sweep(folder: Path, entry: HydraJob) -> None:
    """Writes a finished sweep's report, and records in `entry` whether any job failed."""
    print(flush=True)
    records = (run.record for run in report.report(folder) if run.record)
    entry.errors += [r.error for r in records if r.error and r.launch == entry.launch]
    if (results := folder / "optimization_results.yaml").exists():
        print(f"The sweeper's best is in {near(results)}")


def _run_hydra(action: str, prints_errors: bool) -> Outcome:
    """Runs the job or the sweep under Hydra."""

    @hydra.main(config_path="pkg://shoal.conf", config_name="config", version_base="1.3")
    def objective(config: DictConfig) -> Any:
        return entry(config)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises its errors instead of printing them
    args, NoteFolder.folder = sys.argv[1:], None
    eval_name = time.strftime("eval_%Y-%m-%d_%H-%M-%S") if action == "eval" else None
    if name := eval_name or restarts.stable_run_name(args):
        os.environ["SHOAL_RUN_NAME"] = name
    try:
        with _scratch_folder(action) as scratch:
            sys.argv[1:] = run_config.prepare(args, scratch)
            entry = HydraJob(action, args, sys.argv[1:], prints_errors)
            objective()
            if NoteFolder.folder is not None and scratch is None:
                _report_sweep(NoteFolder.folder, entry)
    except FolderRefused as refusal:
        raise ShoalError(str(refusal)) from None
    except KeyboardInterrupt:
        if signals.stop_request.signal in signals.REQUEUE_SIGNALS and not is_follower():
            restarts.requeue()
        return Outcome([], [], is_interrupted=True)
    finally:
        if name:
            del os.environ["SHOAL_RUN_NAME"]
    return Outcome(entry.summaries, entry.errors)


def outcome_of(action: str, prints_errors: bool = True) -> Outcome:
    """Runs the jobs that `sys.argv` describes. `action` is train, eval, plan or verify."""
    if not import_path.opens_saved_files(sys.argv[1:]):
        import_path.add_working_folder()
    try:
        with signals.launcher_handlers(), forgiving_streams():
            return _run_hydra(action, prints_errors)
    except Exception as error:
        if (message := explain(error, sys.argv[1:])) is None:
            raise
        print_error(message) if prints_errors else None
        return Outcome([], [message])


def run(action: str) -> None:
    outcome = outcome_of(action)
    if outcome.is_interrupted or outcome.errors:
        sys.exit(INTERRUPTED if outcome.is_interrupted else 1)


def main(args: Sequence[str]) -> None:
    sys.argv[:] = ["shoal train", *args]
    run("train")
