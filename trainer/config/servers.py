"""Checks the settings of dedicated servers against the job's machines."""

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.schema import StrategyConfig

_WITHOUT = "strategy.servers=per_device strategy.server_nodes=null"


def check_server_nodes(settings: StrategyConfig, nodes: int) -> int:
    """Returns how many of the job's `nodes` machines are dedicated servers."""
    count, is_dedicated = settings.server_nodes, settings.servers == "dedicated"
    if not is_dedicated and count is None:
        return 0
    if nodes == 1:
        asked = "strategy.servers=dedicated" if is_dedicated else f"strategy.server_nodes={count}"
        raise ShoalError(
            f"{asked} needs machines beside the one that trains, and this job has no other.\n"
            f"Try {_WITHOUT}, or start it on several machines."
        )
    if count is None:
        raise ShoalError(
            f"strategy.servers=dedicated does not say how many of the {nodes} machines only sum "
            f"gradients.\nTry strategy.server_nodes={nodes // 2}."
        )
    if count >= nodes:
        raise ShoalError(
            f"strategy.server_nodes={count} leaves none of this job's {plural(nodes, 'machine')} "
            f"to train.\nTry strategy.servers=dedicated strategy.server_nodes={nodes // 2}."
        )
    if not is_dedicated:
        raise ShoalError(
            f"strategy.server_nodes={count} is for dedicated servers, and "
            f"strategy.servers={settings.servers} has none.\n"
            "Try strategy.servers=dedicated, or strategy.server_nodes=null."
        )
    return count


def refuse_planning(settings: StrategyConfig, asked_by: str) -> None:
    """Refuses to compare strategies for a job with dedicated servers."""
    if settings.servers == "dedicated" or settings.server_nodes is not None:
        raise ShoalError(
            f"{asked_by} has no cost model of dedicated servers.\n"
            f"Try {_WITHOUT}, on the training machines alone."
        )
