"""Finds the machines of Herring's dedicated servers, and runs the server of one of them."""

import os

from shoal.strategies.errors import ShoalError
from shoal.trainer.launcher.cluster.coordinator import Coordinator
from shoal.trainer.launcher.processes import RankStuck, WorkerFailed, launch
from shoal.trainer.protocol.events import Send
from shoal.trainer.protocol.run_spec import ServerInfo

_NODE_VARIABLES = {"torchrun": "GROUP_RANK", "srun": "SLURM_NODEID", "hand": "NODE_RANK"}


def find_nodes(coordinator: Coordinator) -> list[list[int]]:
    """Returns the launchers of each node, with the leader's first. All launchers must call it.

    A node is what the job was started as, so one machine can stand in for several.
    """
    numbers = coordinator.all_gather(os.environ.get(_NODE_VARIABLES[coordinator.env.started_by]))
    nodes: dict[tuple[str, str | None], list[int]] = {}
    for index, (member, number) in enumerate(zip(coordinator.members, numbers, strict=True)):
        nodes.setdefault((member.machine, number), []).append(index)
    return list(nodes.values())


def server_info(coordinator: Coordinator, count: int, timeout_s: float) -> ServerInfo:
    host, port, prefix = coordinator.store
    return ServerInfo((host, port, f"{prefix}/servers"), count, timeout_s)


def run_server(coordinator: Coordinator, info: ServerInfo, index: int, send: Send) -> None:
    """Runs server `index` in a process of its own, until the ranks have finished."""

    def watch() -> bool:
        coordinator.poll()
        return coordinator.has_timed_out

    job = (info, index, coordinator.interface())
    try:
        launch("shoal.trainer.worker.server:serve", [job], send, watch=watch, may_idle=True)
    except WorkerFailed as failure:
        verb = "is stuck" if isinstance(failure, RankStuck) else "failed"
        host = coordinator.members[coordinator.env.index].host
        raise ShoalError(f"The server on {host} {verb}.\n{failure}") from None
