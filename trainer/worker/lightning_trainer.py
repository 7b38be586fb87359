"""Builds one rank's Lightning Trainer, with its strategy."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.distributed import DistributedStrategy
from shoal.trainer import compat
from shoal.trainer.parallelism import registry
from shoal.trainer.protocol.checkpoint import Position
from shoal.trainer.protocol.run_spec import Placement, RunSpec
from shoal.trainer.system import signals
from shoal.trainer.system.files import locked
from shoal.trainer.worker import builders
from shoal.trainer.worker.callbacks.empty_epoch import StopOnEmptyEpoch
from shoal.trainer.worker.callbacks.trackers import Trackers
from shoal.trainer.worker.epoch_loader import wrap_loaders
from shoal.trainer.worker.loggers import build_loggers
from shoal.trainer.worker.precision import KeepingFloat32

_PROFILERS = {"pytorch": PyTorchProfiler, "simple": SimpleProfiler, "advanced": AdvancedProfiler}


class _PlacementEnvironment(LightningEnvironment):
    """A cluster environment that reports the ranks of the launcher's `Placement`.

    Lightning would compute them itself, and assume that every machine has the same number.
    """

    def __init__(self, placement: Placement, index: int) -> None:
        super().__init__()
        self._placement, self._index = placement, index

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._placement.ranks

    def global_rank(self) -> int:
        return self._placement.first_rank + self._index

    def local_rank(self) -> int:
        return self._placement.first_local_rank + self._index

    def set_global_rank(self, rank: int) -> None:
        pass


def build_strategy(spec: RunSpec, index: int) -> MicrobatchStrategy:
    config, placement = spec.config, spec.placement
    strategy_spec = registry.find(config.strategy)
    arguments: dict[str, Any] = {
        "chunks": config.chunks,
        "checkpoint": config.checkpoint,
        "logger": False,
    }
    if config.strategy.blocks:
        arguments["blocks"] = config.strategy.blocks
    if config.compile:
        arguments["compile"] = True
    if strategy_spec.distributed:
        on_cuda = placement.accelerator == "cuda"
        device = torch.device("cuda", placement.devices[index]) if on_cuda else torch.device("cpu")
        arguments |= {
            "timeout": timedelta(seconds=config.strategy.timeout_s),
            "cluster_environment": _PlacementEnvironment(placement, index),
            "parallel_devices": [device] * placement.local_ranks,  # a rank reads only its own entry
        }
    strategy = strategy_spec.build(spec, **arguments)
    if not isinstance(strategy, MicrobatchStrategy):
        raise ShoalError(
            f"{type(strategy_spec).__name__}.build gave a {type(strategy).__name__}.\n"
            "Make it return a subclass of one of the strategies in shoal.strategies."
        )
    return strategy


def _build_profiler(name: str | None, folder: Path, rank: int) -> Profiler | None:
    return _PROFILERS[name](folder / "profile", f"rank{rank}") if name else None


def build_trainer(
    spec: RunSpec,
    index: int,
    folder: Path,
    strategy: MicrobatchStrategy,
    first: list[Callback],
    last: list[Callback],
    **changes: Any,
) -> Trainer:
    """Builds the Trainer, with the user's callbacks between those that are `first` and `last`.

    `index` is the rank's position among those that this launcher started. `changes` replace
    the config's arguments of the Trainer.
    """
    config, placement = spec.config, spec.placement
    callbacks = [*first, StopOnEmptyEpoch(), *builders.build_callbacks(config), *last]
    position = spec.start.position if spec.start else Position()
    settings: dict[str, Any] = config.trainer.model_dump() | {
        "accelerator": placement.accelerator,
        "devices": placement.devices if placement.accelerator == "cuda" else len(placement.devices),
        "num_nodes": placement.machines,
        "max_steps": config.trainer.max_steps or -1,
        "max_epochs": config.trainer.max_epochs or -1,
        "enable_progress_bar": False,  # the launcher draws it
        "profiler": _build_profiler(config.trainer.profiler, folder, placement.first_rank + index),
    }
    if not config.trainer.gradient_clip_val:
        settings["gradient_clip_algorithm"] = None
    if spec.start is not None:
        settings["num_sanity_val_steps"] = 0
    elif config.monitor != "val_loss":  # a batch shows at once whether there is such a metric
        settings["num_sanity_val_steps"] = config.trainer.num_sanity_val_steps or 1
    if "logger" not in changes:
        trackers = next((each for each in first if isinstance(each, Trackers)), None)
        first_step = position.step + 1 if spec.start else 0
        with locked(folder / ".loggers.lock", -1):  # in turn, as MLflow's makes its database
            settings["logger"] = build_loggers(config, first_step, trackers) or False
    # Without an environment, Lightning would look for SLURM's, and check it against one device.
    settings["plugins"] = (
        [] if isinstance(strategy, DistributedStrategy) else [LightningEnvironment()]
    )
    if (settings | changes)["precision"] == "16-mixed":  # on a CPU, Lightning would take bf16
        settings["plugins"].append(MixedPrecision(settings.pop("precision"), placement.accelerator))
    elif (settings | changes)["precision"] == "bf16-true":
        settings["plugins"].append(KeepingFloat32(settings.pop("precision")))
    strategy.wants_to_stop, strategy.seeds_steps = signals.stop_request.is_set, True
    trainer = Trainer(
        strategy=strategy,
        callbacks=callbacks,
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_model_summary=False,
        **settings | changes,
    )
    wrap_loaders(trainer, config.seed, position)
    compat.disable_signal_handlers(trainer)
    return trainer
