"""Builds a run's loggers, such that a disk that is full for a while does not end the run."""

from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger

from shoal.trainer import compat
from shoal.trainer.config.components import locate, parameters_of
from shoal.trainer.config.schema import Config, Node
from shoal.trainer.system.output import PatientFile, warning_if_unwritten
from shoal.trainer.worker.builders import build_each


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
        for method in ("log_hyperparams", "log_metrics", "save", "finalize"):
            forgiving = warning_if_unwritten(f"the files of logger.{name}")
            setattr(logger, method, forgiving(getattr(logger, method)))
    return loggers
