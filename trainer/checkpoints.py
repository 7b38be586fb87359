"""A run's weights, under the unsplit model's names. Each rank writes only what it holds.

checkpoints/step_N/checkpoint.json   the format's version, and the step
checkpoints/step_N/model/            tensors, as torch.distributed.checkpoint stores them
"""

import json
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from shoal.strategies.base import ChunkedStrategy
from shoal.strategies.distributed import DistributedStrategy
from shoal.strategies.errors import ShoalError
from shoal.trainer.cluster.files import send_files

FORMAT_VERSION = 1
_PREFIX = "layers."


class SaveAtEnd(Callback):
    """`folder` is the run's, or this rank's stand-in for it."""

    def __init__(self, run_dir: Path, folder: Path) -> None:
        self._folder = folder / "checkpoints"
        self._is_remote = folder != run_dir

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(trainer.strategy, ChunkedStrategy)
        weights = {
            key.removeprefix(_PREFIX): value
            for key, value in trainer.strategy.local_state_dict().items()
            if key.startswith(_PREFIX) and isinstance(value, Tensor)
        }
        partial = self._folder / "partial"  # renamed when whole
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)  # replicas' buffers differ
        dcp.save(weights, checkpoint_id=partial / "model", planner=planner)
        if isinstance(trainer.strategy, DistributedStrategy):
            own = partial.glob(f"model/__{trainer.global_rank}_*") if self._is_remote else ()
            send_files(list(own), partial / "model", trainer.strategy)
        if trainer.is_global_zero:
            facts = {"format_version": FORMAT_VERSION, "step": trainer.global_step}
            (partial / "checkpoint.json").write_text(json.dumps(facts) + "\n")
            partial.rename(self._folder / f"step_{trainer.global_step}")


def load_weights(run_dir: str | Path) -> dict[str, Tensor]:
    """The state dict of the unsplit model at the end of a run that you trust."""
    saved = list(Path(run_dir).glob("checkpoints/step_*/checkpoint.json"))
    if not saved:
        raise ShoalError(f"{run_dir} holds no checkpoint.\nName the folder of a finished run.")
    newest = max(saved, key=lambda path: int(path.parent.name.removeprefix("step_")))
    if (version := json.loads(newest.read_text())["format_version"]) > FORMAT_VERSION:
        raise ShoalError(f"{newest.parent} has the newer format {version}.\nUpgrade Shoal.")
    reader = dcp.FileSystemReader(newest.parent / "model")
    weights = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in reader.read_metadata().state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(weights, storage_reader=reader, no_dist=True)
    return weights
