"""Usage: shoal eval RUN [key=value ...]

Scores a run's model on its validation data, or on all of other data.

  shoal eval RUN strategy=pipe trainer.devices=4    under any strategy; by default on one device
  shoal eval RUN data.path=other.txt                a text, or a folder of images
  shoal eval RUN run_dir=FOLDER                     where to leave summary.json

RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
The keys are those of shoal train.
"""

from collections.abc import Collection
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer import resuming
from shoal.trainer.checkpoints.catalog import Checkpoint
from shoal.trainer.commands import saved_model

_TEXT, _IMAGES = saved_model.TEXT_DATA, "shoal.trainer.data.image_folder.load_image_folder"
# For data that is only scored: the target that reads all of it, and the arguments that it takes.
_SCORERS = {
    _TEXT: ("text.text_to_score", "tokenizer seq_len field encoding cache_dir"),
    _IMAGES: ("image_folder.images_to_score", "image_size augment max_pixels check cache_dir"),
}


def settings(
    checkpoint: Checkpoint, given: dict[str, Any], keys: Collection[str]
) -> dict[str, Any]:
    """The config to score under."""
    if resuming.WHOLE in keys or "model" in keys:
        raise ShoalError(
            "shoal eval takes the model from the run.\nLeave out model= and experiment=."
        )
    saved = saved_model.self_contained(checkpoint)
    values = resuming.overlay(saved, given, {*keys, "strategy", "trainer.accelerator"})
    values.update(callbacks={}, logger={})
    data, trainer = values["data"], values["trainer"]
    for key in ("tokenizer", "seq_len", "image_size"):  # these belong to the model
        if key in data and key in saved["data"] and f"data.{key}" not in keys:
            data[key] = saved["data"][key]
    is_other = any(key in keys for key in ("data", "data.path", "data.val_path", "data._target_"))
    if "trainer.limit_val_batches" not in keys and (is_other or not trainer["limit_val_batches"]):
        trainer["limit_val_batches"] = None
    trainer["fast_dev_run"] = False
    return values


def narrow_to_scored(values: dict[str, Any], keys: Collection[str], classes: Any) -> None:
    """Data that the command names is scored whole, and not split as it would be for training."""
    data = values["data"]
    key = next((key for key in ("val_path", "path") if f"data.{key}" in keys), "val_path")
    if data.get("_target_") not in _SCORERS or not data.get(key):
        return
    target, arguments = _SCORERS[data["_target_"]]
    kept = {name: data[name] for name in arguments.split() if name in data}
    kept |= {"classes": classes} if data["_target_"] == _IMAGES else {}
    loading = {name: data[name] for name in ("batch_size", "val_batch_size", "num_workers")}
    values["data"] = {
        "_target_": f"shoal.trainer.data.{target}",
        "path": data[key],
        **kept,
        **loading,
    }
