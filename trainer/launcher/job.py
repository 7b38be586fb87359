"""Runs one job: claims a folder, runs the preflight check, starts the ranks, and writes a summary.

This process never imports the user's code, so a sweep's jobs share no state.
"""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import catalog, resume_config, trust
from shoal.trainer.config.schema import Config
from shoal.trainer.config.validation import parse, resolve
from shoal.trainer.launcher import oom_hints, plan_report, summary
from shoal.trainer.launcher.display import Display, resume_override
from shoal.trainer.launcher.processes import RankStuck, WorkerFailed, launch
from shoal.trainer.launcher.run_folder import RunFolder
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.protocol.events import (
    Chosen,
    Event,
    Notice,
    Planned,
    Printed,
    Send,
    TrainingStarted,
    Verified,
)
from shoal.trainer.protocol.planning import PlanResult, Prediction, nothing_fits_message
from shoal.trainer.protocol.run_spec import (
    JobRequest,
    Placement,
    RendezvousInfo,
    RunSpec,
    StartPoint,
)
from shoal.trainer.system import signals
from shoal.trainer.system.terminal import printable

DRY_RUNS = ("plan", "verify")  # the actions that leave no run folder


class Command(NamedTuple):
    """What the command line asks of a job, beyond its config."""

    keys: set[str]  # the config keys that it sets
    swept: set[str]  # those of them that differ between a sweep's jobs
    action: str = "train"  # or eval, plan or verify
    args: Sequence[str] = ()  # the arguments, as they were typed
    is_restart: bool = False  # requeued, or part of a sweep that is run again
    finished: summary.Summary | None = None  # the summary of a job that need not run again
    stated: frozenset[str] = frozenset()  # the keys that the user's own config files set


class Interrupted(KeyboardInterrupt):
    """The ranks have saved a checkpoint and stopped, because of a signal."""


class Job:
    """A job with a single launcher. `ClusterJob` overrides the steps that involve several."""

    def __init__(self, config: DictConfig, command: Command) -> None:
        self.config = config
        self.command = command
        self.keys, self.is_eval = command.keys, command.action == "eval"
        self.plan_only, self._verifies = command.action == "plan", command.action == "verify"
        self.start: StartPoint | None = None
        self._start_is_own = False  # whether `start` was found in the job's own folder
        self._named: Checkpoint | None = None  # the one that `resume` names, once verified
        self.display = Display()
        self._chosen: Prediction | None = None  # for strategy=auto

    def settings(self) -> Config:
        """Returns the validated config: the command's, laid over the start checkpoint's if any."""
        given = resolve(self.config)
        if self.start is None:
            return parse(given)
        checkpoint = self.start.checkpoint
        overlay = resume_config.overlay_for_scoring if self.is_eval else resume_config.overlay
        values = overlay(resume_config.saved_config(checkpoint), given, self.keys)
        if given.get("trust_checkpoint") is not True:
            trust.check(values, checkpoint, given)
        config = parse(values)
        if not self.is_eval:
            swept = self.command.swept if self._start_is_own else ()
            resume_config.refuse_other_job(checkpoint, config, swept)
            resume_config.refuse_changes(checkpoint, config)
        return config

    def send(self, event: Event) -> None:
        self.display.show(event)

    def _notify(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.send(Notice(text))

    def watch(self) -> bool:
        """Returns whether another launcher's rank has timed out. `launch` polls it."""
        return False

    def root_cause(self, error: BaseException) -> BaseException:
        """Returns the error to record and show, given the one that ended the run here."""
        return error

    def name_rank(self, failure: WorkerFailed) -> str:
        return f"Rank {failure.rank}"

    @contextlib.contextmanager
    def rendezvous_info(self, spec: RunSpec) -> Iterator[RendezvousInfo]:
        """Yields where the ranks rendezvous: for a single launcher, a temporary file store."""
        with tempfile.TemporaryDirectory(prefix="shoal-") as scratch:
            yield RendezvousInfo(f"{scratch}/store", spec.config.run_dir)

    def call_preflight(self, function: str, argument: Any) -> Any:
        """Calls a function of `worker/preflight.py` in a new process, and returns its result."""
        path = f"shoal.trainer.worker.preflight:{function}"
        try:
            return launch(path, [[argument]], self.send, watch=self.watch)[0]
        except WorkerFailed as failure:
            if failure.is_user_error:
                raise
            raise ShoalError(f"The check before the run failed.\n{failure}") from None

    def preflight(self, config: Config, placement: Placement | None) -> RunSpec:
        keys, choice = frozenset(self.keys), self._chosen.choice if self._chosen else None
        request = JobRequest(
            config, keys, placement, self.start, self.plan_only, choice, self.command.stated
        )
        spec: RunSpec = self.call_preflight("preflight", request)
        return spec

    def build_spec(self) -> RunSpec:
        """Validates the config, and runs the preflight check."""
        return self.preflight(self.settings(), None)

    def from_leader(self, prediction: Prediction | None) -> Prediction | None:
        """Returns the value that the first launcher has."""
        return prediction

    def prepare(self) -> RunSpec:
        """Returns the spec to run. For strategy=auto, ranks of their own first make the choice."""
        if not (spec := self.build_spec()).plan_only or self.plan_only:
            return spec
        self.send(Printed("Measuring the model and the links, to choose a strategy."))
        with tempfile.TemporaryDirectory(prefix="shoal-") as spec.config.run_dir:
            results = self._results_of(spec)
        best = None
        for plan in (result.result for result in results if isinstance(result, Planned)):
            if not (best := plan.predictions[0]).fits:
                raise ShoalError(nothing_fits_message(plan))
        self._chosen = self.from_leader(best)
        return self.build_spec()

    def _results_of(self, spec: RunSpec) -> list[Planned | Verified]:
        """Runs a job that trains nothing. Only the first launcher gets its result."""

        def on_event(event: Event) -> None:
            results.append(event) if isinstance(event, Planned | Verified) else self.send(event)

        results: list[Planned | Verified] = []
        self.train(spec, on_event)
        return results

    def _report_failure(self, failure: WorkerFailed, spec: RunSpec, folder: str) -> ShoalError:
        """Appends a rank's traceback to its log, and returns the error for the user."""
        failure.rank += spec.placement.first_rank
        log = Path("logs", f"rank{failure.rank}.log")
        with contextlib.suppress(OSError):
            (folder / log).parent.mkdir(exist_ok=True)
            with (folder / log).open("a", encoding="utf-8") as file:
                file.write(printable(failure.details))
        text = str(failure)
        if not failure.is_user_error:
            verb = "is stuck" if isinstance(failure, RankStuck) else "failed"
            text += oom_hints.hint_for(text, spec.memory_hints)
            text = f"{self.name_rank(failure)} {verb}.\n{text}"
            has_log = self.command.action not in DRY_RUNS and not spec.plan_only
            text += f"\nMore is in {spec.config.run_dir / log}" * has_log
        if override := resume_override(spec):
            last = catalog.list_folders(Path(spec.config.run_dir))[0].name
            text += f"\nThe checkpoint {last} is whole, and {override} continues from it."
        return ShoalError(text)

    def run_ranks(self, entry: str, jobs: list[Any], spec: RunSpec, send: Send) -> list[Any]:
        """Calls `entry` with each rank's arguments, and returns the results."""
        return launch(entry, jobs, send, spec.placement.accelerator == "cuda", self.watch)

    def train(self, spec: RunSpec, on_event: Send) -> None:
        """Runs this launcher's ranks to their end. Raises Interrupted if a signal stopped them."""
        placement = spec.placement

        def relay(event: Event) -> None:
            signals.stop_request.can_defer |= isinstance(event, TrainingStarted)
            on_event(event)

        signals.stop_request.can_defer = not placement.devices  # other launchers' ranks will save
        with self.rendezvous_info(spec) as rendezvous:
            jobs = [(spec, index, rendezvous) for index in range(len(placement.devices))]
            entry = (
                "verification:verify_rank"
                if self._verifies and not spec.plan_only
                else "rank:train_rank"
            )
            try:
                stop_signals = self.run_ranks(f"shoal.trainer.worker.{entry}", jobs, spec, relay)
            except WorkerFailed as failure:
                raise self._report_failure(failure, spec, rendezvous.folder) from None
        for number in set(signals.REQUEUE_SIGNALS) & set(stop_signals):
            signals.stop_request.signal = number
        if any(stop_signals):
            raise Interrupted

    def _open_folder(self) -> RunFolder:
        """Picks the run folder. `resume=RUN` continues in RUN, unless `run_dir` names another."""
        resume, has_run_dir = self.config.get("resume"), "run_dir" in self.keys
        if resume not in (None, "auto") and not (has_run_dir and self.command.is_restart):
            named = Path(str(resume)).expanduser()
            if not catalog.list_folders(named):
                self._named = catalog.find(str(resume))  # fails before a folder is claimed
            elif not self.is_eval and (
                not has_run_dir or named.resolve() == Path(self.config.run_dir)
            ):
                return RunFolder(named.resolve(), may_rename=False, may_continue=True)
        may_continue = not self.is_eval and (resume == "auto" or self.command.is_restart)
        return RunFolder(Path(self.config.run_dir), not has_run_dir, may_continue)

    def _find_start(self, folder: RunFolder) -> StartPoint | None:
        """Finds the checkpoint to start from: the folder's latest, or the one `resume` names."""
        resume, checkpoint = self.config.get("resume"), None
        if not self.is_eval and (resume == "auto" or self.command.is_restart):
            checkpoint = folder.latest_valid_checkpoint()
        if checkpoint is None and resume == "auto" and (origin := folder.earlier_origin()):
            raise ShoalError(
                f"{folder.path} began from {origin}, and has saved nothing of its own.\n"
                f"Try resume={origin} with another run_dir."
            )
        if checkpoint is not None:
            self._start_is_own = True
        elif resume not in (None, "auto"):
            named = self._named or catalog.find(Path(str(resume)).expanduser().absolute())
            checkpoint = replace(named, folder=named.folder.absolute())
        if checkpoint is None:
            return None
        best = catalog.best(folder.path, up_to=checkpoint.step)
        lowest = math.inf if best is None else catalog.cost_of(best)
        return StartPoint(checkpoint, checkpoint.metadata.position, lowest, self.is_eval)

    def run(self, notices: list[str]) -> summary.Summary:
        """Runs the job, and returns its summary.

        Raises ShoalError if the job is refused or fails. A refused one leaves nothing behind.
        """
        began = time.monotonic()
        if self.command.finished is not None:
            return self.command.finished
        if self.command.action in DRY_RUNS:
            return self._dry_run(notices)
        with self._open_folder() as folder:
            self.config.run_dir = str(folder.path)
            self.start = self._find_start(folder)
            self._notify([*notices, *folder.notices])
            self._refuse_other_weights()
            spec = self.prepare()
            self._notify(folder.begin(spec.config, spec.checkpoint if spec.trains else None))
            self._notify(self._new_search_notices(spec, folder.path))
            return self._run_and_summarise(spec, began, folder)

    def _refuse_other_weights(self) -> None:
        """Raises if `init_from` names other weights than those that the resumed run began from."""
        named = self.config.get("init_from") if "init_from" in self.keys else None
        if self.start is None or self._start_is_own or named is None:
            return
        saved, path = self.start.checkpoint.metadata, Path(str(named)).expanduser().resolve()
        origin = saved.config.get("init_from")
        is_same = origin is not None and Path(origin).resolve().is_relative_to(path)
        if saved.base_checksum is None and not is_same:
            raise ShoalError(
                f"init_from={named} has no effect on a run that has its own weights.\n"
                "Leave it out; or leave out resume, to start a new run from those weights."
            )

    def _new_search_notices(self, spec: RunSpec, run: Path) -> Iterator[str]:
        if spec.start and spec.start.best_loss == math.inf and (best := catalog.best(run)):
            yield (
                "The validation or the monitor has changed, so the search for the best checkpoint "
                f"starts again. The best so far, {best.folder.name}, is kept."
            )

    def _dry_run(self, notices: list[str]) -> summary.Summary:
        if self.config.get("resume") is not None:
            action = self.command.action
            raise ShoalError(f"shoal {action} does not take resume.\nTry --config-path RUN.")
        self._notify(notices)
        if self.plan_only and (file := self.settings().plan.file) is not None:
            plan_report.check_file(Path(file).expanduser())
        if isinstance(result := self._results_of(spec := self.prepare())[0], Planned):
            self._show_plan(result.result, spec)
            return {}
        for key in sorted({"chunks", "checkpoint"} & set(spec.auto_keys)):
            self.send(Notice(f"{key}=auto goes by timings, so its default is verified instead."))
        self.display.say(result.report)
        return {"agrees": result.agrees}

    def _show_plan(self, result: PlanResult, spec: RunSpec) -> None:
        try:
            for item in plan_report.describe(result, spec, self.command.args):
                self.display.say(item)
        finally:
            if spec.config.plan.file is not None:
                self._notify(plan_report.save(result, Path(spec.config.plan.file).expanduser()))

    def _run_and_summarise(self, spec: RunSpec, began: float, folder: RunFolder) -> summary.Summary:
        def on_event(event: Event) -> None:
            summary.update(run_summary, event)
            if isinstance(event, Chosen):
                chosen = {key: run_summary[key] for key in spec.auto_keys}
                with contextlib.suppress(OSError):
                    self._notify(folder.write_config(spec.config.model_copy(update=chosen)))
            self.send(event)

        run_summary, earlier = summary.begin(spec), folder.earlier_summary()
        unwritten = None
        self.display.begin(spec)
        try:
            on_event(Chosen(self._chosen)) if self._chosen else None
            self.train(spec, on_event)
            run_summary["status"] = "finished"
        except BaseException as raised:
            error = self.root_cause(raised)
            if isinstance(error, KeyboardInterrupt):
                run_summary["status"] = "interrupted"
            else:
                run_summary["error"] = str(error)
            raise
        finally:
            run_summary["wall_s"] = time.monotonic() - began
            if spec.start is not None and run_summary["steps"] == earlier.get("steps"):
                summary.keep_measurements(run_summary, earlier)
            if spec.trains:
                summary.add_best(run_summary, catalog.best(folder.path))
            try:
                self._notify(summary.write(run_summary, Path(spec.config.run_dir)))
            except OSError as write_error:
                unwritten = f"Cannot write summary.json: {write_error.strerror}."
                self.send(Notice(unwritten))
            self.display.end(run_summary)
        if unwritten is not None:
            raise ShoalError(f"{unwritten}\nMend that, and resume the run to write it.")
        return run_summary


def launch_settings(config: DictConfig) -> Config:
    """Returns the config as far as it can be validated before a checkpoint has been read."""
    values = resolve(config)
    return parse(values | {"chunks": None} if values.get("resume") else values)
