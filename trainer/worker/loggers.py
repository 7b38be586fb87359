"""Builds a run's loggers, such that a disk that is full for a while does not end the run."""

import csv
import io
import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from shoal.trainer import compat
from shoal.trainer.config.components import locate, parameters_of
from shoal.trainer.config.schema import Config, Node
from shoal.trainer.system.files import partial_file
from shoal.trainer.system.output import PatientFile, warning_if_unwritten
from shoal.trainer.worker.builders import build_each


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
    else:
        earlier = path.read_text("utf-8").splitlines() if table.metrics_keys else []
        with partial_file(path) as new, new.open("w", encoding="utf-8", newline="") as file:
            (writer := csv.DictWriter(file, keys)).writeheader()
            writer.writerows(csv.DictReader(earlier))
            file.write(rows.getvalue())
    table.metrics, table.metrics_keys = [], keys


def build_loggers(config: Config, first_step: int = 0) -> list[Any]:
    """Builds the loggers. One with no `save_dir` of its own writes to the run's folder.

    TensorBoard purges what an earlier attempt logged from `first_step` on.
    """
    nodes = {}
    for name, node in config.logger.items():
        target = locate(node["_target_"], f"logger.{name}")
        extra: Node = {"save_dir": config.run_dir} if "save_dir" in parameters_of(target) else {}
        if isinstance(target, type) and issubclass(target, TensorBoardLogger):
            extra["purge_step"] = first_step
        nodes[name] = extra | node
    # TensorBoard writes in a thread, which the first error would end for good.
    compat.replace_event_files(lambda path: PatientFile(path, "TensorBoard's events"))
    loggers = build_each("logger", nodes)
    for name, logger in zip(nodes, loggers, strict=True):
        if isinstance(logger, CSVLogger) and "://" not in logger.log_dir:
            vars(logger)["save"] = partial(_save_table, logger)
        for method in ("log_hyperparams", "log_metrics", "save", "finalize"):
            forgiving = warning_if_unwritten(f"the files of logger.{name}")
            setattr(logger, method, forgiving(getattr(logger, method)))
    return loggers
