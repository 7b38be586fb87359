"""One run, as the launcher sees it: claim a folder, check, start the ranks, and sum up.

This process never imports the user's code, so a sweep's jobs share no state.
"""

import contextlib
import math
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import catalog, resume_config, trust
from shoal.trainer.config.schema import Config
from shoal.trainer.config.validation import parse, resolve
from shoal.trainer.launcher import oom_hints, plan_report, summary
from shoal.trainer.launcher.display import Display, how_to_continue
from shoal.trainer.launcher.processes import RankStuck, WorkerFailed, launch
from shoal.trainer.launcher.run_folder import RunFolder
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.protocol.events import Chosen, Event, Notice, Planned, Send, Training
from shoal.trainer.protocol.planning import PlanResult
from shoal.trainer.protocol.run_spec import (
    JobRequest,
    Placement,
    RendezvousInfo,
    RunSpec,
    StartPoint,
)
from shoal.trainer.system import signals


class Command(NamedTuple):
    keys: set[str]  # that it sets
    swept: set[str]  # those of them that differ between a sweep's jobs
    action: str = "train"  # or eval, or plan
    words: Sequence[str] = ()  # as they were typed
    is_again: bool = False  # it has been started in its folder before
    finished: summary.Summary | None = None  # and need not run again


class Interrupted(KeyboardInterrupt):
    """The ranks have saved and stopped, on request."""


class Job:
    def __init__(self, config: DictConfig, command: Command) -> None:
        self.config = config
        self.command = command
        self.keys, self.scores = command.keys, command.action == "eval"
        self.only_plans = command.action == "plan"
        self.start: StartPoint | None = None
        self._is_own = False  # whether it was found in the job's folder, and not named
        self._named: Checkpoint | None = None  # one that `resume` names, once it is verified
        self.display = Display()

    def settings(self) -> Config:
        """The command's config, over that of the checkpoint that the job starts from."""
        given = resolve(self.config)
        if self.start is None:
            return parse(given)
        checkpoint = self.start.checkpoint
        overlay = resume_config.overlay_for_scoring if self.scores else resume_config.overlay
        values = overlay(checkpoint.metadata.config, given, self.keys)
        if given.get("trust_checkpoint") is not True:
            trust.check(values, checkpoint, given)
        config = parse(values)
        if not self.scores:
            swept = self.command.swept if self._is_own else ()
            resume_config.refuse_other_job(checkpoint, config, swept)
            resume_config.refuse_changes(checkpoint, config)
        return config

    def send(self, event: Event) -> None:
        self.display.show(event)

    def watch(self) -> bool:
        """Called several times a second while workers run, as `launch` describes."""
        return False

    def conclude(self, error: BaseException) -> BaseException:
        """The error to record and to show, when this one has ended the run."""
        return error

    def name_rank(self, failure: WorkerFailed) -> str:
        return f"Rank {failure.rank}"

    @contextlib.contextmanager
    def rendezvous_info(self, spec: RunSpec) -> Iterator[RendezvousInfo]:
        with tempfile.TemporaryDirectory(prefix="shoal-") as scratch:
            yield RendezvousInfo(f"{scratch}/store", spec.config.run_dir)

    def ask_preflight(self, function: str, argument: Any) -> Any:
        """Returns the result of that function of `worker/preflight.py`, run in a new process."""
        path = f"shoal.trainer.worker.preflight:{function}"
        try:
            return launch(path, [[argument]], self.send, watch=self.watch)[0]
        except WorkerFailed as failure:
            if failure.mistake:
                raise
            raise ShoalError(f"The check before the run failed.\n{failure}") from None

    def preflight(self, config: Config, placement: Placement | None) -> RunSpec:
        request = JobRequest(config, frozenset(self.keys), placement, self.start, self.only_plans)
        spec: RunSpec = self.ask_preflight("preflight", request)
        return spec

    def check(self) -> RunSpec:
        return self.preflight(self.settings(), None)

    def _explain(self, failure: WorkerFailed, spec: RunSpec, folder: str) -> ShoalError:
        failure.rank += spec.placement.first_rank
        log = Path("logs", f"rank{failure.rank}.log")
        with contextlib.suppress(OSError):
            (folder / log).parent.mkdir(exist_ok=True)
            with (folder / log).open("a", -1, "utf-8", "backslashreplace") as file:
                file.write(failure.details)
        text = str(failure)
        if not failure.mistake:
            verb = "is stuck" if isinstance(failure, RankStuck) else "failed"
            text += oom_hints.on_memory(text, spec.memory_hints)
            text = f"{self.name_rank(failure)} {verb}.\n{text}"
            text += "" if self.only_plans else f"\nMore is in {spec.config.run_dir / log}"
        if override := how_to_continue(spec):
            last = catalog.listed(Path(spec.config.run_dir))[0].name
            text += f"\nThe checkpoint {last} is whole, and {override} continues from it."
        return ShoalError(text)

    def train(self, spec: RunSpec, on_event: Send) -> None:
        placement = spec.placement

        def hear(event: Event) -> None:
            signals.request.can_wait |= isinstance(event, Training)
            on_event(event)

        signals.request.can_wait = not placement.devices  # the ranks that train are elsewhere
        with self.rendezvous_info(spec) as rendezvous:
            jobs = [(spec, index, rendezvous) for index in range(len(placement.devices))]
            on_cuda = placement.accelerator == "cuda"
            try:
                ends = launch(
                    "shoal.trainer.worker.rank:train_rank", jobs, hear, on_cuda, self.watch
                )
            except WorkerFailed as failure:
                raise self._explain(failure, spec, rendezvous.folder) from None
        if signal.SIGUSR1 in ends:
            signals.request.signal = signal.SIGUSR1
        if any(ends):
            raise Interrupted

    def _open_folder(self) -> RunFolder:
        """A run that is named, with no `run_dir` beside it, continues in its own folder."""
        resume, is_chosen = self.config.get("resume"), "run_dir" in self.keys
        if resume not in (None, "auto") and not (is_chosen and self.command.is_again):
            named = Path(str(resume)).expanduser()
            if not catalog.listed(named):
                self._named = catalog.find(str(resume))  # so that a wrong name is refused first
            elif not self.scores and (
                not is_chosen or named.resolve() == Path(self.config.run_dir)
            ):
                return RunFolder(named.resolve(), may_rename=False, may_continue=True)
        may_continue = not self.scores and (resume == "auto" or self.command.is_again)
        return RunFolder(Path(self.config.run_dir), not is_chosen, may_continue)

    def _find_start(self, folder: RunFolder) -> StartPoint | None:
        resume, checkpoint = self.config.get("resume"), None
        if not self.scores and (resume == "auto" or self.command.is_again):
            checkpoint = folder.newest_whole()
        if checkpoint is None and resume == "auto" and (origin := folder.earlier_origin()):
            raise ShoalError(
                f"{folder.path} began from {origin}, and has saved nothing of its own.\n"
                f"Try resume={origin} with another run_dir."
            )
        if checkpoint is not None:
            self._is_own = True
        elif resume not in (None, "auto"):
            named = self._named or catalog.find(Path(str(resume)).expanduser().absolute())
            checkpoint = replace(named, folder=named.folder.absolute())
        if checkpoint is None:
            return None
        best = catalog.best(folder.path, up_to=checkpoint.step)
        lowest = math.inf if best is None else best.metadata.val_loss or 0.0
        return StartPoint(checkpoint, checkpoint.metadata.position, lowest, self.scores)

    def run(self, notices: list[str]) -> summary.Summary:
        """Raises ShoalError if the job is refused or fails. A refused one leaves nothing behind."""
        began = time.monotonic()
        if self.command.finished is not None:
            return self.command.finished
        if self.only_plans:
            return self._run_planner(notices)
        with self._open_folder() as folder:
            self.config.run_dir = str(folder.path)
            self.start = self._find_start(folder)
            for text in (*notices, *folder.notices):
                self.send(Notice(text))
            if self.start is not None and "init_from" in self.keys and not self._is_own:
                self.send(Notice("init_from has no effect on a run that has its own weights."))
            spec = self.check()
            folder.begin(spec.config, spec.checkpoint if spec.trains else None)
            return self._run_and_summarise(spec, began, folder)

    def _run_planner(self, notices: list[str]) -> summary.Summary:
        def on_event(event: Event) -> None:
            answers.append(event.answer) if isinstance(event, Planned) else self.send(event)

        if self.config.get("resume") is not None:
            raise ShoalError("shoal plan does not take resume.\nTry --config-path RUN.")
        answers: list[PlanResult] = []
        for text in notices:
            self.send(Notice(text))
        self.train(spec := self.check(), on_event)
        try:
            for item in plan_report.describe(answers[0], spec, self.command.words):
                self.display.say(item)
        finally:
            if spec.config.plan.file is not None:
                plan_report.save(answers[0], Path(spec.config.plan.file).expanduser())
        return {}

    def _run_and_summarise(self, spec: RunSpec, began: float, folder: RunFolder) -> summary.Summary:
        def on_event(event: Event) -> None:
            summary.update(figures, event)
            if isinstance(event, Chosen):
                made = {key: figures[key] for key in spec.open_keys}
                with contextlib.suppress(OSError):
                    folder.write_config(spec.config.model_copy(update=made))
            self.send(event)

        figures, earlier = summary.begin(spec), folder.earlier_summary()
        self.display.begin(spec)
        try:
            self.train(spec, on_event)
            figures["status"] = "finished"
        except BaseException as own:
            error = self.conclude(own)
            if isinstance(error, KeyboardInterrupt):
                figures["status"] = "interrupted"
            else:
                figures["error"] = str(error)
            raise
        finally:
            figures["wall_s"] = time.monotonic() - began
            if spec.start is not None and figures["steps"] == earlier.get("steps"):
                summary.keep_measured(figures, earlier)
            try:
                summary.write(figures, Path(spec.config.run_dir))
            except OSError as fault:
                self.send(Notice(f"Cannot write summary.json: {fault.strerror}."))
            self.display.end(figures)
        return figures


def launch_settings(config: DictConfig) -> Config:
    """What can be checked and used before a checkpoint has been read."""
    values = resolve(config)
    return parse(values | {"chunks": None} if values.get("resume") else values)
