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
from shoal.trainer.config.schema import Config
from shoal.trainer.launcher.cluster import consistency
from shoal.trainer.launcher.cluster.coordinator import Coordinator
from shoal.trainer.launcher.cluster.store_client import StoreUnreachable
from shoal.trainer.launcher.job import Command, Interrupted, Job, launch_settings
from shoal.trainer.launcher.launch_env import LaunchEnv
from shoal.trainer.launcher.processes import WorkerFailed
from shoal.trainer.launcher.summary import Summary
from shoal.trainer.placement import place, place_one
from shoal.trainer.protocol.events import Event, Notice, Send
from shoal.trainer.protocol.run_spec import Placement, RendezvousInfo, RunSpec, StartPoint

_LOG_TAIL = 1 << 20  # characters
_START: TypeAdapter[StartPoint | None] = TypeAdapter(StartPoint | None)


class ClusterJob(Job):
    def __init__(self, config: DictConfig, command: Command, env: LaunchEnv) -> None:
        super().__init__(config, command)
        self._env = env
        self._leads = env.index == 0
        self._coordinator: Coordinator

    def run(self, notices: list[str]) -> Summary:
        timeout_s = launch_settings(self.config).strategy.timeout_s
        with Coordinator(
            self._env, timeout_s, lambda text: self.display.show(Notice(text))
        ) as coordinator:
            self._coordinator = coordinator
            is_done = coordinator.share(self.command.finished is not None)[0]
            if self._leads:
                figures = super().run(notices)
            elif not is_done:
                spec = self.check()
                if self._env.started_by == "hand":
                    self.display.say(f"Working. The display is on {coordinator.members[0].host}.")
                self.train(spec, self.send)
            shared: Summary = coordinator.share(figures if self._leads else None)[0]
        return shared

    def send(self, event: Event) -> None:
        if self._leads:
            super().send(event)
        elif isinstance(event, Notice):
            self._coordinator.tell_leader(event.text)

    def watch(self) -> bool:
        self._coordinator.check()
        return self._coordinator.has_timed_out

    def conclude(self, error: BaseException) -> BaseException:
        return self._coordinator.conclude(error)

    def _place(self, config: Config) -> Placement:
        """Numbers the ranks of all the launchers."""
        coordinator, env, nodes = self._coordinator, self._env, config.trainer.num_nodes
        told = int(os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_NNODES") or 0)
        if env.started_by != "hand" and nodes not in (1, coordinator.machines, told):
            raise ShoalError(
                f"trainer.num_nodes={nodes}, but {env.started_by} has started this job on "
                f"{plural(told or coordinator.machines, 'machine')}.\n"
                "Leave it out: Shoal finds them."
            )
        distributed = self.only_plans or self.ask_preflight("is_distributed", config)
        beside = len(coordinator.neighbours)
        if env.started_by == "hand" or (env.started_by == "srun" and beside == 1):
            own = place(config, distributed, cpu_ranks=1, launchers=beside)
        else:  # one machine can also stand in for several, with a torchrun for each
            local = os.environ.get(
                "LOCAL_RANK" if env.started_by == "torchrun" else "SLURM_LOCALID"
            )
            index = int(local or coordinator.neighbours.index(env.index))
            started = int(os.environ.get("LOCAL_WORLD_SIZE") or beside)
            own = place_one(config, distributed, index, started, beside, env.started_by)
        counts, machines = coordinator.share(len(own.devices)), coordinator.machines
        if not distributed and env.count > 1:
            counts, machines = [1] + [0] * (env.count - 1), 1
            name = config.strategy.name
            self.send(Notice(f"strategy={name} trains on the first rank, and the others wait."))
        coordinator.ranks = [
            list(range(sum(counts[:i]), sum(counts[: i + 1]))) for i in range(env.count)
        ]
        return replace(
            own,
            devices=own.devices[: counts[env.index]],
            first_rank=sum(counts[: env.index]),
            ranks=sum(counts),
            machines=machines,
        )

    def check(self) -> RunSpec:
        coordinator = self._coordinator
        own = json.dumps(_START.dump_python(self.start), default=str)
        self.config.run_dir, start = coordinator.share([self.config.run_dir, own])[0]
        self.start = _START.validate_python(json.loads(start))
        config = self.settings()
        consistency.check_configs(coordinator, config)
        placement = self._place(config)
        # The leader, then one launcher on each machine, then the rest: a cache is filled once.
        turn = 0 if self._leads else 1 if coordinator.neighbours[0] == self._env.index else 2
        for _ in range(turn):
            coordinator.share()
        try:
            spec = self.preflight(config, placement)
        except ShoalError as error:
            where = "" if self._leads else f"For {coordinator.name(self._env.index)}: "
            raise ShoalError(f"{where}{error}") from None
        for _ in range(2 - turn):
            coordinator.share()
        for text in consistency.check_plans(coordinator, spec):
            self.send(Notice(text))
        return spec

    def _sees(self, run_dir: Path) -> bool:
        """Whether the leader's folder is here too, and not just one of the same name."""
        mark = run_dir / f".{secrets.token_hex(8)}"
        if self._leads:
            mark.touch()
        try:
            found = os.path.exists(run_dir / self._coordinator.share(mark.name)[0])
            self._coordinator.share()
        finally:
            if self._leads:
                mark.unlink()
        return found

    @contextlib.contextmanager
    def rendezvous_info(self, spec: RunSpec) -> Iterator[RendezvousInfo]:
        """Ranks that cannot see the run folder write to a stand-in, and their logs are sent on."""
        coordinator, run_dir = self._coordinator, Path(spec.config.run_dir)
        with super().rendezvous_info(spec) as alone:
            folder = run_dir if self._sees(run_dir) else Path(alone.store).parent
            try:
                yield RendezvousInfo(coordinator.store, str(folder), coordinator.interface())
            finally:
                with contextlib.suppress(StoreUnreachable, OSError):
                    for log in folder.glob("logs/*") if folder != run_dir else ():
                        coordinator.leave(log.name, log.read_text("utf-8", "replace")[-_LOG_TAIL:])

    def train(self, spec: RunSpec, on_event: Send) -> None:
        try:
            has_stopped = False
            try:
                super().train(spec, on_event)
            except Interrupted:
                has_stopped = True
            if any(self._coordinator.share(has_stopped)):  # by when every rank's log has been sent
                raise Interrupted
        finally:
            with contextlib.suppress(StoreUnreachable, OSError):
                for rank in range(spec.placement.ranks) if self._leads else ():
                    if (text := self._coordinator.collect(name := f"rank{rank}.log")) is not None:
                        Path(spec.config.run_dir, "logs", name).write_text(text, "utf-8")

    def name_rank(self, failure: WorkerFailed) -> str:
        return f"Rank {failure.rank} on {self._coordinator.members[self._env.index].host}"
