"""Builds a run's loggers, such that a disk that is full for a while does not end the run."""

import csv
import io
import itertools
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from shoal.strategies.errors import ShoalWarning
from shoal.trainer import compat
from shoal.trainer.config.components import locate, parameters_of
from shoal.trainer.config.schema import Config, Node
from shoal.trainer.system import own_files
from shoal.trainer.system.files import partial_file
from shoal.trainer.system.output import PatientFile, warning_if_unwritten
from shoal.trainer.worker.builders import build_each
from shoal.trainer.worker.callbacks.trackers import Trackers


def _publish(path: Path, text: str) -> Path:
    for notice in own_files.detour_notices(path, written := own_files.publish(path, text)):
        warnings.warn(notice, ShoalWarning, stacklevel=1)
    return written


@rank_zero_only
def _save_table(logger: CSVLogger) -> None:
    """Writes the new rows, or raises and leaves the file as it was. Lightning's would be torn."""
    if not (table := logger.experiment).metrics:
        return
    path = Path(table.metrics_file_path)
    keys = sorted({*table.metrics_keys, *itertools.chain(*table.metrics)})
    csv.DictWriter(rows := io.StringIO(), keys).writerows(table.metrics)
    if keys == table.metrics_keys:
        size = path.stat().st_size
        try:
            with path.open("a", encoding="utf-8", newline="") as file:
                file.write(rows.getvalue())
        except OSError:
            os.truncate(path, size)
            raise
    elif not table.metrics_keys:
        csv.writer(header := io.StringIO()).writerow(keys)
        table.metrics_file_path = str(_publish(path, header.getvalue() + rows.getvalue()))
    else:
        earlier = path.read_text("utf-8").splitlines()
        with partial_file(path) as new, new.open("w", encoding="utf-8", newline="") as file:
            (writer := csv.DictWriter(file, keys)).writeheader()
            writer.writerows(csv.DictReader(earlier))
            file.write(rows.getvalue())
    table.metrics, table.metrics_keys = [], keys


@rank_zero_only
def _keep_other_files(logger: CSVLogger) -> None:
    """Lightning's logger would delete any metrics.csv in its folder, and replace hparams.yaml."""
    if own_files.is_foreign(table := Path(logger.log_dir, "metrics.csv")):
        raise own_files.in_the_way(table, "run_dir or logger")
    if table.exists():
        own_files.set_aside(table, "metrics_earlier.csv")

    def log_hparams(values: dict[str, Any]) -> None:
        logger.experiment.hparams.update(values)
        text = yaml.dump(logger.experiment.hparams)
        _publish(table.with_name("hparams.yaml"), text)

    vars(logger.experiment)["log_hparams"] = log_hparams


def build_loggers(
    config: Config, first_step: int = 0, trackers: Trackers | None = None
) -> list[Any]:
    """Builds the loggers. One with no `save_dir` of its own writes to the run's folder.

    TensorBoard purges what an earlier attempt logged from `first_step` on.
    """
    # TensorBoard writes in a thread, which the first error would end for good.
    compat.replace_event_files(lambda path: PatientFile(path, "TensorBoard's events"))
    loggers = []
    for name, node in config.logger.items():
        target = locate(node["_target_"], f"logger.{name}")
        extra: Node = {"save_dir": config.run_dir} if "save_dir" in parameters_of(target) else {}
        if isinstance(target, type) and issubclass(target, TensorBoardLogger):
            extra["purge_step"] = first_step
        build = partial(_build, name, extra | node)
        loggers.append(logger := trackers.open(name, target, build) if trackers else build({}))
        if isinstance(logger, CSVLogger) and "://" not in logger.log_dir:
            _keep_other_files(logger)
            vars(logger)["save"] = partial(_save_table, logger)
        for method in ("log_hyperparams", "log_metrics", "save", "finalize"):
            forgiving = warning_if_unwritten(f"the files of logger.{name}")
            setattr(logger, method, forgiving(getattr(logger, method)))
    return loggers


def _build(name: str, node: Node, more: Node) -> Any:
    return build_each("logger", {name: node | more})[0]
