"""The preflight checks of the data."""

from collections.abc import Collection

from pydantic import ValidationError
from torch.utils.data import DataLoader

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import assets
from shoal.trainer.config import components
from shoal.trainer.config.schema import LOADER_KEYS, Config, DataConfig
from shoal.trainer.config.values import as_text
from shoal.trainer.data.loaders import Data, open_data
from shoal.trainer.protocol.checkpoint import Checkpoint, CheckpointMetadata


def use_evaluation_data(config: Config, keys: Collection[str], run: CheckpointMetadata) -> None:
    """Rewrites `config.data` so that `shoal eval` scores all the named data, not a held-out part.

    It switches to the target's optional `for_scoring`: another target, which takes that data as
    `path`.
    """
    node = config.data.node
    scorer = getattr(components.locate(node.get("_target_"), "data"), "for_scoring", None)
    key = next((key for key in ("val_path", "path") if f"data.{key}" in keys), "val_path")
    is_mixed = node.get("weights") and f"data.{key}" not in keys  # so each source has its loss
    if scorer is None or not node.get(key) or is_mixed:
        return
    offered = node | {"path": node[key], "classes": run.classes, "is_scored": True}
    offered |= {"label_type": run.label_type} if "label_type" in node else {}
    offered |= {"val_path": None} if key == "path" else {}
    node.clear()
    node["_target_"] = f"{scorer.__module__}.{scorer.__qualname__}"
    node.update(
        {name: offered[name] for name in components.parameters_of(scorer) if name in offered}
    )
    config.data.val = None


def _take_own_defaults(config: Config, overridden: Collection[str]) -> None:
    """The defaults in the signature of a user's data replace Shoal's, such as `batch_size`."""
    settings, name = config.data, config.data.node.get("_target_")
    if str(name).startswith("shoal."):
        return
    for key, parameter in components.parameters_of(components.locate(name, "data")).items():
        if (own := parameter.default) is None or own is parameter.empty:
            continue
        if key == "seed" and key not in overridden and isinstance(own, int):
            settings.node.setdefault(key, own)
        elif key in LOADER_KEYS and f"data.{key}" not in overridden:
            try:
                DataConfig(**{key: own})
            except ValidationError:
                raise ShoalError(
                    f"{name} has {key}={own!r}, which Shoal's own data.{key} cannot be.\n"
                    f"Set data.{key}, or give that argument another name."
                ) from None
            setattr(settings, key, own)


def check_data(
    config: Config, overridden: Collection[str], saved: Checkpoint | None, notices: list[str]
) -> Data:
    """Checks the data's arguments, completes them in `config`, and prepares and opens the data."""
    settings = config.data
    if saved is None:
        _take_own_defaults(config, overridden)
    offered = {key: getattr(settings, key) for key in LOADER_KEYS} | {"seed": config.seed}
    offered["val_batch_size"] = settings.val_batch_size or settings.batch_size
    node = components.check("data", settings.node, overridden, offered)
    settings.node.clear()
    settings.node.update(node)
    if settings.val is not None:
        settings.val = components.check("data.val", settings.val, overridden, offered)
    data = open_data(config, prepare=True, replaced=assets.data_arguments(node, saved))
    if "label_type" in node and hasattr(data.source, "label_type"):  # so that other data keeps it
        settings.node["label_type"] = data.source.label_type
    if data.module is not None:
        notices += [
            f"data.{key}={as_text(getattr(settings, key))} has no effect: {node['_target_']} makes "
            "its own loaders, and has no such argument."
            for key in LOADER_KEYS
            if f"data.{key}" in overridden and key not in node
        ]
    if data.val is None and config.trainer.limit_val_batches != 0:
        notices.append("There is no validation data, so the run is not validated.")
    if (
        isinstance(data.val, list | tuple)
        and len(data.val) > 1
        and isinstance(data.val[0], DataLoader)
    ):
        notices.append(f"The {len(data.val)} validation loaders are scored together, as one.")
    return data
