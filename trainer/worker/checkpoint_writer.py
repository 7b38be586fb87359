"""Has the ranks write one checkpoint together: from copies while training goes on, or in place.

The writing has a thread and a process group of its own, and one save at a time. So it may wait for
a disk or a peer without holding up a step, and a checkpoint is still named only once it is whole.
"""

import contextlib
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.distributed import DistributedStrategy
from shoal.strategies.messages.objects import all_gather_object
from shoal.strategies.parallel.process_groups import group_for
from shoal.trainer.checkpoints import catalog, state, tensor_store
from shoal.trainer.checkpoints.staging import Staging
from shoal.trainer.config import units
from shoal.trainer.protocol.checkpoint import ASSETS, TENSORS, CheckpointMetadata
from shoal.trainer.protocol.events import Notice, Saved, Send
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system.files import NO_ROOM, fsync
from shoal.trainer.system.hardware import free_memory
from shoal.trainer.system.memory import peak_memory
from shoal.trainer.worker.file_transfer import send_files

T = TypeVar("T")

_FULL = "the disk is full, or does not take the file"
_NO_ROOM_REASONS = (_FULL, *map(os.strerror, NO_ROOM))
_RETRY_PAUSE_S = 1.0
_FREE_MEMORY_SHARE = 0.5  # that a machine's copies may take


class _NoRoom(ShoalError):
    """A save has failed on a full disk."""


class _NotFinite(ShoalError):
    """The state is not worth saving."""


@dataclass
class _Save:
    tensors: dict[str, Tensor]  # that this rank writes
    trained: Container[str]  # the keys of those that must be finite
    metadata: CheckpointMetadata  # with this rank's `values`, and no `files` yet


def _failure_reason(error: BaseException) -> str:
    """Returns the operating system's reason for a failed write, which torch's errors wrap."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    if cause is not None and cause.errno:
        return os.strerror(cause.errno)
    if "unexpected pos" in str(error) or "write failed" in str(error):
        return _FULL
    return repr(error)


class CheckpointWriter:
    """`folder` is the run's, or a local substitute on a machine that cannot see that."""

    def __init__(
        self,
        spec: RunSpec,
        strategy: MicrobatchStrategy,
        folder: Path,
        assets: dict[str, str],
        send: Send,
    ) -> None:
        self._spec, self._strategy, self._folder = spec, strategy, folder
        self._assets, self._send = assets, send
        self._is_remote = folder != Path(spec.config.run_dir)
        self._rank, self._group = 0, None
        if isinstance(strategy, DistributedStrategy):
            timeout, ranks = timedelta(seconds=spec.config.strategy.timeout_s), strategy.world_size
            self._rank, self._group = (
                dist.get_rank(),
                group_for("save", range(ranks), timeout, "gloo"),
            )
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._without_tensors = psutil.Process().memory_info().rss  # no weight has been made yet
        self._pending: deque[Future[None]] = deque()
        self._staging = Staging()

    def prepare(self, tensors: dict[str, Tensor], trained: Container[str]) -> None:
        """Has the thread get the memory for a later save of such tensors. For every rank."""
        own = self._own_share(tensors, trained)
        self._pending.append(self._thread.submit(self._with_room, self._staging.reserve, own))

    def save(
        self,
        tensors: dict[str, Tensor],
        trained: Container[str],
        metadata: CheckpointMetadata,
        in_background: bool,
    ) -> None:
        """Every rank must call it, with all that it holds. Replicas are equal in the `trained`."""
        self.wait()
        own = self._own_share(tensors, trained)
        copies = self._with_room(self._staging.copies_of, own) if in_background else None
        if copies is not None:
            self._pending.append(self._thread.submit(self._save, _Save(copies, trained, metadata)))
            return
        if in_background:
            text = "Memory is too short to copy the state aside, so a save holds up training."
            self._send(Notice(text))
        self._save(_Save(own, trained, metadata))

    def update(self, step: int, changes: dict[str, Any], values: dict[str, Any]) -> None:
        """Changes the metadata of that step's checkpoint, once there is one. For rank 0.

        Errors are ignored, since the checkpoint is valid without the changes.
        """

        def rewrite() -> None:
            with contextlib.suppress(OSError, ShoalError):
                saved = catalog.read(folder := catalog.folder_for(self._folder, step)).metadata
                updated = saved.model_copy(update=changes | {"values": saved.values | values})
                catalog.write_metadata(folder, updated)
                catalog.prune(self._folder, self._spec.config.keep_checkpoints)

        self._pending.append(self._thread.submit(rewrite)) if self._pending else rewrite()

    def check(self) -> None:
        """Raises the error of a save that has failed in the background."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def wait(self) -> None:
        wait(self._pending)
        self.check()

    def wait_after_failure(self) -> None:
        """Lets a save end. Its error is raised only if it shows the failure's cause."""
        for future in self._pending:
            if isinstance(error := future.exception(), _NotFinite):
                raise error

    def _own_share(self, tensors: dict[str, Tensor], trained: Container[str]) -> dict[str, Tensor]:
        gather = self._strategy.gather_objects
        return tensor_store.own_share(tensors, trained, self._is_remote, gather)

    def _with_room(
        self, stage: Callable[[dict[str, Tensor]], T], own: dict[str, Tensor]
    ) -> T | None:
        """Returns `stage(own)`, or None if the host has no room for the copies."""
        size = self._staging.missing_bytes(own)
        limit, device = self._spec.config.memory_limit, self._strategy.root_device
        fits = size * self._spec.placement.local_ranks <= _FREE_MEMORY_SHARE * free_memory()
        if limit is not None and device.type == "cpu" and size:
            fits &= peak_memory(device) - self._without_tensors + size <= units.bytes_in(limit)
        with contextlib.suppress(RuntimeError, MemoryError):  # under a limit of the process's own
            if fits:
                return stage(own)
        self._staging.release()
        return None

    def _gather(self, value: Any) -> list[Any]:
        return all_gather_object(value, self._group)

    def _save(self, save: _Save) -> None:
        step, patience = save.metadata.position.step, self._spec.config.save_retry_s
        nonfinite = self._gather(state.first_nonfinite(save.tensors, save.trained))
        if key := next(filter(None, nonfinite), None):
            raise _NotFinite(
                f"{key} is not finite after step {step}, so that step is not saved.\n"
                "Try a lower optimizer.lr, and check the data and the model's gradients."
            )
        deadline = time.perf_counter() + patience
        while True:
            try:
                self._write(save)
                return self._send(Saved(step))
            except _NoRoom:
                if any(self._gather(time.perf_counter() >= deadline)):
                    raise
                self._send(Notice(f"The disk is full. A save waits up to {patience:g} s for room."))
                time.sleep(_RETRY_PAUSE_S)

    def _on_all_ranks(self, step: int, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on every rank, and returns all their results.

        If any rank cannot write, the partial checkpoint is deleted and every rank raises.
        """
        result, reason = None, None
        try:
            result = work()
        except (OSError, tensor_store.WriteFailed) as error:
            reason = _failure_reason(error)
        results, reasons = zip(*self._gather((result, reason)), strict=True)
        if reason := next(filter(None, reasons), None):
            if self._rank == 0 or self._is_remote:
                catalog.clear_leftovers(self._folder)
            self._gather(None)
            raise (_NoRoom if reason in _NO_ROOM_REASONS else ShoalError)(
                f"Cannot save step {step} in {self._spec.config.run_dir}: {reason}.\n"
                "Make room there, or mend the folder's rights."
            )
        return list(results)

    def _write(self, save: _Save) -> None:
        folder = self._folder / catalog.FOLDER / self._gather(catalog.new_partial_name())[0]
        shards: list[Path] = []

        def write() -> tuple[dict[str, tuple[int, int]], dict[str, Any]]:
            tensor_store.write(save.tensors, folder, self._group)
            shards.extend(folder.glob(f"{TENSORS}/__{self._rank}_*"))
            files = {f"{TENSORS}/{file.name}": catalog.size_and_crc(file) for file in shards}
            return files, save.metadata.values

        parts = self._on_all_ranks(save.metadata.position.step, write)

        def finish() -> None:
            if self._group is not None:
                send_files(shards if self._is_remote else [], folder / TENSORS, self._group)
            if self._is_remote:
                shutil.rmtree(folder, ignore_errors=True)
            elif self._rank == 0:
                self._commit(save.metadata, folder, parts)

        self._on_all_ranks(save.metadata.position.step, finish)

    def _commit(self, metadata: CheckpointMetadata, folder: Path, parts: list[Any]) -> None:
        """Adds the assets and the metadata to `folder`, and renames it to `step_N`.

        It runs on rank 0. `parts` holds each rank's file checksums and non-tensor values.
        """
        for name, text in self._assets.items():
            (folder / ASSETS).mkdir(exist_ok=True)
            (folder / ASSETS / name).write_text(text, encoding="utf-8")
            fsync(folder / ASSETS / name)
        files = {name: sums for of_rank, _ in parts for name, sums in of_rank.items()}
        for file in folder.glob("*/*"):
            if (name := file.relative_to(folder).as_posix()) not in files:
                files[name] = catalog.size_and_crc(file)
        values = {key: value for _, of_rank in reversed(parts) for key, value in of_rank.items()}
        whole = metadata.model_copy(update={"values": values, "files": dict(sorted(files.items()))})
        catalog.write_metadata(folder, whole)
        for each in (*folder.glob("*/"), folder):
            fsync(each)
        folder.rename(catalog.folder_for(self._folder, metadata.position.step))
        fsync(folder.parent)
        catalog.prune(self._folder, self._spec.config.keep_checkpoints)
