"""One run, as the launcher sees it: claim a folder, check, start the ranks, and sum up.

This process never imports the user's code, so a sweep's jobs share no state.
"""

import contextlib
import importlib
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shoal.strategies.errors import ShoalError
from shoal.trainer import schema, summary
from shoal.trainer.cluster.seat import find_seat, unused_allocation
from shoal.trainer.display import Display
from shoal.trainer.events import Event, Notice, Send
from shoal.trainer.launch import WorkerFailed, launch, process_context
from shoal.trainer.plan import Placement, Plan, Post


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


def parse(config: DictConfig) -> schema.Config:
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ShoalError(
            f"{error.full_key} has no value: {reason}\nSet {error.full_key}."
        ) from None
    return schema.parse(values)


class Job:
    """`keys` are those that were set on the command line."""

    def __init__(self, config: DictConfig, keys: set[str]) -> None:
        self.config = config
        self.keys = keys
        self.display = Display()

    def send(self, event: Event) -> None:
        self.display.show(event)

    def watch(self) -> None:
        """Called several times a second while workers run. It ends them by raising."""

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
        job = (config, self.keys, placement)
        try:
            [plan] = launch("shoal.trainer.preflight:preflight", [job], self.send, watch=self.watch)
        except WorkerFailed as failure:
            if failure.mistake:
                raise
            raise ShoalError(f"The check before the run failed.\n{failure}") from None
        assert isinstance(plan, Plan)
        return plan

    def check(self) -> Plan:
        return self.preflight(parse(self.config), None)

    def train(self, plan: Plan, on_event: Send) -> None:
        placement = plan.placement
        with self.posted(plan) as post:
            jobs = [(plan, index, post) for index in range(len(placement.devices))]
            on_cuda = placement.accelerator == "cuda"
            try:
                launch("shoal.trainer.worker:train_rank", jobs, on_event, on_cuda, self.watch)
            except WorkerFailed as failure:
                failure.rank += placement.first_rank
                log = Path("logs", f"rank{failure.rank}.log")
                (post.folder / log).parent.mkdir(exist_ok=True)
                with (post.folder / log).open("a", -1, "utf-8", "backslashreplace") as file:
                    file.write(failure.details)
                if failure.mistake:
                    raise
                raise ShoalError(
                    f"{self.culprit(failure)} failed.\n{failure}\n"
                    f"More is in {plan.config.run_dir / log}"
                ) from None

    def run(self, notices: list[str]) -> summary.Summary:
        """Raises ShoalError if the job is refused or fails. A refused one leaves nothing behind."""
        start = time.monotonic()
        folder = _claim(Path(self.config.run_dir), may_rename="run_dir" not in self.keys)
        self.config.run_dir = str(folder)
        try:
            for text in notices:
                self.send(Notice(text))
            plan = self.check()
        except BaseException:
            (folder / "config.yaml").unlink()
            raise
        text = yaml.safe_dump(plan.config.model_dump(), sort_keys=False, allow_unicode=True)
        (folder / "config.yaml").write_text(text, encoding="utf-8")

        def on_event(event: Event) -> None:
            summary.update(figures, event)
            self.send(event)

        figures = summary.begin(plan)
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
            figures["wall_s"] = time.monotonic() - start
            summary.write(figures, folder)
            self.display.end(figures)
        return figures


def run(config: DictConfig, overrides: Sequence[str], notices: Sequence[str]) -> summary.Summary:
    keys = {override.partition("=")[0].lstrip("+~") for override in overrides}
    if (seat := find_seat(parse(config).trainer.num_nodes)) is None:
        return Job(config, keys).run([*notices, *unused_allocation()])
    process_context()  # its imports go on beside the next
    _import_torch_quietly()
    from shoal.trainer.cluster.job import SharedJob

    return SharedJob(config, keys, seat).run(list(notices))


def _import_torch_quietly() -> None:
    """torch prints a C++ stack for each failed call to its store. It reads this as it loads."""
    own = os.environ.get("TORCH_CPP_LOG_LEVEL")
    os.environ["TORCH_CPP_LOG_LEVEL"] = own or "FATAL"
    importlib.import_module("torch")
    if own is None:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
