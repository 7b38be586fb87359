"""The one place that knows the strategies by name.

A built-in strategy has an entry here and a file in `conf/strategy/`. Anyone else's needs only such
a file, which names its spec as `_target_`.
"""

from dataclasses import replace

from torch import nn

from shoal.strategies.errors import ShoalError, not_a_choice
from shoal.strategies.model.blocks import find_blocks
from shoal.trainer.config import components
from shoal.trainer.config.schema import StrategyConfig
from shoal.trainer.parallelism.data_parallel import DataParallelSpec
from shoal.trainer.parallelism.pipeline import PipelineSpec
from shoal.trainer.parallelism.single import SingleSpec
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.protocol.planning import AUTO, CostModel

_SINGLE, _PIPELINE, _DATA_PARALLEL, SHARDED = "single", "pipe", "ddp", "fsdp"
_BUILT_IN: dict[str, type[StrategySpec]] = {
    _SINGLE: SingleSpec,
    _PIPELINE: PipelineSpec,
    _DATA_PARALLEL: DataParallelSpec,
    AUTO: DataParallelSpec,  # until the planner has chosen, as its ranks are such replicas
    SHARDED: DataParallelSpec,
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
    checked = components.check("strategy", node, [f"strategy.{key}" for key in node])
    with components.wrap_build_errors("strategy", node):
        spec = components.factory(checked, "strategy")()
    if not isinstance(spec, StrategySpec):
        raise ShoalError(
            f"strategy._target_={node['_target_']} gave a {type(spec).__name__}.\n"
            "Name a subclass of shoal.trainer.parallelism.StrategySpec, whose build returns it."
        )
    return spec


def with_shards_open(settings: StrategyConfig) -> CostModel | None:
    """The strategy's cost model, which also tries `shard=optimizer` where that is a choice."""
    spec = find(settings)
    if (model := spec.cost_model(settings)) and "shard" in spec.used_keys(settings):
        return replace(model, shards=("none", "optimizer")) if settings.shard == "none" else model
    return model


def planned_by_default(
    ranks: int, given: StrategyConfig | None = None, is_shard_fixed: bool = False
) -> tuple[CostModel, ...]:
    """The strategies that the planner compares, if the command line names none."""
    given = given or StrategyConfig(name=AUTO)
    names = [_DATA_PARALLEL, SHARDED, _PIPELINE] if ranks > 1 else [_SINGLE, _PIPELINE]
    if is_shard_fixed and given.shard == "all" and ranks > 1:
        names = [SHARDED]
    elif is_shard_fixed or given.reduce == "herring":
        names = [name for name in names if name != SHARDED]
    models = []
    for name in names:
        shard = "all" if name == SHARDED else given.shard if is_shard_fixed else "none"
        own = StrategyConfig(name=name, shard=shard if ranks > 1 else "none", reduce=given.reduce)
        models.append(find(own).cost_model(own) if is_shard_fixed else with_shards_open(own))
    return tuple(filter(None, models))


def for_measuring(settings: StrategyConfig) -> StrategyConfig:
    """The strategy whose ranks take the measurements of `shoal plan`."""
    kept = settings.model_dump(include={"blocks", "sync_bn", "timeout_s"})
    return StrategyConfig(name=_DATA_PARALLEL, **kept)


def leaner_than(spec: StrategySpec, model: nn.Module) -> str | None:
    """The name of a strategy under which a rank would hold less of this model, if there is one."""
    return _PIPELINE if not spec.pipelined and len(find_blocks(model)) > 1 else None
