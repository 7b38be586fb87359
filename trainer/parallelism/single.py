"""The spec of `strategy=single`."""

from typing import Any

from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.single import SingleStrategy
from shoal.trainer.config.schema import StrategyConfig
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.protocol.planning import CostModel
from shoal.trainer.protocol.run_spec import RunSpec


class SingleSpec(StrategySpec):
    distributed = False

    def build(self, run: RunSpec, **arguments: Any) -> MicrobatchStrategy:
        return SingleStrategy(**arguments)

    def cost_model(self, settings: StrategyConfig) -> CostModel | None:
        return CostModel(settings.name)
