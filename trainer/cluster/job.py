"""A launcher's part in a job that has several. The first has the folder and the display."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig
from pydantic import TypeAdapter

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer import machine
from shoal.trainer.cluster import agreement
from shoal.trainer.cluster.crew import Crew
from shoal.trainer.cluster.line import LineDown
from shoal.trainer.cluster.seat import Seat
from shoal.trainer.events import Event, Notice, Send
from shoal.trainer.job import Command, Interrupted, Job, launch_settings
from shoal.trainer.launch import WorkerFailed
from shoal.trainer.plan import Placement, Plan, Post, Start
from shoal.trainer.schema import Config
from shoal.trainer.summary import Summary

_LOG_TAIL = 1 << 20  # characters
_START: TypeAdapter[Start | None] = TypeAdapter(Start | None)


class SharedJob(Job):
    def __init__(self, config: DictConfig, command: Command, seat: Seat) -> None:
        super().__init__(config, command)
        self._seat = seat
        self._leads = seat.index == 0
        self._crew: Crew

    def run(self, notices: list[str]) -> Summary:
        timeout_s = launch_settings(self.config).strategy.timeout_s
        with Crew(self._seat, timeout_s, lambda text: self.display.show(Notice(text))) as crew:
            self._crew = crew
            is_done = crew.share(self.command.finished is not None)[0]
            if self._leads:
                figures = super().run(notices)
            elif not is_done:
                plan = self.check()
                if self._seat.starter == "hand":
                    self.display.say(f"Working. The display is on {crew.members[0].host}.")
                self.train(plan, self.send)
            shared: Summary = crew.share(figures if self._leads else None)[0]
        return shared

    def send(self, event: Event) -> None:
        if self._leads:
            super().send(event)
        elif isinstance(event, Notice):
            self._crew.tell_leader(event.text)

    def watch(self) -> bool:
        self._crew.check()
        return self._crew.has_timed_out

    def conclude(self, error: BaseException) -> BaseException:
        return self._crew.conclude(error)

    def _place(self, config: Config) -> Placement:
        """Numbers the ranks of all the launchers."""
        crew, seat, nodes = self._crew, self._seat, config.trainer.num_nodes
        told = int(os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_NNODES") or 0)
        if seat.starter != "hand" and nodes not in (1, crew.machines, told):
            raise ShoalError(
                f"trainer.num_nodes={nodes}, but {seat.starter} has started this job on "
                f"{plural(told or crew.machines, 'machine')}.\nLeave it out: Shoal finds them."
            )
        beside = len(crew.neighbours)
        if seat.starter == "hand" or (seat.starter == "srun" and beside == 1):
            own = machine.place(config, cpu_ranks=1, launchers=beside)
        else:  # one machine can also stand in for several, with a torchrun for each
            local = os.environ.get("LOCAL_RANK" if seat.starter == "torchrun" else "SLURM_LOCALID")
            index = int(local or crew.neighbours.index(seat.index))
            started = int(os.environ.get("LOCAL_WORLD_SIZE") or beside)
            own = machine.place_one(config, index, started, beside, seat.starter)
        counts, machines = crew.share(len(own.devices)), crew.machines
        if config.strategy.name == "single" and seat.count > 1:
            counts, machines = [1] + [0] * (seat.count - 1), 1
            self.send(Notice("strategy=single trains on the first rank, and the others wait."))
        crew.ranks = [list(range(sum(counts[:i]), sum(counts[: i + 1]))) for i in range(seat.count)]
        return replace(
            own,
            devices=own.devices[: counts[seat.index]],
            first_rank=sum(counts[: seat.index]),
            ranks=sum(counts),
            machines=machines,
        )

    def check(self) -> Plan:
        crew = self._crew
        own = json.dumps(_START.dump_python(self.start), default=str)
        self.config.run_dir, start = crew.share([self.config.run_dir, own])[0]
        self.start = _START.validate_python(json.loads(start))
        config = self.settings()
        agreement.check_configs(crew, config)
        placement = self._place(config)
        # The leader, then one launcher on each machine, then the rest: a cache is filled once.
        turn = 0 if self._leads else 1 if crew.neighbours[0] == self._seat.index else 2
        for _ in range(turn):
            crew.share()
        try:
            plan = self.preflight(config, placement)
        except ShoalError as error:
            where = "" if self._leads else f"For {crew.name(self._seat.index)}: "
            raise ShoalError(f"{where}{error}") from None
        for _ in range(2 - turn):
            crew.share()
        for text in agreement.check_plans(crew, plan):
            self.send(Notice(text))
        return plan

    def _sees(self, run_dir: Path) -> bool:
        """Whether the leader's folder is here too, and not just one of the same name."""
        mark = run_dir / f".{secrets.token_hex(8)}"
        if self._leads:
            mark.touch()
        try:
            found = os.path.exists(run_dir / self._crew.share(mark.name)[0])
            self._crew.share()
        finally:
            if self._leads:
                mark.unlink()
        return found

    @contextlib.contextmanager
    def posted(self, plan: Plan) -> Iterator[Post]:
        """Ranks that cannot see the run folder write to a stand-in, and their logs are sent on."""
        crew, run_dir = self._crew, Path(plan.config.run_dir)
        with super().posted(plan) as alone:
            folder = run_dir if self._sees(run_dir) else Path(alone.store).parent
            try:
                yield Post(crew.store, str(folder), crew.interface())
            finally:
                with contextlib.suppress(LineDown, OSError):
                    for log in folder.glob("logs/*") if folder != run_dir else ():
                        crew.leave(log.name, log.read_text("utf-8", "replace")[-_LOG_TAIL:])

    def train(self, plan: Plan, on_event: Send) -> None:
        try:
            has_stopped = False
            try:
                super().train(plan, on_event)
            except Interrupted:
                has_stopped = True
            if any(self._crew.share(has_stopped)):  # by when every rank's log has been sent
                raise Interrupted
        finally:
            with contextlib.suppress(LineDown, OSError):
                for rank in range(plan.placement.ranks) if self._leads else ():
                    if (text := self._crew.collect(name := f"rank{rank}.log")) is not None:
                        Path(plan.config.run_dir, "logs", name).write_text(text, "utf-8")

    def culprit(self, failure: WorkerFailed) -> str:
        return f"Rank {failure.rank} on {self._crew.members[self._seat.index].host}"
