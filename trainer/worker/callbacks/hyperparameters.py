"""Logs a run's hyperparameters at its start, so that a run that fails has them too."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from shoal.trainer.config.values import as_text, dotted
from shoal.trainer.protocol.run_spec import RunSpec


def _settings(spec: RunSpec) -> dict[str, Any]:
    values = dict(
        dotted(spec.config.model_dump(exclude={"logger", "callbacks", "run_dir", "plan", "verify"}))
    )
    values["trainer.devices"] = spec.placement.ranks
    if spec.layout is not None and spec.config.schedule == "auto":
        values["schedule"] = spec.layout.schedule
    first = {"strategy": values.pop("strategy.name"), "chunks": None, "checkpoint": None}
    return {
        key: value if isinstance(value, int | float) else as_text(value)
        for key, value in (first | values).items()
        if value is not None
    }


def log(loggers: Iterable[Logger], spec: RunSpec) -> None:
    settings = _settings(spec)
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            # `log_hyperparams` also writes a list of columns, and TensorBoard would use one run's
            # list for all. With none, it shows every run's keys, those that differ first.
            logger.hparams = settings
            _, start, _ = hparams(settings, {})
            logger.experiment.file_writer.add_summary(start)
        else:
            logger.log_hyperparams(settings)
