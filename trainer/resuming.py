"""The config of a run that continues: the saved one, with the command line laid over it."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.arguments import dotted
from shoal.trainer.checkpoints.catalog import Checkpoint
from shoal.trainer.schema import Config, DataConfig, as_text

Values = dict[str, Any]

WHOLE = "experiment"  # among the keys, it says that the command gives every setting
SPLIT = ("strategy", "chunks", "checkpoint", "schedule", "trainer.devices")
_OF_THE_LAUNCH = (
    *("run_dir", "resume", "trust_checkpoint", "trainer.num_nodes"),
    *("timeline", "trainer.profiler", "objective"),
)
_LIMITS = ("trainer.max_steps", "trainer.max_epochs")
LOADER_KEYS = tuple(f"data.{key}" for key in DataConfig.model_fields if key != "val")
# What the saved position, weights and optimizer state only make sense under.
_FIXED = (
    *("seed", "model._target_", "optimizer._target_", "trainer.accumulate_grad_batches"),
    *("data.batch_size", "data.shuffle", "data.drop_last"),
)
_UNREMARKABLE = (
    *(*SPLIT, *_OF_THE_LAUNCH, "init_from", "data.num_workers", "data.cache_dir"),
    *("timeline_steps", "memory_limit"),
)


def copy_key(key: str, source: Values, target: Values) -> None:
    """Makes the dotted key in `target` what it is in `source`, absent included."""
    name, _, rest = key.partition(".")
    if rest and isinstance(source.get(name), dict) and isinstance(target.get(name), dict):
        copy_key(rest, source[name], target[name])
    elif name in source:
        target[name] = copy.deepcopy(source[name])
    else:
        target.pop(name, None)


def overlay(saved: Values, given: Values, keys: Collection[str]) -> Values:
    """`given` is what the command composes by itself, and `keys` are those that it sets."""
    if WHOLE in keys:
        return given
    taken = [*keys, *_OF_THE_LAUNCH]
    taken += SPLIT if "strategy" in keys else ()
    taken += _LIMITS if any(key in keys for key in _LIMITS) else ()
    for group in (key.removesuffix("._target_") for key in keys if key.endswith("._target_")):
        if dict(dotted(saved)).get(f"{group}._target_") != dict(dotted(given))[f"{group}._target_"]:
            taken.append(group)  # another target has no use for the old one's arguments
    values = copy.deepcopy(saved)
    for key in taken:
        copy_key(key, given, values)
    for key in (key for key in LOADER_KEYS if "data" in taken and key not in keys):
        copy_key(key, saved, values)
    return values


def _changed(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[str, str]]:
    then, now = dict(dotted(checkpoint.facts.config)), dict(dotted(config.model_dump()))
    pairs = {key: (as_text(then[key]), as_text(now[key])) for key in then if key in now}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def refuse_changes(checkpoint: Checkpoint, config: Config) -> None:
    for key, (then, now) in _changed(checkpoint, config).items():
        if key in _FIXED:
            raise ShoalError(
                f"{key}={now} cannot change in the course of a run.\n"
                f"Try {key}={then}, or start a new run with init_from={checkpoint.folder}."
            )


def notices(checkpoint: Checkpoint, config: Config) -> Iterator[str]:
    for key, (then, now) in _changed(checkpoint, config).items():
        if key not in _UNREMARKABLE and not key.startswith(("strategy.", "plan.")):
            yield f"{key} was {then}, and is {now} from here on."


def kept_keys(checkpoint: Checkpoint, config: Config) -> set[str]:
    saved = dict(dotted(checkpoint.facts.config))
    return saved.keys() - _changed(checkpoint, config).keys() - set(LOADER_KEYS)


def stays_stopped(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether a callback or the clock has ended the run, and would again."""
    then = checkpoint.facts.config
    is_alike = (then.get("callbacks"), then["trainer"].get("max_time")) == (
        config.callbacks,
        config.trainer.max_time,
    )
    return checkpoint.facts.stopped_early and is_alike


def refuse_other_job(checkpoint: Checkpoint, config: Config, swept: Collection[str]) -> None:
    """A sweep's folders go by number, so with other values they would continue each other."""
    for key, (then, now) in _changed(checkpoint, config).items():
        if key.removesuffix(".name").removesuffix("._target_") in swept or key in swept:
            raise ShoalError(
                f"{checkpoint.folder.parents[1]} is the job with {key}={then}, and not {now}.\n"
                "Keep the sweep's values in their order, and add new ones at the end."
            )
