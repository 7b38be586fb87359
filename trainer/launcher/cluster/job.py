"""Runs one launcher's part of a job that has several."""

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
from shoal.trainer.launcher.cluster import consistency, gpus
from shoal.trainer.launcher.cluster.coordinator import Coordinator
from shoal.trainer.launcher.cluster.store_client import StoreUnreachable
from shoal.trainer.launcher.job import Command, Interrupted, Job, launch_settings
from shoal.trainer.launcher.launch_env import LaunchEnv
from shoal.trainer.launcher.processes import WorkerFailed
from shoal.trainer.launcher.summary import Summary
from shoal.trainer.placement import place, place_one
from shoal.trainer.protocol.events import Event, Notice, Send
from shoal.trainer.protocol.planning import Prediction
from shoal.trainer.protocol.run_spec import Placement, RendezvousInfo, RunSpec, StartPoint

_LOG_TAIL = 1 << 20  # characters
_START_ADAPTER: TypeAdapter[StartPoint | None] = TypeAdapter(StartPoint | None)
_PREDICTION_ADAPTER: TypeAdapter[Prediction | None] = TypeAdapter(Prediction | None)


class ClusterJob(Job):
    """A job with several launchers. The leader owns the run folder and the display.

    Every launcher runs the preflight check, and starts its own ranks.
    """

    def __init__(self, config: DictConfig, command: Command, env: LaunchEnv) -> None:
        super().__init__(config, command)
        self._env = env
        self._is_leader = env.index == 0
        self._coordinator: Coordinator

    def run(self, notices: list[str]) -> Summary:
        timeout_s = launch_settings(self.config).strategy.timeout_s
        with Coordinator(
            self._env, timeout_s, lambda text: self.display.show(Notice(text))
        ) as coordinator:
            self._coordinator = coordinator
            is_done = coordinator.all_gather(self.command.finished is not None)[0]
            if self._is_leader:
                summary = super().run(notices)
            elif not is_done:
                spec = self.prepare()
                if self._env.started_by == "hand":
                    self.display.say(f"Working. The display is on {coordinator.members[0].host}.")
                self.train(spec, self.send)
            shared: Summary = coordinator.all_gather(summary if self._is_leader else None)[0]
        return shared

    def send(self, event: Event) -> None:
        if self._is_leader:
            super().send(event)
        elif isinstance(event, Notice):
            self._coordinator.send_to_leader(event.text)

    def watch(self) -> bool:
        self._coordinator.poll()
        return self._coordinator.has_timed_out

    def root_cause(self, error: BaseException) -> BaseException:
        return self._coordinator.root_cause(error)

    def from_leader(self, prediction: Prediction | None) -> Prediction | None:
        own = _PREDICTION_ADAPTER.dump_python(prediction, mode="json")
        return _PREDICTION_ADAPTER.validate_python(self._coordinator.all_gather(own)[0])

    def _place(self, config: Config) -> Placement:
        """Places this launcher's ranks, and numbers them among those of all the launchers."""
        coordinator, env, nodes = self._coordinator, self._env, config.trainer.num_nodes
        env_nodes = int(os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_NNODES") or 0)
        if env.started_by != "hand" and nodes not in (1, coordinator.machines, env_nodes):
            raise ShoalError(
                f"trainer.num_nodes={nodes}, but {env.started_by} has started this job on "
                f"{plural(env_nodes or coordinator.machines, 'machine')}.\n"
                "Leave it out: Shoal finds them."
            )
        distributed = self.plan_only or self.call_preflight("is_distributed", config)
        local_count = len(coordinator.local_launchers)
        if env.started_by == "hand" or (env.started_by == "srun" and local_count == 1):
            own = place(config, distributed, cpu_ranks=1, launchers=local_count)
        else:  # one rank a launcher; a machine may run several torchruns, to emulate several nodes
            local = os.environ.get(
                "LOCAL_RANK" if env.started_by == "torchrun" else "SLURM_LOCALID"
            )
            index = int(local or coordinator.local_launchers.index(env.index))
            started = int(os.environ.get("LOCAL_WORLD_SIZE") or local_count)
            own = place_one(config, distributed, index, started, local_count, env.started_by)
        counts, machines = coordinator.all_gather(len(own.devices)), coordinator.machines
        if not distributed and env.count > 1:
            counts, machines = [1] + [0] * (env.count - 1), 1
            name = config.strategy.name
            self.send(Notice(f"strategy={name} trains on the first rank, and the others wait."))
        devices, machine = own.devices[: counts[env.index]], coordinator.members[env.index].machine
        use = gpus.own_use(machine, devices) if own.accelerator == "cuda" else None
        for text in gpus.check(
            [gpus.GpuUse(*each) for each in coordinator.all_gather(use) if each]
        ):
            self.send(Notice(text))
        coordinator.ranks = [
            list(range(sum(counts[:i]), sum(counts[: i + 1]))) for i in range(env.count)
        ]
        return replace(
            own,
            devices=devices,
            first_rank=sum(counts[: env.index]),
            ranks=sum(counts),
            machines=machines,
        )

    def build_spec(self) -> RunSpec:
        """Takes the leader's folder and start point, and checks the job on every launcher."""
        coordinator = self._coordinator
        own = json.dumps(_START_ADAPTER.dump_python(self.start), default=str)
        self.config.run_dir, start = coordinator.all_gather([self.config.run_dir, own])[0]
        self.start = _START_ADAPTER.validate_python(json.loads(start))
        config = self.settings()
        consistency.check_configs(coordinator, config)
        placement = self._place(config)
        # The preflight check runs in turns, so that each data cache is filled only once: on the
        # leader, then on one launcher of each other machine, then on the rest.
        turn = (
            0 if self._is_leader else 1 if coordinator.local_launchers[0] == self._env.index else 2
        )
        for _ in range(turn):
            coordinator.all_gather()
        try:
            spec = self.preflight(config, placement)
        except ShoalError as error:
            where = "" if self._is_leader else f"For {coordinator.name(self._env.index)}: "
            raise ShoalError(f"{where}{error}") from None
        for _ in range(2 - turn):
            coordinator.all_gather()
        for text in consistency.check_specs(coordinator, spec):
            self.send(Notice(text))
        return spec

    def _shares_folder(self, run_dir: Path) -> bool:
        """Whether this launcher sees the leader's run folder, and not just one of the same name."""
        marker = run_dir / f".{secrets.token_hex(8)}"
        if self._is_leader:
            marker.touch()
        try:
            found = os.path.exists(run_dir / self._coordinator.all_gather(marker.name)[0])
            self._coordinator.all_gather()
        finally:
            if self._is_leader:
                marker.unlink()
        return found

    @contextlib.contextmanager
    def rendezvous_info(self, spec: RunSpec) -> Iterator[RendezvousInfo]:
        """Yields the shared store, and the folder that this launcher's ranks write to.

        Without access to the run folder they get a temporary one, and their logs are sent to the
        leader through the store.
        """
        coordinator, run_dir = self._coordinator, Path(spec.config.run_dir)
        with super().rendezvous_info(spec) as single:
            folder = run_dir if self._shares_folder(run_dir) else Path(single.store).parent
            try:
                host, port, prefix = coordinator.store
                store = host, port, f"{prefix}{'/plan' * spec.plan_only}"  # training may follow
                yield RendezvousInfo(store, str(folder), coordinator.interface())
            finally:
                with contextlib.suppress(StoreUnreachable, OSError):
                    for log in folder.glob("logs/*") if folder != run_dir else ():
                        coordinator.publish(
                            log.name, log.read_text("utf-8", "replace")[-_LOG_TAIL:]
                        )

    def train(self, spec: RunSpec, on_event: Send) -> None:
        try:
            has_stopped = False
            try:
                super().train(spec, on_event)
            except Interrupted:
                has_stopped = True
            if any(self._coordinator.all_gather(has_stopped)):  # also waits for all the logs
                raise Interrupted
        finally:
            with contextlib.suppress(StoreUnreachable, OSError):
                for rank in range(spec.placement.ranks) if self._is_leader else ():
                    if (text := self._coordinator.fetch(name := f"rank{rank}.log")) is not None:
                        Path(spec.config.run_dir, "logs", name).write_text(text, "utf-8")

    def name_rank(self, failure: WorkerFailed) -> str:
        return f"Rank {failure.rank} on {self._coordinator.members[self._env.index].host}"
