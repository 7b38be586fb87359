"""The config of a resumed run: the saved one, with the command line's overrides applied."""

import copy
import glob
import os
from collections.abc import Collection, Iterator
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.built_in import FORMER_TARGETS
from shoal.trainer.config.keys import Key, OnResume
from shoal.trainer.config.schema import KEYS, LOADER_KEYS, Config
from shoal.trainer.config.values import PATH_SUFFIXES, as_text, dotted
from shoal.trainer.protocol.checkpoint import Checkpoint

Values = dict[str, Any]

REPLACES_CONFIG = "experiment"  # if the command sets this key, its config replaces the saved one
# What a run keeps even then: it must not move to other weights, or to another split of its data.
_OF_THE_RUN = ("revisions", "data.hold_out_by", "data.strict")
_READERS = ("shoal.trainer.data.text.load_text", "shoal.trainer.data.chat.source.load_chat")


def _keys(rule: OnResume) -> tuple[str, ...]:
    return tuple(name for name, key in KEYS.items() if key.on_resume is rule)


def _rule(name: str) -> OnResume:
    """Returns a key's resume rule. A component's argument defaults to its group's rule."""
    return (KEYS.get(name) or KEYS.get(name.partition(".")[0]) or Key("")).on_resume


_LOADER_KEYS = tuple(f"data.{name}" for name in LOADER_KEYS)


def copy_key(key: str, source: Values, target: Values) -> None:
    """Copies a dotted key from `source` to `target`, or deletes it if `source` lacks it."""
    name, _, rest = key.partition(".")
    if rest and isinstance(source.get(name), dict) and isinstance(target.get(name), dict):
        copy_key(rest, source[name], target[name])
    elif name in source:
        target[name] = copy.deepcopy(source[name])
    else:
        target.pop(name, None)


def _from_here(path: Any, origin: str) -> Any:
    """A path that led from `origin`, made absolute if it leads nowhere from the working folder."""
    if isinstance(path, list):
        return [_from_here(each, origin) for each in path]
    if not isinstance(path, str):
        return path
    fixed = os.path.dirname(path.partition("*")[0]) if "*" in path else path

    def is_in(folder: str) -> bool:
        return (
            os.path.exists(os.path.join(folder, fixed))
            if fixed
            else bool(glob.glob(path, root_dir=folder))
        )

    return os.path.join(origin, path) if not is_in(".") and is_in(origin) else path


def _needs_first_weights(values: Values) -> bool:
    """Those that the run began with: as the base of LoRA, or as the reference of DPO."""
    return bool(values.get("lora", {}).get("rank")) or "share_prompt" in values["task"]


def saved_config(checkpoint: Checkpoint) -> Values:
    """The checkpoint's config, with its files named so that they are found from here."""
    values = copy.deepcopy(checkpoint.metadata.config)
    values.setdefault("lora", {"rank": None})
    if "hold_out_by" not in (data := values["data"]):  # so that it keeps the data that it had
        data["hold_out_by"] = "position"
        data |= {"strict": False} if data.get("_target_") in _READERS else {}
    if (origin := checkpoint.metadata.working_folder) is not None:
        places = [(node, k) for node in (data, data.get("val") or {}) for k in node]
        places = [(node, name) for node, name in places if name.endswith(PATH_SUFFIXES)]
        places += [(values["task"], "teacher")]
        if _needs_first_weights(values):
            places += [(values["model"], "name"), (values, "init_from")]
        for node, name in places:
            if name in node:
                node[name] = _from_here(node[name], origin)
    return values


def overlay(saved: Values, given: Values, keys: Collection[str]) -> Values:
    """Returns the saved config with the command's settings applied.

    `given` is the config that the command composes by itself, and `keys` are those that it sets.
    """
    former = FORMER_TARGETS.get(given["model"].get("_target_"))
    if former is not None and former == saved["model"]["_target_"]:
        given = given | {"model": given["model"] | {"_target_": former}}
    if REPLACES_CONFIG in keys:
        values = copy.deepcopy(given)
        for key in (key for key in _OF_THE_RUN if key not in keys and key in dict(dotted(saved))):
            if (
                not key.startswith("data.")
                or saved["data"]["_target_"] == given["data"]["_target_"]
            ):
                copy_key(key, saved, values)
        return values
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
    if (
        saved["data"].get("_target_") == values["data"].get("_target_")
        and "data.strict" not in keys
    ):
        copy_key("data.strict", saved, values)
    return values


def _changed(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[str, str]]:
    """Returns the saved and the current value, as text, of each key that has changed."""
    before, after = dict(dotted(saved_config(checkpoint))), dict(dotted(config.model_dump()))
    pairs = {key: (as_text(before[key]), as_text(after[key])) for key in before if key in after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def refuse_changes(checkpoint: Checkpoint, config: Config) -> None:
    """Raises if a key that cannot change on resume differs from the checkpoint's."""
    for key, (before, after) in _changed(checkpoint, config).items():
        if _rule(key) is OnResume.FIXED:
            is_whole = checkpoint.metadata.base_checksum is None and not config.lora.rank
            start = (
                f"init_from={checkpoint.folder}"
                if is_whole
                else "what shoal export writes of this one"
            )
            raise ShoalError(
                f"{key}={after} cannot change in the course of a run.\n"
                f"Try {key}={before}, or start a new run with {start}."
            )


def notices(checkpoint: Checkpoint, config: Config, within: str = "") -> Iterator[str]:
    """Yields a notice for each changed key that starts with `within`, if its rule asks for one."""
    for key, (before, after) in _changed(checkpoint, config).items():
        if key.startswith(within) and _rule(key) in (
            OnResume.NOTICE,
            OnResume.LIMIT,
            OnResume.FIXED,
        ):
            yield f"{key} was {before}, and is {after} from here on."


def kept_keys(checkpoint: Checkpoint, config: Config) -> set[str]:
    """Returns the saved keys that have not changed, apart from the data loader's."""
    saved = dict(dotted(saved_config(checkpoint)))
    return saved.keys() - _changed(checkpoint, config).keys() - set(_LOADER_KEYS)


def stays_stopped(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether a callback or `max_time` stopped the run early, and those settings are unchanged."""
    before = checkpoint.metadata.config
    is_unchanged = (before.get("callbacks"), before["trainer"].get("max_time")) == (
        config.callbacks,
        config.trainer.max_time,
    )
    return checkpoint.metadata.stopped_early and is_unchanged


def refuse_other_job(checkpoint: Checkpoint, config: Config, swept: Collection[str]) -> None:
    """Raises if the checkpoint belongs to a job with other values of the `swept` keys.

    A sweep's folders are numbered, so with its values in another order a job would resume another
    job's checkpoint.
    """
    for key, (before, after) in _changed(checkpoint, config).items():
        if key.removesuffix(".name").removesuffix("._target_") in swept or key in swept:
            raise ShoalError(
                f"{checkpoint.folder.parents[1]} is the job with {key}={before}, and not {after}.\n"
                "Keep the sweep's values in their order, and add new ones at the end."
            )


def overlay_for_scoring(saved: Values, given: Values, keys: Collection[str]) -> Values:
    """As `overlay`, for `shoal eval`: on one device by default, with no callbacks or loggers."""
    if REPLACES_CONFIG in keys or "model" in keys:
        raise ShoalError(
            "shoal eval takes the model from the run.\nLeave out model= and experiment=."
        )
    values = overlay(saved, given, {*keys, "strategy", "trainer.accelerator"})
    values.update(callbacks={}, logger={}, monitor="val_loss", monitor_mode="auto")
    if not _needs_first_weights(values):
        values["init_from"] = None
    data, trainer = values["data"], values["trainer"]
    for key in (
        "tokenizer",
        "template",
        "strict",
        "seq_len",
        "image_size",
        "processor",
        "prefix",
    ):  # these belong to the model
        if key in data and key in saved["data"] and f"data.{key}" not in keys:
            data[key] = saved["data"][key]
    is_other_data = any(
        key in keys for key in ("data", "data.path", "data.val_path", "data._target_")
    )
    if "trainer.limit_val_batches" not in keys and (
        is_other_data or not trainer["limit_val_batches"]
    ):
        trainer["limit_val_batches"] = None
    trainer["fast_dev_run"] = False
    return values
