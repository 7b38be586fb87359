"""From a config's `strategy` to the Lightning strategy, by way of its checks."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from shoal.strategies.base import ChunkedStrategy
from shoal.strategies.ddp import DataParallelStrategy, refuse_synchronised
from shoal.strategies.options import check_chunks, check_group_size
from shoal.strategies.pipeline.layout import Layout, plan_layout
from shoal.strategies.pipeline.strategy import PipelineStrategy, sequence_of
from shoal.strategies.single import SingleStrategy
from shoal.trainer.plan import Placement, Plan
from shoal.trainer.schema import Config, StrategyConfig, as_text

_USED_KEYS = {
    "single": (),
    "pipe": ("stages", "balance", "fixed_shapes", "timeout_s"),
    "ddp": ("sync_bn", "sync_bn_group_size", "timeout_s"),
    "ddp_syncbn": ("sync_bn", "sync_bn_group_size", "timeout_s"),
}


def idle_settings(config: Config) -> Iterator[str]:
    """A notice for each setting that the chosen strategy has no use for."""
    name = config.strategy.name
    idle: dict[str, Any] = {
        f"strategy.{key}": value
        for key, value in config.strategy
        if key not in ("name", *_USED_KEYS[name])
        and value != StrategyConfig.model_fields[key].default
    }
    if config.strategy.sync_bn_group_size and not config.strategy.sync_bn:
        idle["strategy.sync_bn_group_size"] = config.strategy.sync_bn_group_size
    if name != "pipe" and config.schedule != "auto":
        idle["schedule"] = config.schedule
    devices = config.trainer.devices
    count = len(devices) if isinstance(devices, list) else devices
    if name == "single" and count not in ("auto", 1):
        idle["trainer.devices"] = devices
    for key, value in idle.items():
        yield f"{key}={as_text(value)} has no effect under strategy={name}."


def check_norms(settings: StrategyConfig, ranks: int, model: nn.Module) -> None:
    if settings.sync_bn:
        check_group_size(settings.sync_bn_group_size, ranks, "strategy.sync_bn_group_size")
    else:
        refuse_synchronised(model)


def plan_split(
    config: Config, placement: Placement, model: nn.Module, batch_size: int | None
) -> Layout | None:
    """Checks that the work can be split as asked, and fills in `chunks`."""
    if config.strategy.name != "pipe":
        config.chunks = config.chunks or 1
        check_chunks(config.chunks, batch_size, placement.ranks, "data.batch_size")
        if config.strategy.name != "single":
            check_norms(config.strategy, placement.ranks, model)
        return None
    layout = plan_layout(
        world_size=placement.ranks,
        layers=len(sequence_of(model)),
        batch_size=batch_size,
        chunks=config.chunks,
        schedule=config.schedule,
        balance=config.strategy.balance,
        stages=config.strategy.stages,
        in_config=True,
    )
    config.chunks = layout.chunks
    return layout


def build_strategy(plan: Plan) -> ChunkedStrategy:
    config, settings = plan.config, plan.config.strategy
    if settings.name == "single":
        return SingleStrategy(config.chunks, config.checkpoint, logger=False)
    common: dict[str, Any] = {
        "chunks": config.chunks,
        "checkpoint": config.checkpoint,
        "logger": False,
        "timeout": timedelta(seconds=settings.timeout_s),
        "cluster_environment": LightningEnvironment(),  # and not SLURM's, in a one-task allocation
    }
    if plan.layout is None:
        group_size = settings.sync_bn_group_size if settings.sync_bn else None
        return DataParallelStrategy(
            sync_bn=settings.sync_bn, sync_bn_group_size=group_size, **common
        )
    return PipelineStrategy(
        schedule=config.schedule,
        balance=settings.balance,
        stages=plan.layout.ranks,
        fixed_shapes=settings.fixed_shapes,
        **common,
    )
