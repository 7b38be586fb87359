"""Makes the short, traced runs of a job, all in the processes that the job itself would have."""

import logging
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.distributed import DistributedStrategy
from shoal.strategies.model.no_dropout import without_dropout
from shoal.strategies.verification.trace import Trace, Tracer

_SHORT_RUN = {
    "limit_val_batches": 2,
    "num_sanity_val_steps": 0,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
    "min_steps": None,
    "min_epochs": None,
    "max_time": None,
    "profiler": None,
}


class Job(ABC):
    """Builds the parts of a job anew for each run, with the same weights and the same data."""

    validates = True
    sync_fix = "sync_bn=True"  # how its user turns on SyncBatchNorm

    @abstractmethod
    def new_strategy(self) -> MicrobatchStrategy: ...

    @abstractmethod
    def new_module(self) -> LightningModule: ...

    def new_plain_module(self) -> LightningModule:
        """The same module, built without deferred initialisation."""
        return self.new_module()

    @abstractmethod
    def new_trainer(self, strategy: MicrobatchStrategy, **changes: Any) -> Trainer:
        """The job's Trainer, but for the strategy and the `changes` to its arguments."""

    @abstractmethod
    def fit(self, trainer: Trainer, module: LightningModule) -> None: ...


@contextmanager
def _quiet() -> Iterator[list[warnings.WarningMessage]]:
    """Hides what Lightning says of each Trainer, and collects Shoal's warnings."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.INFO))
    try:
        with warnings.catch_warnings(record=True, action="ignore") as caught:
            warnings.simplefilter("always", ShoalWarning)
            yield caught
    finally:
        logging.disable(level)


class Runs:
    """Starts the job's ranks. Every rank must make the same calls, and gets the same results."""

    def __init__(self, job: Job, steps: int, precision: str) -> None:
        self.job, self.precision, self._steps = job, precision, steps
        self.group = group = job.new_strategy()
        is_distributed = isinstance(group, DistributedStrategy)
        if is_distributed and compat.ddp_settings(group).start_method != "popen":
            raise ShoalError("verify runs in the processes of a script.\nLeave out start_method.")
        with _quiet():
            self._trainer = job.new_trainer(group, precision=precision, logger=False)
            if group.launcher is not None:
                group.launcher.launch(lambda: None, trainer=self._trainer)
            self._trainer.accelerator.setup_device(group.root_device)
            if isinstance(group, DistributedStrategy):
                group.setup_distributed()

    @property
    def world_size(self) -> int:
        return self._trainer.world_size

    def _trace(self, strategy: MicrobatchStrategy, **changes: Any) -> Trace:
        tracer, strategy.seeds_steps = Tracer(self._steps), True
        changes |= _SHORT_RUN | {"precision": self.precision, "logger": DummyLogger()}
        changes |= {} if self.job.validates else {"limit_val_batches": 0}
        with _quiet() as caught:
            is_plain = getattr(strategy, "builds_plainly", False)
            module = self.job.new_plain_module() if is_plain else self.job.new_module()
            trainer = self.job.new_trainer(strategy, **changes)
            left_out, callbacks = (Checkpoint, ModelSummary, ProgressBar), trainer.callbacks  # type: ignore[attr-defined]
            callbacks[:] = [*(each for each in callbacks if not isinstance(each, left_out)), tracer]
            with without_dropout(module):
                self.job.fit(trainer, module)
        tracer.trace.warnings = [str(w.message) for w in caught if w.category is ShoalWarning]
        module.to_empty(device="meta")  # the strategy outlives the run, and would keep the weights
        strategy.optimizers = []
        return tracer.trace

    def together(self, strategy: MicrobatchStrategy) -> list[Trace]:
        """Runs the job on all its ranks."""
        return self.group.gather_objects(self._trace(strategy))

    def alone(self, strategy: MicrobatchStrategy) -> list[Trace] | Exception:
        """Runs the job on the first rank's device. Returns an error of memory or of float64."""
        device = self.group.root_device

        def work() -> list[Trace] | Exception:
            devices = [device.index] if device.type == "cuda" else 1
            alone = {"num_nodes": 1, "plugins": [LightningEnvironment()], "sync_batchnorm": False}
            try:
                with replaced_attributes([(dist, "is_initialized", bool)]):
                    return [self._trace(strategy, devices=devices, **alone)]
            except ShoalError:
                raise
            except torch.OutOfMemoryError as error:
                return MemoryError(str(error))
            except Exception as error:
                if self.precision == "64-true" and isinstance(error, RuntimeError | TypeError):
                    return RuntimeError(str(error).partition("\n")[0])
                raise ShoalError(  # which every rank gets
                    f"The job fails on one process too.\n{traceback.format_exc(-8)}"
                ) from error

        return self.group.on_rank(0, work)
