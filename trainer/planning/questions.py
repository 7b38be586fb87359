"""What a config leaves to the planner, and when an earlier choice still holds. Imports no torch."""

from collections.abc import Collection
from typing import Any

from shoal.strategies.pipeline.layout import Layout
from shoal.trainer.checkpoints.catalog import Facts
from shoal.trainer.plan import Placement
from shoal.trainer.planning.choices import Question
from shoal.trainer.schema import Config
from shoal.trainer.units import bytes_in

CHOSEN = ("chunks", "checkpoint", "schedule")
# All but gpipe, whose reversed backward pass would make the rounding depend on a timing.
_FOR_A_RUN = ("zero_bubble", "zbv", "interleaved", "1f1b")


def open_keys(config: Config) -> tuple[str, ...]:
    keys = CHOSEN if config.strategy.name == "pipe" else CHOSEN[:2]
    return tuple(key for key in keys if getattr(config, key) == "auto")


def recall(config: Config, facts: Facts, ranks: int) -> bool:
    """Fills in what a checkpoint's run chose, if it was chosen for these very circumstances."""
    then, saved, keys = facts.choice, facts.config, open_keys(config)
    if then is None or then["ranks"] != ranks or not keys:
        return False
    settings = config.strategy.model_dump(include={"name", "stages", "balance"})
    if (
        saved.get("memory_limit") != config.memory_limit
        or any(saved["strategy"].get(key) != value for key, value in settings.items())
        or any(getattr(config, key) not in ("auto", None, then[key]) for key in CHOSEN)
    ):
        return False
    for key in keys:
        setattr(config, key, then[key])
    return True


def _fixed(config: Config, keys: Collection[str]) -> dict[str, Any]:
    """The values of those keys that are not `auto`."""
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


def of_a_run(
    config: Config, keys: Collection[str], placement: Placement, layout: Layout | None
) -> Question | None:
    """`keys` are those still open. None if the answer would change nothing."""
    can_recut = layout is not None and layout.ranks > 1 and config.strategy.balance == "auto"
    if not (config.memory_limit or {*keys} - {"schedule"} or (keys and can_recut)):
        return None
    fixed = _fixed(config, {*CHOSEN, "strategy.balance"} - set(keys))
    if layout is None:
        fixed |= {"schedules": None, "balance": None}
    elif "schedule" in keys:
        fixed["schedules"] = _FOR_A_RUN if layout.ranks > 1 else (layout.schedule,)
    stages = layout.ranks if layout else None
    return Question(placement.ranks, placement.local_ranks, config.strategy.name, stages, **fixed)


def of_a_survey(config: Config, keys: Collection[str], ranks: int, per_machine: int) -> Question:
    """Only the command line, whose `keys` these are, narrows the search. An experiment does not."""
    name = config.strategy.name if "strategy" in keys else None
    fixed, stages = _fixed(config, keys), config.strategy.stages
    if name not in (None, "pipe"):
        fixed |= {"schedules": None, "balance": None}
    if name == "single":
        ranks = per_machine = 1
    return Question(
        ranks, per_machine, name, stages if "strategy.stages" in keys else None, **fixed
    )
