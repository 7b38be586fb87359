"""The one place that knows the strategies by name.

A built-in strategy has an entry here and a file in `conf/strategy/`. Anyone else's needs only such
a file, which names its spec as `_target_`.
"""

from torch import nn

from shoal.strategies.errors import ShoalError, not_a_choice
from shoal.strategies.model.blocks import find_blocks
from shoal.trainer.config import components
from shoal.trainer.config.schema import StrategyConfig
from shoal.trainer.parallelism.data_parallel import DataParallelSpec
from shoal.trainer.parallelism.pipeline import PipelineSpec
from shoal.trainer.parallelism.single import SingleSpec
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.protocol.planning import CostModel

_SINGLE, _PIPELINE, _DATA_PARALLEL, _SHARDED = "single", "pipe", "ddp", "fsdp"
_BUILT_IN: dict[str, type[StrategySpec]] = {
    _SINGLE: SingleSpec,
    _PIPELINE: PipelineSpec,
    _DATA_PARALLEL: DataParallelSpec,
    _SHARDED: DataParallelSpec,
    "ddp_syncbn": DataParallelSpec,
    "ddp_herring": DataParallelSpec,
}


def find(settings: StrategyConfig) -> StrategySpec:
    """Returns the spec that a config's `strategy` names."""
    name, node = settings.name, settings.node
    if "_target_" not in node:
        if name not in _BUILT_IN:
            raise not_a_choice("strategy.name", name, list(_BUILT_IN))
        return _BUILT_IN[name]()
    if name in _BUILT_IN:
        raise ShoalError(
            f"strategy._target_={node['_target_']} cannot take the built-in name {name}.\n"
            "Try strategy.name=custom."
        )
    checked = components.check("strategy", node, [f"strategy.{key}" for key in node], [])
    with components.wrap_build_errors("strategy", node):
        spec = components.factory(checked, "strategy")()
    if not isinstance(spec, StrategySpec):
        raise ShoalError(
            f"strategy._target_={node['_target_']} gave a {type(spec).__name__}.\n"
            "Name a subclass of shoal.trainer.parallelism.StrategySpec, whose build returns it."
        )
    return spec


def planned_by_default(ranks: int) -> tuple[CostModel, ...]:
    """The strategies that `shoal plan` compares, if the command line names none."""
    every = (StrategyConfig(name=n) for n in (_DATA_PARALLEL if ranks > 1 else _SINGLE, _PIPELINE))
    return tuple(filter(None, (find(settings).cost_model(settings) for settings in every)))


def for_measuring(settings: StrategyConfig) -> StrategyConfig:
    """The strategy whose ranks take the measurements of `shoal plan`."""
    return StrategyConfig(
        name=_DATA_PARALLEL, sync_bn=settings.sync_bn, timeout_s=settings.timeout_s
    )


def leaner_than(spec: StrategySpec, model: nn.Module) -> str | None:
    """The name of a strategy under which a rank would hold less of this model, if there is one."""
    return _PIPELINE if not spec.pipelined and len(find_blocks(model)) > 1 else None
