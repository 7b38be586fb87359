"""From a config's `strategy` to the Lightning strategy, by way of its checks."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from shoal.strategies.base import ChunkedStrategy
from shoal.strategies.ddp import DataParallelStrategy
from shoal.strategies.distributed import refuse_synchronised
from shoal.strategies.herring.hook import Herring
from shoal.strategies.herring.machines import assign
from shoal.strategies.options import Reduce, check_chunks, check_group_size
from shoal.strategies.pipeline.layout import Layout, plan_layout
from shoal.strategies.pipeline.strategy import PipelineStrategy, sequence_of
from shoal.strategies.single import SingleStrategy
from shoal.trainer.plan import Placement, Plan
from shoal.trainer.schema import Config, StrategyConfig, as_text

_REPLICA_KEYS = ("reduce", "sync_bn", "timeout_s")
_PIPE_KEYS = ("stages", "balance", "fixed_shapes")
_HERRING_KEYS = ("servers", "ranks_per_machine", "wire_dtype")


def _used_keys(settings: StrategyConfig) -> list[str]:
    if settings.name == "single":
        return ["name"]
    return [
        *("name", *_REPLICA_KEYS),
        *(_PIPE_KEYS if settings.name == "pipe" else ()),
        *(_HERRING_KEYS if settings.reduce == "herring" else ()),
        *(["sync_bn_group_size"] if settings.sync_bn else ()),
    ]


def idle_settings(config: Config) -> Iterator[str]:
    """A notice for each setting that the chosen strategy has no use for."""
    name = config.strategy.name
    idle: dict[str, Any] = {
        f"strategy.{key}": value
        for key, value in config.strategy
        if key not in _used_keys(config.strategy)
        and value != StrategyConfig.model_fields[key].default
    }
    if name != "pipe" and config.schedule != "auto":
        idle["schedule"] = config.schedule
    devices = config.trainer.devices
    count = len(devices) if isinstance(devices, list) else devices
    if name == "single" and count not in ("auto", 1):
        idle["trainer.devices"] = devices
    for key, value in idle.items():
        yield f"{key}={as_text(value)} has no effect under strategy={name}."


def idle_herring(config: Config, placement: Placement, layout: Layout | None) -> Iterator[str]:
    settings = config.strategy
    if layout is not None and layout.replicas == 1:
        for key in ("reduce", "sync_bn"):
            if (value := getattr(settings, key)) != StrategyConfig.model_fields[key].default:
                yield f"strategy.{key}={as_text(value)} has no effect on a single pipeline."
    elif settings.name != "single" and settings.reduce == "herring":
        machines = placement.machines
        if settings.ranks_per_machine is not None:
            machines = len(set(assign(settings.ranks_per_machine, placement.ranks)))
        if machines == 1:
            idle = ", and strategy.wire_dtype has no effect" if settings.wire_dtype else ""
            yield f"All the ranks count as one machine, so Herring has no link to spare{idle}."
        elif machines == placement.ranks and not settings.wire_dtype:
            yield "With one rank on each machine, Herring sends as much as a ring does."


def _check_replicas(settings: StrategyConfig, ranks: int, replicas: int, model: nn.Module) -> None:
    if settings.reduce == "herring" and settings.ranks_per_machine is not None:
        assign(settings.ranks_per_machine, ranks, "strategy.ranks_per_machine")
    if settings.sync_bn:
        check_group_size(settings.sync_bn_group_size, replicas, "strategy.sync_bn_group_size")
    else:
        refuse_synchronised(model)


def plan_split(
    config: Config,
    placement: Placement,
    model: nn.Module,
    batch_size: int | None,
    balance: list[int] | None = None,
) -> Layout | None:
    """Checks that the work can be split as asked, and puts defaults for what is not yet chosen."""
    chunks = None if config.chunks == "auto" else config.chunks
    config.checkpoint = "never" if config.checkpoint == "auto" else config.checkpoint
    if config.strategy.name != "pipe":
        config.chunks = chunks or 1
        check_chunks(config.chunks, batch_size, placement.ranks, "data.batch_size")
        if config.strategy.name != "single":
            _check_replicas(config.strategy, placement.ranks, placement.ranks, model)
        return None
    layout = plan_layout(
        world_size=placement.ranks,
        layers=len(sequence_of(model)),
        batch_size=batch_size,
        chunks=chunks,
        schedule=config.schedule,
        balance=balance or config.strategy.balance,
        stages=config.strategy.stages,
        in_config=True,
    )
    config.chunks = layout.chunks
    _check_replicas(config.strategy, placement.ranks, layout.replicas, model)
    return layout


class _Placed(LightningEnvironment):
    """Lightning would work the ranks out again, and take all machines to have as many."""

    def __init__(self, placement: Placement, index: int) -> None:
        super().__init__()
        self._placement, self._index = placement, index

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._placement.ranks

    def global_rank(self) -> int:
        return self._placement.first_rank + self._index

    def local_rank(self) -> int:
        return self._placement.first_local_rank + self._index

    def set_global_rank(self, rank: int) -> None:
        pass


def _reduce(settings: StrategyConfig) -> Reduce | Herring:
    if settings.reduce != "herring":
        return settings.reduce
    dtype = getattr(torch, settings.wire_dtype) if settings.wire_dtype else None
    return Herring(None, settings.servers, settings.ranks_per_machine, dtype)


def build_strategy(plan: Plan, index: int) -> ChunkedStrategy:
    """For the launcher's rank number `index`."""
    config, settings, placement = plan.config, plan.config.strategy, plan.placement
    assert config.chunks != "auto"
    assert config.checkpoint != "auto"
    if settings.name == "single":
        return SingleStrategy(config.chunks, config.checkpoint, logger=False)
    on_cuda = placement.accelerator == "cuda"
    device = torch.device("cuda", placement.devices[index]) if on_cuda else torch.device("cpu")
    common: dict[str, Any] = {
        "chunks": config.chunks,
        "checkpoint": config.checkpoint,
        "reduce": _reduce(settings),
        "sync_bn": settings.sync_bn,
        "sync_bn_group_size": settings.sync_bn_group_size if settings.sync_bn else None,
        "logger": False,
        "timeout": timedelta(seconds=settings.timeout_s),
        "cluster_environment": _Placed(placement, index),
        "parallel_devices": [device] * placement.local_ranks,  # a rank reads only its own entry
    }
    if plan.layout is None:
        return DataParallelStrategy(**common)
    return PipelineStrategy(
        schedule=config.schedule,
        balance=plan.balance or settings.balance,
        stages=plan.layout.ranks,
        fixed_shapes=settings.fixed_shapes,
        **common,
    )
