"""Continues a run's W&B or MLflow run on resuming, and finishes it however the job ends.

Lightning's loggers start a new run each time. W&B's leaves finishing it to `atexit`, which a rank
never reaches, and MLflow's takes a stop for a failure.
"""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from shoal.strategies.errors import ShoalWarning
from shoal.trainer.checkpoints import json_codec
from shoal.trainer.config.schema import Node
from shoal.trainer.protocol.events import NeedsTime, Send
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system import farewell

Build = Callable[[Node], Any]  # makes a logger, with more arguments
Finish = Callable[[str], object]  # takes one of MLflow's statuses

_WANDB_EXIT_CODES = {"FINISHED": 0, "FAILED": 1, "KILLED": 255}
_OWN_ID_KEYS = ("id", "version", "run_id")
_FINISHING_S = 60.0


def _open_wandb(build: Build, earlier: str | None) -> tuple[Any, Finish]:
    logger = build({"id": earlier} if earlier else {})
    is_callers = import_module("wandb").run is not None  # under in_process; they will finish it
    run = logger.experiment
    return logger, lambda status: is_callers or run.finish(_WANDB_EXIT_CODES[status])


def _log_new_params(logger: Any, log: Callable[[Any], None], params: Any) -> None:
    """MLflow refuses another value for a parameter, so a setting that has changed becomes a tag."""
    known = logger.experiment.get_run(logger.run_id).data.params
    params = dict(params if hasattr(params, "items") else vars(params))
    log({key: value for key, value in params.items() if key not in known})
    for key in params.keys() & known.keys():
        if (text := str(params[key])[:250]) != known[key]:  # as Lightning shortens it
            logger.experiment.set_tag(logger.run_id, f"resumed.{key}", text)


def _open_mlflow(build: Build, earlier: str | None) -> tuple[Any, Finish]:
    logger = build({"run_id": earlier} if earlier else {})
    try:
        logger.experiment.update_run(logger.run_id, status="RUNNING")
    except import_module("mlflow.exceptions").MlflowException as error:
        if earlier is None:
            raise
        text = f"MLflow cannot continue its run {earlier}, so it starts a new one: {error}"
        warnings.warn(text, ShoalWarning, stacklevel=1)
        return _open_mlflow(build, None)
    logger.log_hyperparams = partial(_log_new_params, logger, logger.log_hyperparams)
    return logger, partial(logger.experiment.set_terminated, logger.run_id)


_OPENERS = {WandbLogger: _open_wandb, MLFlowLogger: _open_mlflow}


class Trackers(Callback):
    """Keeps the runs' ids in the checkpoints. As a context manager, it marks a failure."""

    def __init__(self, spec: RunSpec, send: Send) -> None:
        self._nodes, self._send = spec.config.logger, send
        self._ids: dict[str, str] = {}  # by the logger's name
        self._unfinished: list[Finish] = []
        self._lock = threading.Lock()
        saved, folder = spec.checkpoint, Path(spec.config.run_dir).resolve()
        if saved and saved.folder.parent.parent.resolve() == folder:  # a branch is a new run
            state = saved.metadata.values.get(f"callbacks/{self.state_key}")
            self._ids = json_codec.unpack(state) or {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._ids)

    def open(self, name: str, kind: Any, build: Build) -> Any:
        """Builds a logger of any kind. On rank 0, it also opens a tracker's run."""
        opener = next((_OPENERS[b] for b in getattr(kind, "__mro__", ()) if b in _OPENERS), None)
        if opener is None or rank_zero_only.rank:  # type: ignore[attr-defined]
            return build({})
        has_own_id = any(map(self._nodes[name].get, _OWN_ID_KEYS))
        logger, finish = opener(build, None if has_own_id else self._ids.get(name))
        self._ids[name] = logger.version
        self._unfinished.append(finish)
        self._send(NeedsTime(_FINISHING_S))
        return logger

    def finish(self, status: str = "FAILED") -> None:
        """Only the first call counts. Another thread's waits for it."""
        with self._lock:
            while self._unfinished:
                try:
                    self._unfinished.pop()(status)
                except Exception as error:  # which must not hide how the job has ended
                    warnings.warn(f"A logger cannot finish its run: {error!r}", ShoalWarning, 1)

    def __enter__(self) -> None:
        farewell.tasks.append(self.finish)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.finish("KILLED" if kind is KeyboardInterrupt else "FAILED")
        farewell.tasks.remove(self.finish)
