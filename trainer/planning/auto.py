"""`strategy=auto`: which keys the user has fixed, and the config with a choice filled in."""

from collections.abc import Collection

from shoal.trainer.config.schema import Config
from shoal.trainer.config.values import dotted
from shoal.trainer.protocol.checkpoint import CheckpointMetadata
from shoal.trainer.protocol.planning import AUTO, AXES, CHOSEN_KEYS, Choice


def _was_auto(saved: CheckpointMetadata | None) -> bool:
    return saved is not None and saved.config["strategy"]["name"] == AUTO


def fixed_keys(overridden: Collection[str], saved: CheckpointMetadata | None) -> list[str]:
    """Those that the command line sets, now or when the run began."""
    goes_on = saved is not None and _was_auto(saved) and "strategy" not in overridden
    earlier = (saved.choice or {}).get("fixed", ()) if saved and goes_on else ()
    return [key for key in CHOSEN_KEYS if key in overridden or key in earlier]


def saved_choice(
    config: Config, fixed: Collection[str], saved: CheckpointMetadata | None, ranks: int
) -> Choice | None:
    """The checkpoint's choice, if the ranks, the memory limit and the `fixed` keys allow it."""
    if saved is None or saved.choice is None or not _was_auto(saved):
        return None
    chosen, balance = saved.choice, tuple(saved.balance) if saved.balance else None
    choice = Choice(
        chosen["strategy"],
        chosen["chunks"],
        chosen["checkpoint"],
        saved.stages or 1,
        chosen["schedule"] if balance else None,
        balance,
        chosen["shard"],
        *(chosen.get(key, 1) for key in AXES),
    )
    asked, then = (
        dict(dotted(each.model_dump())) for each in (config, with_choice(config, choice))
    )
    is_allowed = all(asked[key] in (AUTO, None, then[key]) for key in fixed)
    is_alike = (chosen["ranks"], saved.config["memory_limit"]) == (ranks, config.memory_limit)
    return choice if is_allowed and is_alike else None


def with_choice(config: Config, choice: Choice) -> Config:
    settings = {"name": choice.strategy, "shard": choice.shard, "stages": None, "balance": AUTO}
    settings |= {key: getattr(choice, key) for key in AXES}
    if choice.balance is not None:
        settings |= {"stages": choice.stages, "balance": list(choice.balance)}  # type: ignore[dict-item]
    changes = {"chunks": choice.chunks, "checkpoint": choice.checkpoint}
    changes |= {"schedule": choice.schedule or AUTO}
    strategy = config.strategy.model_copy(update=settings, deep=True)
    return config.model_copy(update=changes | {"strategy": strategy}, deep=True)
