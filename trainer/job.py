"""One run, as the launcher sees it: claim a folder, check, start the ranks, and sum up.

This process never imports the user's code, so a sweep's jobs share no state.
"""

import contextlib
import importlib
import math
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shoal.strategies.errors import ShoalError
from shoal.trainer import advice, resuming, schema, signals, summary
from shoal.trainer.checkpoints import catalog, trust
from shoal.trainer.cluster.seat import find_seat, unused_allocation
from shoal.trainer.commands import evaluate, survey
from shoal.trainer.display import Display, how_to_continue
from shoal.trainer.events import Chosen, Event, Notice, Send, Surveyed, Training
from shoal.trainer.folder import RunFolder
from shoal.trainer.launch import RankStuck, WorkerFailed, launch, process_context
from shoal.trainer.plan import Placement, Plan, Post, Start
from shoal.trainer.planning import wording
from shoal.trainer.planning.choices import Answer


def _resolve(config: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ShoalError(
            f"{error.full_key} has no value: {reason}\nSet {error.full_key}."
        ) from None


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
        self.start: Start | None = None
        self._is_own = False  # whether it was found in the job's folder, and not named
        self.display = Display()

    def settings(self) -> schema.Config:
        """The command's config, over that of the checkpoint that the job starts from."""
        given = _resolve(self.config)
        if self.start is None:
            self._asked = schema.parse(given)
            return survey.for_measuring(self._asked) if self.only_plans else self._asked
        checkpoint = self.start.checkpoint
        if self.scores:
            values = evaluate.settings(checkpoint, given, self.keys)
        else:
            values = resuming.overlay(checkpoint.facts.config, given, self.keys)
        if given.get("trust_checkpoint") is not True:
            trust.check(values, checkpoint, given)
        if self.scores:
            evaluate.narrow_to_scored(values, self.keys, checkpoint.facts.classes)
        config = schema.parse(values)
        if not self.scores:
            resuming.refuse_other_job(
                checkpoint, config, self.command.swept if self._is_own else ()
            )
            resuming.refuse_changes(checkpoint, config)
        return config

    def send(self, event: Event) -> None:
        self.display.show(event)

    def watch(self) -> bool:
        """Called several times a second while workers run, as `launch` describes."""
        return False

    def conclude(self, error: BaseException) -> BaseException:
        """The error to record and to show, when this one has ended the run."""
        return error

    def culprit(self, failure: WorkerFailed) -> str:
        return f"Rank {failure.rank}"

    @contextlib.contextmanager
    def posted(self, plan: Plan) -> Iterator[Post]:
        with tempfile.TemporaryDirectory(prefix="shoal-") as scratch:
            yield Post(f"{scratch}/store", plan.config.run_dir)

    def preflight(self, config: schema.Config, placement: Placement | None) -> Plan:
        chosen = set(self.keys)
        if self.start is not None:  # a value that the run has had is no default to be replaced
            chosen |= resuming.kept_keys(self.start.checkpoint, config)
        function = "shoal.trainer.preflight:preflight"
        job: tuple[Any, ...] = (config, chosen, placement, self.start)
        if self.only_plans:
            function, job = f"{function}_survey", (self._asked, *job)
        try:
            [plan] = launch(function, [job], self.send, watch=self.watch)
        except WorkerFailed as failure:
            if failure.mistake:
                raise
            raise ShoalError(f"The check before the run failed.\n{failure}") from None
        assert isinstance(plan, Plan)
        return plan

    def check(self) -> Plan:
        return self.preflight(self.settings(), None)

    def _explain(self, failure: WorkerFailed, plan: Plan, folder: str) -> ShoalError:
        failure.rank += plan.placement.first_rank
        log = Path("logs", f"rank{failure.rank}.log")
        with contextlib.suppress(OSError):
            (folder / log).parent.mkdir(exist_ok=True)
            with (folder / log).open("a", -1, "utf-8", "backslashreplace") as file:
                file.write(failure.details)
        text = str(failure)
        if not failure.mistake:
            verb = "is stuck" if isinstance(failure, RankStuck) else "failed"
            text = f"{self.culprit(failure)} {verb}.\n{text}{advice.on_memory(text, plan)}"
            text += "" if self.only_plans else f"\nMore is in {plan.config.run_dir / log}"
        if override := how_to_continue(plan):
            last = catalog.listed(Path(plan.config.run_dir))[0].name
            text += f"\nThe checkpoint {last} is whole, and {override} continues from it."
        return ShoalError(text)

    def train(self, plan: Plan, on_event: Send) -> None:
        placement = plan.placement

        def hear(event: Event) -> None:
            signals.request.can_wait |= isinstance(event, Training)
            on_event(event)

        signals.request.can_wait = not placement.devices  # the ranks that train are elsewhere
        with self.posted(plan) as post:
            jobs = [(plan, index, post) for index in range(len(placement.devices))]
            on_cuda = placement.accelerator == "cuda"
            try:
                ends = launch("shoal.trainer.worker:train_rank", jobs, hear, on_cuda, self.watch)
            except WorkerFailed as failure:
                raise self._explain(failure, plan, post.folder) from None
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
                catalog.find(str(resume))  # so that a wrong name is refused first
            elif not self.scores and (
                not is_chosen or named.resolve() == Path(self.config.run_dir)
            ):
                return RunFolder(named.resolve(), may_rename=False, may_continue=True)
        may_continue = not self.scores and (resume == "auto" or self.command.is_again)
        return RunFolder(Path(self.config.run_dir), not is_chosen, may_continue)

    def _find_start(self, folder: RunFolder) -> Start | None:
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
            checkpoint = catalog.find(Path(str(resume)).expanduser().absolute())
        if checkpoint is None:
            return None
        best = catalog.best(folder.path, up_to=checkpoint.step)
        lowest = math.inf if best is None else best.facts.val_loss or 0.0
        return Start(checkpoint, checkpoint.facts.position, lowest, self.scores)

    def run(self, notices: list[str]) -> summary.Summary:
        """Raises ShoalError if the job is refused or fails. A refused one leaves nothing behind."""
        began = time.monotonic()
        if self.command.finished is not None:
            return self.command.finished
        if self.only_plans:
            return self._survey(notices)
        with self._open_folder() as folder:
            self.config.run_dir = str(folder.path)
            self.start = self._find_start(folder)
            for text in (*notices, *folder.notices):
                self.send(Notice(text))
            if self.start is not None and "init_from" in self.keys and not self._is_own:
                self.send(Notice("init_from has no effect on a run that has its own weights."))
            plan = self.check()
            folder.begin(plan.config, self.start.checkpoint if self.start and plan.trains else None)
            return self._run_plan(plan, began, folder)

    def _survey(self, notices: list[str]) -> summary.Summary:
        def on_event(event: Event) -> None:
            answers.append(event.answer) if isinstance(event, Surveyed) else self.send(event)

        if self.config.get("resume") is not None:
            raise ShoalError("shoal plan does not take resume.\nTry --config-path RUN.")
        answers: list[Answer] = []
        for text in notices:
            self.send(Notice(text))
        self.train(plan := self.check(), on_event)
        try:
            for item in wording.describe(answers[0], plan, self.command.words):
                self.display.say(item)
        finally:
            if plan.config.plan.file is not None:
                wording.save(answers[0], Path(plan.config.plan.file).expanduser())
        return {}

    def _run_plan(self, plan: Plan, began: float, folder: RunFolder) -> summary.Summary:
        def on_event(event: Event) -> None:
            summary.update(figures, event)
            if isinstance(event, Chosen):
                made = {key: figures[key] for key in plan.open_keys}
                with contextlib.suppress(OSError):
                    folder.write_config(plan.config.model_copy(update=made))
            self.send(event)

        figures, earlier = summary.begin(plan), folder.earlier_summary()
        self.display.begin(plan)
        try:
            self.train(plan, on_event)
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
            if plan.start is not None and figures["steps"] == earlier.get("steps"):
                summary.keep_measured(figures, earlier)
            try:
                summary.write(figures, Path(plan.config.run_dir))
            except OSError as fault:
                self.send(Notice(f"Cannot write summary.json: {fault.strerror}."))
            self.display.end(figures)
        return figures


def run(config: DictConfig, command: Command, notices: Sequence[str]) -> summary.Summary:
    nodes = launch_settings(config).trainer.num_nodes
    is_imagined = command.action == "plan" and find_seat() is None
    if is_imagined or (seat := find_seat(nodes)) is None:
        return Job(config, command).run([*notices, *unused_allocation()])
    process_context()  # its imports go on beside the next
    _import_torch_quietly()
    from shoal.trainer.cluster.job import SharedJob

    return SharedJob(config, command, seat).run(list(notices))


def launch_settings(config: DictConfig) -> schema.Config:
    """What can be checked and used before a checkpoint has been read."""
    values = _resolve(config)
    return schema.parse(values | {"chunks": None} if values.get("resume") else values)


def _import_torch_quietly() -> None:
    """torch prints a C++ stack for each failed call to its store. It reads this as it loads."""
    own = os.environ.get("TORCH_CPP_LOG_LEVEL")
    os.environ["TORCH_CPP_LOG_LEVEL"] = own or "FATAL"
    importlib.import_module("torch")
    if own is None:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
