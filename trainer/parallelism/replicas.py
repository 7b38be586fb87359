"""What DDP and the pipeline share: how each replica is split, and how the replicas sum."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from shoal.strategies.errors import plural
from shoal.strategies.lightning.distributed import check_no_sync_batchnorm
from shoal.strategies.options import Reduce, check_axes, check_group_size, check_shard
from shoal.strategies.parallel.herring.dedicated import HerringServers
from shoal.strategies.parallel.herring.hook import Herring
from shoal.strategies.parallel.herring.topology import assign_machines
from shoal.strategies.profiling.tensor_split import may_split, nothing_splits
from shoal.trainer.config.schema import StrategyConfig
from shoal.trainer.protocol.run_spec import Placement, RunSpec, ServerInfo

_HERRING_KEYS = ("servers", "ranks_per_machine", "wire_dtype")


def used_keys(settings: StrategyConfig) -> list[str]:
    return [
        *("shard", "reduce", "sync_bn", "tensor_parallel", "context_parallel"),
        *(_HERRING_KEYS if settings.reduce == "herring" else ()),
        *(["shard_group_size"] if settings.shard != "none" else ()),
        *(["sync_bn_group_size"] if settings.sync_bn else ()),
    ]


def ranks_per_stage(settings: StrategyConfig, ranks: int, model: nn.Module) -> int:
    """Refuses sizes of tensor and context parallelism that the job's ranks or model do not fit."""
    tensor = settings.tensor_parallel
    per_stage = check_axes(tensor, settings.context_parallel, ranks, "strategy.")
    if tensor > 1 and not may_split(model, tensor):
        raise nothing_splits(model, tensor)
    return per_stage


def check(
    settings: StrategyConfig, ranks: int, replicas: int, model: nn.Module, in_pipeline: bool
) -> None:
    check_shard(settings.shard, in_pipeline, settings.reduce == "herring", "strategy.")
    if settings.reduce == "herring" and settings.ranks_per_machine is not None:
        assign_machines(settings.ranks_per_machine, ranks, "strategy.ranks_per_machine")
    if settings.shard != "none":
        check_group_size(settings.shard_group_size, replicas, "strategy.shard_group_size")
    if settings.sync_bn:
        check_group_size(settings.sync_bn_group_size, replicas, "strategy.sync_bn_group_size")
    else:
        check_no_sync_batchnorm(model)


def _server_notices(servers: int, machines: int, replicas: int) -> Iterator[str]:
    """Compares the busiest link's load, in gradients sent, with that of a job without servers."""
    peers = min(machines, replicas)  # the machines that hold any one weight
    without = 2 * (peers - 1) / peers
    if without <= 1:
        yield "Dedicated servers gain nothing unless 3 or more machines sum each gradient."
    elif machines / servers >= without:
        yield (
            f"With {plural(servers, 'server')} for {machines} machines, a server's link carries "
            f"{machines / servers:.2f} times a machine's gradients, and without servers no link "
            f"would carry more than {without:.2f} times. They gain most at {machines} servers."
        )


def notices(settings: StrategyConfig, placement: Placement, replicas: int) -> Iterator[str]:
    """Says so if tensor parallelism leaves a machine, or Herring has nothing to gain."""
    if placement.local_ranks % settings.tensor_parallel and placement.machines > 1:
        yield (
            f"strategy.tensor_parallel={settings.tensor_parallel} spans machines, so every block "
            "waits for the link between them. A pipeline over the machines sends far less."
        )
    if settings.reduce != "herring":
        return
    machines = placement.machines
    if settings.ranks_per_machine is not None:
        machines = len(set(assign_machines(settings.ranks_per_machine, placement.ranks)))
    if machines == 1:
        idle = ", and strategy.wire_dtype has no effect" if settings.wire_dtype else ""
        if placement.server_nodes:
            idle += ". The servers have nothing to sum, unless strategy.ranks_per_machine is lower"
        yield f"All the ranks count as one machine, so Herring uses the backend's all-reduce{idle}."
    elif placement.server_nodes:
        yield from _server_notices(placement.server_nodes, machines, replicas)
    elif machines == placement.ranks and not settings.wire_dtype:
        yield "With one rank on each machine, Herring sends as much as a ring does."


def dedicated_servers(info: ServerInfo) -> HerringServers:
    host, port, prefix = info.store
    return HerringServers(host, port, info.count, prefix, timedelta(seconds=info.timeout_s))


def _reduce(run: RunSpec) -> Reduce | Herring:
    settings = run.config.strategy
    if settings.reduce != "herring":
        return settings.reduce
    dtype = getattr(torch, settings.wire_dtype) if settings.wire_dtype else None
    servers = dedicated_servers(run.servers) if run.servers else settings.servers
    return Herring(None, servers, settings.ranks_per_machine, dtype)


def arguments(run: RunSpec) -> dict[str, Any]:
    """These settings, as the strategies' constructors take them."""
    settings = run.config.strategy
    return {
        "shard": settings.shard,
        "shard_group_size": settings.shard_group_size if settings.shard != "none" else None,
        "tensor_parallel": settings.tensor_parallel,
        "context_parallel": settings.context_parallel,
        "reduce": _reduce(run),
        "sync_bn": settings.sync_bn,
        "sync_bn_group_size": settings.sync_bn_group_size if settings.sync_bn else None,
    }
