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
from shoal.trainer.config.servers import check_server_nodes
from shoal.trainer.launcher.cluster import consistency, gpus, servers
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
from shoal.trainer.system import signals

_LOG_TAIL = 1 << 20  # characters
_START_ADAPTER: TypeAdapter[StartPoint | None] = TypeAdapter(StartPoint | None)
_PREDICTION_ADAPTER: TypeAdapter[Prediction | None] = TypeAdapter(Prediction | None)


class ClusterJob(Job):
    """A job with several launchers. The leader owns the run folder and the display.

    Every launcher runs the preflight check, and starts its own ranks. But on the machine of a
    dedicated server, the first launcher starts only that server, and any others wait.
    """

    def __init__(self, config: DictConfig, command: Command, env: LaunchEnv) -> None:
        super().__init__(config, command)
        self._env = env
        self._is_leader = env.index == 0
        self._coordinator: Coordinator
        self._is_distributed = True
        self._server_nodes: list[list[int]] = []  # the launchers of each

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
                self._follow()
            own = summary if self._is_leader else None
            shared: Summary = coordinator.all_gather(own, with_servers=True)[0]
        return shared

    def _follow(self) -> None:
        self._take_from_leader()
        if self._env.index in self._coordinator.on_servers:
            return self._serve()
        spec = self._prepare_ranks()
        self._say_once_started("Working")
        self.train(spec, self.send)

    def _say_once_started(self, activity: str) -> None:
        if self._env.started_by == "hand":
            self.display.say(f"{activity}. The display is on {self._coordinator.members[0].host}.")

    def _take_from_leader(self) -> None:
        """Takes the leader's folder and start point, and its word on which machines are servers."""
        coordinator, count = self._coordinator, 0
        consistency.check_version(coordinator)
        nodes = servers.find_nodes(coordinator)
        if self._is_leader:  # a resumed job's settings come from its checkpoint
            count = check_server_nodes(self.settings().strategy, len(nodes))
        own = json.dumps(_START_ADAPTER.dump_python(self.start), default=str)
        self.config.run_dir, start, count = coordinator.all_gather(
            [self.config.run_dir, own, count]
        )[0]
        self.start = _START_ADAPTER.validate_python(json.loads(start))
        self._server_nodes = nodes[len(nodes) - count :]
        coordinator.on_servers = [index for node in self._server_nodes for index in node]
        if count:
            consistency.check_configs(coordinator, launch_settings(self.config), with_servers=True)

    def prepare(self) -> RunSpec:
        self._take_from_leader()
        return self._prepare_ranks()

    def _prepare_ranks(self) -> RunSpec:
        """Returns the spec to run, and tells the servers' machines whether it needs them."""
        spec = super().prepare()
        if not (count := len(self._server_nodes)):
            return spec
        settings = spec.config.strategy
        is_used = settings.reduce == "herring" and self._is_distributed
        self._coordinator.all_gather([is_used, settings.timeout_s], with_servers=True)
        if not is_used:
            idle = plural(count, "server")
            self.send(Notice(f"strategy={settings.name} does not use Herring, nor its {idle}."))
            return spec
        return replace(
            spec, servers=servers.server_info(self._coordinator, count, settings.timeout_s)
        )

    def _serve(self) -> None:
        """What a launcher does on a server's machine, in place of `prepare` and `train`."""
        coordinator, firsts = self._coordinator, [node[0] for node in self._server_nodes]
        is_used, timeout_s = coordinator.all_gather(with_servers=True)[0]
        signals.stop_request.can_defer = True  # the ranks will save
        self._say_once_started("Serving" if is_used else "Waiting")
        if is_used and self._env.index in firsts:
            info = servers.server_info(coordinator, len(firsts), timeout_s)
            servers.run_server(coordinator, info, firsts.index(self._env.index), self.send)
        self._end_together(has_stopped=False)

    def _end_together(self, has_stopped: bool) -> None:
        """Waits for all the launchers and their logs. Raises if a signal has stopped any ranks."""
        if any(self._coordinator.all_gather(has_stopped, with_servers=True)):
            raise Interrupted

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
        self._is_distributed, local_count = distributed, len(coordinator.local_launchers)
        if env.started_by == "hand" or (env.started_by == "srun" and local_count == 1):
            own = place(config, distributed, cpu_ranks=1, launchers=local_count)
        else:  # one rank a launcher; a machine may run several torchruns, to emulate several nodes
            local = os.environ.get(
                "LOCAL_RANK" if env.started_by == "torchrun" else "SLURM_LOCALID"
            )
            index = int(local or coordinator.local_launchers.index(env.index))
            started = int(os.environ.get("LOCAL_WORLD_SIZE") or local_count)
            own = place_one(config, distributed, index, started, local_count, env.started_by)
        counts = [count or 0 for count in coordinator.all_gather(len(own.devices))]
        machines = len({m.machine for m, n in zip(coordinator.members, counts, strict=True) if n})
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
            server_nodes=len(self._server_nodes),
        )

    def build_spec(self) -> RunSpec:
        """Checks the job on every launcher that is not on a server's machine."""
        coordinator, config = self._coordinator, self.settings()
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
            self._end_together(has_stopped)
        finally:
            with contextlib.suppress(StoreUnreachable, OSError):
                for rank in range(spec.placement.ranks) if self._is_leader else ():
                    if (text := self._coordinator.fetch(name := f"rank{rank}.log")) is not None:
                        with Path(spec.config.run_dir, "logs", name).open("ab") as log:
                            log.write(text.encode())

    def name_rank(self, failure: WorkerFailed) -> str:
        return f"Rank {failure.rank} on {self._coordinator.members[self._env.index].host}"
