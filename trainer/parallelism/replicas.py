"""The settings of replicas, which DDP and the pipeline share: sharding, SyncBN and Herring."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shoal.strategies.distributed import check_no_sync_batchnorm
from shoal.strategies.herring.hook import Herring
from shoal.strategies.herring.topology import assign_machines
from shoal.strategies.options import Reduce, check_group_size, check_shard
from shoal.trainer.config.schema import StrategyConfig
from shoal.trainer.protocol.run_spec import Placement

_HERRING_KEYS = ("servers", "ranks_per_machine", "wire_dtype")


def used_keys(settings: StrategyConfig) -> list[str]:
    return [
        *("shard", "reduce", "sync_bn"),
        *(_HERRING_KEYS if settings.reduce == "herring" else ()),
        *(["sync_bn_group_size"] if settings.sync_bn else ()),
    ]


def check(
    settings: StrategyConfig, ranks: int, replicas: int, model: nn.Module, in_pipeline: bool
) -> None:
    check_shard(settings.shard, in_pipeline, settings.reduce == "herring", "strategy.")
    if settings.reduce == "herring" and settings.ranks_per_machine is not None:
        assign_machines(settings.ranks_per_machine, ranks, "strategy.ranks_per_machine")
    if settings.sync_bn:
        check_group_size(settings.sync_bn_group_size, replicas, "strategy.sync_bn_group_size")
    else:
        check_no_sync_batchnorm(model)


def notices(settings: StrategyConfig, placement: Placement) -> Iterator[str]:
    """Says so if Herring has nothing to gain on these machines."""
    if settings.reduce != "herring":
        return
    machines = placement.machines
    if settings.ranks_per_machine is not None:
        machines = len(set(assign_machines(settings.ranks_per_machine, placement.ranks)))
    if machines == 1:
        idle = ", and strategy.wire_dtype has no effect" if settings.wire_dtype else ""
        yield f"All the ranks count as one machine, so Herring has no link to spare{idle}."
    elif machines == placement.ranks and not settings.wire_dtype:
        yield "With one rank on each machine, Herring sends as much as a ring does."


def _reduce(settings: StrategyConfig) -> Reduce | Herring:
    if settings.reduce != "herring":
        return settings.reduce
    dtype = getattr(torch, settings.wire_dtype) if settings.wire_dtype else None
    return Herring(None, settings.servers, settings.ranks_per_machine, dtype)


def arguments(settings: StrategyConfig) -> dict[str, Any]:
    """These settings, as the strategies' constructors take them."""
    return {
        "shard": settings.shard,
        "reduce": _reduce(settings),
        "sync_bn": settings.sync_bn,
        "sync_bn_group_size": settings.sync_bn_group_size if settings.sync_bn else None,
    }
