"""The config of a run that continues: the saved one, with the command line laid over it."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.keys import Key, OnResume
from shoal.trainer.config.schema import KEYS, LOADER_KEYS, Config
from shoal.trainer.config.values import as_text, dotted
from shoal.trainer.protocol.checkpoint import Checkpoint

Values = dict[str, Any]

WHOLE = "experiment"  # among the keys, it says that the command gives every setting


def _keys(rule: OnResume) -> tuple[str, ...]:
    return tuple(name for name, key in KEYS.items() if key.on_resume is rule)


def _rule(name: str) -> OnResume:
    """A component's argument has the rule of its group, unless it has one of its own."""
    return (KEYS.get(name) or KEYS.get(name.partition(".")[0]) or Key("")).on_resume


_LOADER_KEYS = tuple(f"data.{name}" for name in LOADER_KEYS)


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
    taken = [*keys, *_keys(OnResume.LAUNCH)]
    taken += _keys(OnResume.SPLIT) if "strategy" in keys else ()
    limits = _keys(OnResume.LIMIT)
    taken += limits if any(key in keys for key in limits) else ()
    for group in (key.removesuffix("._target_") for key in keys if key.endswith("._target_")):
        if dict(dotted(saved)).get(f"{group}._target_") != dict(dotted(given))[f"{group}._target_"]:
            taken.append(group)  # another target has no use for the old one's arguments
    values = copy.deepcopy(saved)
    for key in taken:
        copy_key(key, given, values)
    for key in (key for key in _LOADER_KEYS if "data" in taken and key not in keys):
        copy_key(key, saved, values)
    return values


def _changed(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[str, str]]:
    then, now = dict(dotted(checkpoint.metadata.config)), dict(dotted(config.model_dump()))
    pairs = {key: (as_text(then[key]), as_text(now[key])) for key in then if key in now}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def refuse_changes(checkpoint: Checkpoint, config: Config) -> None:
    for key, (then, now) in _changed(checkpoint, config).items():
        if _rule(key) is OnResume.FIXED:
            raise ShoalError(
                f"{key}={now} cannot change in the course of a run.\n"
                f"Try {key}={then}, or start a new run with init_from={checkpoint.folder}."
            )


def notices(checkpoint: Checkpoint, config: Config, within: str = "") -> Iterator[str]:
    """Yields a notice for each changed key that starts with `within`, and calls for one."""
    for key, (then, now) in _changed(checkpoint, config).items():
        if key.startswith(within) and _rule(key) in (
            OnResume.NOTICE,
            OnResume.LIMIT,
            OnResume.FIXED,
        ):
            yield f"{key} was {then}, and is {now} from here on."


def kept_keys(checkpoint: Checkpoint, config: Config) -> set[str]:
    saved = dict(dotted(checkpoint.metadata.config))
    return saved.keys() - _changed(checkpoint, config).keys() - set(_LOADER_KEYS)


def stays_stopped(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether a callback or the clock has ended the run, and would again."""
    then = checkpoint.metadata.config
    is_alike = (then.get("callbacks"), then["trainer"].get("max_time")) == (
        config.callbacks,
        config.trainer.max_time,
    )
    return checkpoint.metadata.stopped_early and is_alike


def refuse_other_job(checkpoint: Checkpoint, config: Config, swept: Collection[str]) -> None:
    """A sweep's folders go by number, so with other values they would continue each other."""
    for key, (then, now) in _changed(checkpoint, config).items():
        if key.removesuffix(".name").removesuffix("._target_") in swept or key in swept:
            raise ShoalError(
                f"{checkpoint.folder.parents[1]} is the job with {key}={then}, and not {now}.\n"
                "Keep the sweep's values in their order, and add new ones at the end."
            )


def overlay_for_scoring(saved: Values, given: Values, keys: Collection[str]) -> Values:
    """As `overlay`, for `shoal eval`: on one device by default, with no callbacks or loggers."""
    if WHOLE in keys or "model" in keys:
        raise ShoalError(
            "shoal eval takes the model from the run.\nLeave out model= and experiment=."
        )
    values = overlay(saved, given, {*keys, "strategy", "trainer.accelerator"})
    values.update(callbacks={}, logger={}, init_from=None)
    data, trainer = values["data"], values["trainer"]
    for key in ("tokenizer", "seq_len", "image_size"):  # these belong to the model
        if key in data and key in saved["data"] and f"data.{key}" not in keys:
            data[key] = saved["data"][key]
    is_other = any(key in keys for key in ("data", "data.path", "data.val_path", "data._target_"))
    if "trainer.limit_val_batches" not in keys and (is_other or not trainer["limit_val_batches"]):
        trainer["limit_val_batches"] = None
    trainer["fast_dev_run"] = False
    return values
