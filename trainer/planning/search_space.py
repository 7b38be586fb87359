"""Builds the planner's search space from a config, and reuses a checkpoint's earlier choice."""

from collections.abc import Collection
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.strategies.options import check_axes, check_shard
from shoal.strategies.parallel.layout import Layout
from shoal.trainer.config.schema import Config
from shoal.trainer.config.units import bytes_in
from shoal.trainer.config.values import as_overrides
from shoal.trainer.parallelism import registry
from shoal.trainer.protocol.checkpoint import CheckpointMetadata
from shoal.trainer.protocol.planning import AUTO, AXES, PLANNED_KEYS, CostModel, SearchSpace
from shoal.trainer.protocol.run_spec import Placement

# The schedules that a training run chooses from. gpipe runs its backward passes in reverse order,
# so allowing it would make the gradients' rounding depend on a timing measurement.
_AUTO_SCHEDULES = ("zero_bubble", "zbv", "interleaved", "1f1b")


def auto_keys(config: Config, pipelined: bool) -> tuple[str, ...]:
    """Returns the keys that are set to `auto`, of those that apply to the strategy."""
    keys = PLANNED_KEYS if pipelined else PLANNED_KEYS[:2]
    return tuple(key for key in keys if getattr(config, key) == "auto")


def restore_choice(
    config: Config, keys: Collection[str], metadata: CheckpointMetadata, ranks: int
) -> bool:
    """Sets the `auto` keys to what the checkpoint's run chose. Returns whether it has.

    The world size, the memory limit, the strategy and the keys that are not `auto` must match.
    """
    chosen, saved = metadata.choice, metadata.config
    if chosen is None or chosen["ranks"] != ranks or not keys:
        return False
    settings = config.strategy.model_dump(include={"name", "stages", "balance", "shard", *AXES})
    if (
        saved.get("memory_limit") != config.memory_limit
        or any(
            ({"shard": "none"} | dict.fromkeys(AXES, 1) | saved["strategy"]).get(key) != value
            for key, value in settings.items()
        )
        or any(getattr(config, key) not in ("auto", None, chosen[key]) for key in PLANNED_KEYS)
    ):
        return False
    for key in keys:
        setattr(config, key, chosen[key])
    return True


def _fixed(config: Config, keys: Collection[str]) -> dict[str, Any]:
    """Returns the fields of `SearchSpace` that `keys` fix, leaving those that are `auto` open."""
    values = {
        "chunks": config.chunks,
        "checkpoint": config.checkpoint,
        "schedule": config.schedule,
        "strategy.balance": config.strategy.balance,
    }
    fixed: Any = {key: value for key, value in values.items() if key in keys and value != "auto"}
    return {
        "chunks": fixed.get("chunks"),
        "checkpoint": fixed.get("checkpoint"),
        "schedules": (fixed["schedule"],) if "schedule" in fixed else None,
        "balance": tuple(fixed.get("strategy.balance", ())) or None,
        "limit": None if config.memory_limit is None else bytes_in(config.memory_limit),
    }


def _cost_model(config: Config, asked_by: str, fix: str) -> CostModel:
    if (model := registry.find(config.strategy).cost_model(config.strategy)) is None:
        raise ShoalError(
            f"{asked_by} needs the planner, which has no cost model of "
            f"strategy={config.strategy.name}.\nTry {fix}, or give that strategy a cost_model."
        )
    return model


def for_run(
    config: Config,
    keys: Collection[str],
    placement: Placement,
    layout: Layout | None,
    leaner_strategy: str | None,
) -> SearchSpace | None:
    """Returns the search space of a training run, or None if there is nothing to plan.

    `keys` are those that are set to `auto`.
    """
    can_rebalance = layout is not None and layout.ranks > 1 and config.strategy.balance == "auto"
    if not (config.memory_limit or {*keys} - {"schedule"} or (keys and can_rebalance)):
        return None
    fixed = _fixed(config, {*PLANNED_KEYS, "strategy.balance"} - set(keys))
    if layout is None:
        fixed |= {"schedules": None, "balance": None}
    elif "schedule" in keys:
        fixed["schedules"] = _AUTO_SCHEDULES if layout.ranks > 1 else (layout.schedule,)
    asked = dict.fromkeys(keys, "auto")
    fixes = {
        key: layout.schedule if layout and key == "schedule" else getattr(config, key)
        for key in keys
    }
    if config.memory_limit:
        asked["memory_limit"], fixes["memory_limit"] = str(config.memory_limit), None
    model = _cost_model(config, as_overrides(asked), as_overrides(fixes))
    stages = layout.ranks if layout else None
    fixed |= {key: getattr(config.strategy, key) if model.has_axes else 1 for key in AXES}
    return SearchSpace(
        placement.ranks,
        placement.local_ranks,
        (model,),
        stages,
        leaner_strategy=leaner_strategy,
        **fixed,
    )


def for_plan_command(
    config: Config, keys: Collection[str], ranks: int, per_machine: int, leaner_strategy: str | None
) -> SearchSpace:
    """Returns the search space of `shoal plan`. Only the command line's `keys` narrow it."""
    fixed = _fixed(config, keys)
    stages = config.strategy.stages if "strategy.stages" in keys else None
    is_shard_fixed = "strategy.shard" in keys
    sizes = [getattr(config.strategy, key) if f"strategy.{key}" in keys else None for key in AXES]
    check_axes(sizes[0] or 1, sizes[1] or 1, ranks, "strategy.")
    fixed |= dict(zip(AXES, sizes, strict=True))
    if "strategy" not in keys or config.strategy.name == AUTO:
        is_piped = bool(stages or fixed["schedules"] or fixed["balance"])
        check_shard(config.strategy.shard, is_piped and is_shard_fixed, prefix="strategy.")
        models = registry.planned_by_default(ranks, config.strategy, is_shard_fixed)
        return SearchSpace(ranks, per_machine, models, stages, **fixed)
    model = _cost_model(config, "shoal plan", "it without strategy=")
    model = model if is_shard_fixed else registry.with_shards_open(config.strategy) or model
    if not model.pipelined:
        fixed |= {"schedules": None, "balance": None, "leaner_strategy": leaner_strategy}
    if not registry.find(config.strategy).distributed:
        ranks = per_machine = 1
    fixed |= {} if model.has_axes else dict.fromkeys(AXES, 1)
    return SearchSpace(ranks, per_machine, (model,), stages, **fixed)
