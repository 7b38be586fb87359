"""The spec of `strategy=ddp`, and of its variants with sharding, SyncBatchNorm and Herring."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.data_parallel import DataParallelStrategy
from shoal.strategies.parallel.layout import Layout
from shoal.trainer.config.schema import Config, StrategyConfig
from shoal.trainer.parallelism import replicas
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.protocol.planning import CostModel
from shoal.trainer.protocol.run_spec import Placement, RunSpec


class DataParallelSpec(StrategySpec):
    def build(self, run: RunSpec, **arguments: Any) -> MicrobatchStrategy:
        return DataParallelStrategy(**replicas.arguments(run) | arguments)

    def used_keys(self, settings: StrategyConfig) -> list[str]:
        return [*super().used_keys(settings), *replicas.used_keys(settings)]

    def default_cpu_ranks(self, settings: StrategyConfig) -> int | None:
        return settings.ranks_per_stage if settings.axes() else None

    def split_work(
        self,
        config: Config,
        placement: Placement,
        model: nn.Module,
        batch_size: int | None,
        balance: list[int] | None,
    ) -> Layout | None:
        count = placement.ranks // replicas.ranks_per_stage(config.strategy, placement.ranks, model)
        super().split_work(config, replace(placement, ranks=count), model, batch_size, balance)
        replicas.check(config.strategy, placement.ranks, count, model, in_pipeline=False)
        return None

    def notices(self, config: Config, placement: Placement, layout: Layout | None) -> Iterator[str]:
        settings = config.strategy
        yield from replicas.notices(
            settings, placement, placement.ranks // settings.ranks_per_stage
        )
        if settings.shard != "none" and placement.ranks == settings.tensor_parallel:
            where = "rank" if placement.ranks == 1 else "replica"
            yield f"strategy.shard={settings.shard} saves nothing on a single {where}."

    def cost_model(self, settings: StrategyConfig) -> CostModel | None:
        has_herring = settings.reduce == "herring"
        return CostModel(settings.name, False, has_herring, (settings.shard,), has_axes=True)
