"""Claims and locks a run's folder, and finds the checkpoint to resume from. Imports no torch."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import catalog
from shoal.trainer.checkpoints.catalog import CheckpointDamaged
from shoal.trainer.config.schema import Config
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system import own_files
from shoal.trainer.system.files import locked, write_atomically

_CONFIG, _LOCK, _LOG = "config.yaml", ".lock", "train.log"
_APPENDED = (_LOG, "logs/rank*.log", "profile/*-rank*")


def foreign_files(folder: Path, is_new: bool = True) -> Iterator[Path]:
    """Yields the user's files in the folder that a run would have to change, or to do without."""
    for file in (file for pattern in _APPENDED for file in folder.glob(pattern)):
        if is_new or file.is_symlink():
            yield file
    for name in (_LOCK, ".loggers.lock"):
        if own_files.is_foreign(folder / name, _LOCK):
            yield folder / name
    if is_new and os.path.lexists(folder / "summary.json"):
        yield folder / "summary.json"
    for name in ("logs", catalog.FOLDER):
        if (folder / name).is_file():
            yield folder / name


class RunFolder:
    """A context manager that claims a run's folder, and locks it against other runs.

    If `wanted` already holds a run, `may_continue` reuses it, and otherwise `may_rename` takes a
    numbered folder beside it. Until `begin`, no existing file is changed, and the claim on a new
    folder is undone on exit.
    """

    def __init__(self, wanted: Path, may_rename: bool, may_continue: bool) -> None:
        self.path = wanted
        self.notices: list[str] = []
        self._may_rename, self._may_continue = may_rename and not may_continue, may_continue
        self._is_new = self._has_begun = False
        self._damaged: list[Path] = []
        self._lock_stack = contextlib.ExitStack()

    def _claim(self) -> None:
        """Settles `path`. A new folder belongs to the process that creates its config.yaml."""
        wanted = self.path
        for number in itertools.count(2):
            self.path.mkdir(parents=True, exist_ok=True)
            if self._may_continue or not catalog.list_folders(self.path):
                with contextlib.suppress(FileExistsError):
                    (self.path / _CONFIG).touch(exist_ok=False)
                    self._is_new = True
            if self._is_new or self._may_continue:
                return
            if not self._may_rename:
                raise ShoalError(
                    f"{wanted} already has a {_CONFIG} or checkpoints, and a run never overwrites "
                    "another.\nTry another run_dir. To continue that run, train with resume=auto."
                )
            self.path = wanted.with_name(f"{wanted.name}-{number}")

    def _refuse_foreign_files(self) -> None:
        for file in foreign_files(self.path, self._is_new and not catalog.list_folders(self.path)):
            raise own_files.in_the_way(file)

    def _is_claim(self, name: str = _CONFIG) -> bool:
        """Whether the file is still the empty one with which a run claims the folder."""
        return own_files.is_own(self.path / name, _LOCK)

    def __enter__(self) -> "RunFolder":
        self._claim()
        try:
            self._refuse_foreign_files()
            has_lock = self._lock_stack.enter_context(locked(self.path / _LOCK, timeout=1))
        except TimeoutError:
            raise ShoalError(
                f"Another run is live in {self.path}.\nStop it first, or try another run_dir."
            ) from None
        except ShoalError:
            self.__exit__()
            raise
        if not has_lock:
            self.notices.append(f"{self.path} has no file locks. Run only one job in it.")
        return self

    def __exit__(self, *_: object) -> None:
        self._lock_stack.close()
        if self._is_new and not self._has_begun:
            for name in filter(self._is_claim, (_CONFIG, _LOCK)):
                (self.path / name).unlink(missing_ok=True)

    def latest_valid_checkpoint(self) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, or None if the run is to start from step 0.

        Raises if there are checkpoints and all are damaged.
        """
        causes = []
        for folder in catalog.list_folders(self.path):
            try:
                checkpoint = catalog.read_verified(folder)
            except CheckpointDamaged as damage:
                causes.append(damage.cause)
                self._damaged.append(folder)
                continue
            self.notices += [f"{cause} It is set aside." for cause in causes]
            return checkpoint
        if causes:
            fix = "No whole one is left. Restore one, or start anew with another run_dir."
            raise ShoalError("\n".join([*causes, fix]))
        if not self._is_new:
            self._check_unfinished()
        return None

    def earlier_summary(self) -> dict[str, Any]:
        """Returns the summary.json that an earlier job left here, or an empty dict."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / "summary.json").read_text()))
        return {}

    def earlier_origin(self) -> str | None:
        """Returns the run or checkpoint that this folder's run was branched from, if any."""
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError):
            origin: str | None = yaml.safe_load((self.path / _CONFIG).read_bytes())["resume"]
            return None if origin == "auto" else origin
        return None

    def _check_unfinished(self) -> None:
        """Lets a folder without checkpoints start over only if it holds an unfinished Shoal run."""
        status = self.earlier_summary().get("status")
        has_begun = (self.path / _LOG).exists() and own_files.is_own(self.path / _CONFIG)
        if status == "finished" or not (has_begun or self._is_claim()):
            raise ShoalError(
                f"{self.path} has a {_CONFIG} but no checkpoint, so there is nothing to continue.\n"
                "Try another run_dir."
            )
        self.notices.append(f"{self.path} has no checkpoint yet, so the run starts over.")

    def write_config(self, config: Config) -> list[str]:
        """Returns any notice."""
        text = yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
        if not self._is_claim():
            path = self.path / _CONFIG
            return own_files.detour_notices(path, own_files.publish(path, text))
        write_atomically(self.path / _CONFIG, text)
        return []

    def begin(self, config: Config, origin: Checkpoint | None) -> list[str]:
        """Commits the run to the folder: writes the config, and sets aside what is in the way.

        `origin` is the checkpoint that the run resumes, in this folder or another. Its run's
        TensorBoard events are copied here if there are none yet. Returns any notice.
        """
        self._refuse_foreign_files()  # again, since preparing the data can take hours
        catalog.clear_leftovers(self.path)
        notices = self.write_config(config)
        self._has_begun = True
        (self.path / _LOG).touch()
        for folder in self._damaged:
            names = own_files.numbered(folder.with_name(f"damaged_{folder.name}"))
            folder.rename(next(name for name in names if not os.path.lexists(name)))
        if origin is not None and not any(self._tensorboard_files(self.path)):
            for file in self._tensorboard_files(origin.folder.absolute().parents[1]):
                shutil.copy(file, self.path)
        return notices

    @staticmethod
    def _tensorboard_files(run: Path) -> Iterator[Path]:
        return (file for file in run.glob("events.out.tfevents.*") if file.is_file())
