"""Connects a config's `strategy` to a Lightning strategy, through one spec for each."""

from shoal.trainer.parallelism.data_parallel import DataParallelSpec
from shoal.trainer.parallelism.pipeline import PipelineSpec
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.protocol.planning import CostModel

__all__ = ["CostModel", "DataParallelSpec", "PipelineSpec", "StrategySpec"]
