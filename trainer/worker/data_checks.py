"""The preflight checks of the data."""

from collections.abc import Collection

from torch.utils.data import DataLoader, IterableDataset

from shoal.trainer.checkpoints import assets
from shoal.trainer.config import components
from shoal.trainer.config.schema import LOADER_KEYS, Config
from shoal.trainer.config.values import as_text
from shoal.trainer.data.loaders import Data, open_data
from shoal.trainer.protocol.checkpoint import Checkpoint


def use_evaluation_data(config: Config, keys: Collection[str], classes: list[str] | None) -> None:
    """Rewrites `config.data` so that `shoal eval` scores all the named data, not a held-out part.

    It switches to the target's optional `for_scoring`: another target, which takes that data as
    `path`.
    """
    node = config.data.node
    scorer = getattr(components.locate(node.get("_target_"), "data"), "for_scoring", None)
    key = next((key for key in ("val_path", "path") if f"data.{key}" in keys), "val_path")
    if scorer is None or not node.get(key):
        return
    offered = node | {"path": node[key], "classes": classes}
    node.clear()
    node["_target_"] = f"{scorer.__module__}.{scorer.__qualname__}"
    node.update(
        {name: offered[name] for name in components.parameters_of(scorer) if name in offered}
    )
    config.data.val = None


def check_data(
    config: Config, overridden: Collection[str], saved: Checkpoint | None, notices: list[str]
) -> Data:
    """Checks the data's arguments, completes them in `config`, and prepares and opens the data."""
    settings = config.data
    offered = {key: getattr(settings, key) for key in LOADER_KEYS} | {"seed": config.seed}
    offered["val_batch_size"] = settings.val_batch_size or settings.batch_size
    node = components.check("data", settings.node, overridden, notices, offered)
    settings.node.clear()
    settings.node.update(node)
    if settings.val is not None:
        settings.val = components.check("data.val", settings.val, overridden, notices, offered)
    data = open_data(config, prepare=True, replaced=assets.data_arguments(node, saved))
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
    stream = getattr(data.train, "dataset", None)
    if data.module is None and isinstance(stream, IterableDataset) and settings.num_workers > 1:
        notices.append(
            f"Each of the {settings.num_workers} loader workers reads the whole stream, unless "
            f"{type(stream).__name__} splits itself by torch.utils.data.get_worker_info()."
        )
    return data
