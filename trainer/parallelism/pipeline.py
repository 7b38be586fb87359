"""The spec of `strategy=pipe`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.pipeline import PipelineStrategy
from shoal.strategies.model.blocks import find_blocks
from shoal.strategies.parallel.layout import Layout, plan_layout
from shoal.trainer.config.schema import DEFAULT_CPU_RANKS, KEYS, Config, StrategyConfig
from shoal.trainer.config.values import as_text
from shoal.trainer.parallelism import replicas
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.protocol.planning import CostModel
from shoal.trainer.protocol.run_spec import Placement, RunSpec


class PipelineSpec(StrategySpec):
    pipelined = True

    def build(self, run: RunSpec, **arguments: Any) -> MicrobatchStrategy:
        assert run.layout is not None
        settings = run.config.strategy
        return PipelineStrategy(
            schedule=run.config.schedule,
            balance=run.balance or settings.balance,
            stages=run.layout.ranks,
            **replicas.arguments(run) | arguments,
        )

    def used_keys(self, settings: StrategyConfig) -> list[str]:
        own = ("stages", "balance", "fixed_shapes")
        return [*super().used_keys(settings), *own, *replicas.used_keys(settings)]

    def default_cpu_ranks(self, settings: StrategyConfig) -> int | None:
        stages = settings.stages or (DEFAULT_CPU_RANKS if settings.axes() else None)
        return stages and stages * settings.ranks_per_stage

    def split_work(
        self,
        config: Config,
        placement: Placement,
        model: nn.Module,
        batch_size: int | None,
        balance: list[int] | None,
    ) -> Layout | None:
        assert config.chunks != "auto"
        blocks = find_blocks(model, config.strategy.blocks)
        layout = plan_layout(
            world_size=placement.ranks,
            layers=len(blocks),
            layers_known=blocks.in_sequence,
            batch_size=batch_size,
            chunks=config.chunks,
            schedule=config.schedule,
            balance=balance or config.strategy.balance,
            stages=config.strategy.stages,
            in_config=True,
            per_stage=replicas.ranks_per_stage(config.strategy, placement.ranks, model),
        )
        config.chunks = layout.chunks
        replicas.check(config.strategy, placement.ranks, layout.replicas, model, in_pipeline=True)
        return layout

    def notices(self, config: Config, placement: Placement, layout: Layout | None) -> Iterator[str]:
        assert layout is not None
        if layout.replicas * config.strategy.ranks_per_stage > 1:
            yield from replicas.notices(config.strategy, placement, layout.replicas)
            return
        for key in ("shard", "reduce", "sync_bn"):
            if (value := getattr(config.strategy, key)) != KEYS[f"strategy.{key}"].default:
                yield f"strategy.{key}={as_text(value)} has no effect on a single pipeline."

    def memory_hints(self, placement: Placement, layout: Layout | None) -> list[str]:
        assert layout is not None
        return ["schedule=1f1b"] if layout.schedule != "1f1b" else []

    def cost_model(self, settings: StrategyConfig) -> CostModel | None:
        return CostModel(settings.name, pipelined=True, shards=(settings.shard,), has_axes=True)
