"""A cache of what is made from a user's files, which jobs may fill at the same time."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from shoal.strategies.errors import ShoalError, ShoalWarning, plural
from shoal.trainer.data.files import is_media
from shoal.trainer.data.reading import Empty, Reading, Unreadable, notify
from shoal.trainer.system.files import locked, partial_file

Item = TypeVar("Item")

_MAX_NOTICES = 10


def stamps_of(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    """What changes if the files do. The change time catches a copy that kept the other two."""
    try:
        stats = {file: file.stat() for file in files}
    except OSError as error:
        raise ShoalError(
            f"Cannot read {error.filename}: {error.strerror}.\nMend that, or leave it out."
        ) from error
    return [(str(f.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats.items()]


def _lock(path: Path, timeout: float) -> AbstractContextManager[bool]:
    return locked(path.parents[1] / ".locks" / path.name, timeout)


def _remove_abandoned(folder: Path) -> None:
    """Removes what killed processes were writing."""
    for file in folder.glob(".*.partial"):
        entry = folder / ".".join(file.name.split(".")[1:3])
        with suppress(OSError), _lock(entry, 0) as is_free:
            file.unlink() if is_free else None


@contextmanager
def _private_file(path: Path) -> Iterator[IO[bytes]]:
    """An entry holds the user's text, so nobody else may read it, even while it is written."""
    with partial_file(path) as name, open(name, "wb", opener=partial(os.open, mode=0o600)) as file:
        yield file


def _fill(path: Path, notices: Path, write: Callable[[IO[bytes]], None]) -> None:
    with _private_file(path) as file:
        with warnings.catch_warnings(record=True, action="always", category=ShoalWarning) as caught:
            write(file)
        if texts := [str(each.message) for each in caught if each.category is ShoalWarning]:
            more = [f"There are {len(texts) - _MAX_NOTICES:,} more notices of that kind."]
            texts = texts[:_MAX_NOTICES] + more * bool(texts[_MAX_NOTICES:])
            with _private_file(notices) as beside:
                beside.write(json.dumps(texts).encode())


def path_of(folder: Path, key: Any, suffix: str) -> Path:
    return folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.{suffix}"


def entry(folder: Path, key: Any, suffix: str, write: Callable[[IO[bytes]], None]) -> Path:
    """Returns the file for `key`, which `write` fills if it is new.

    What that warns of is kept beside the file, and is told whenever the file is used.
    """
    path = path_of(folder, [key, os.getuid()], suffix)  # users may share the folder
    notices = path.with_name(f"{path.name}.json")
    if not path.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(folder)
            with _lock(path, timeout=-1):  # jobs that start together tokenise once
                if not path.exists():
                    _fill(path, notices, write)
        except OSError as error:
            raise ShoalError(
                f"Cannot write the token cache in {folder}: {error.strerror}.\n"
                "Try data.cache_dir=FOLDER, on a disk with room."
            ) from error
    for text in json.loads(notices.read_bytes()) if notices.exists() else ():
        notify(text)
    return path


def read_each(
    files: Sequence[Path],
    reading: Reading,
    read: Callable[[Path, Reading], Iterator[Item]],
    doing: str | None = "Tokenising",
) -> Iterator[Item]:
    """Reads the files in turn, and shows the progress. Only those with no text are left out."""
    console, size = Console(), sum(stamp[1] for stamp in stamps_of(files))
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    if doing and not console.is_terminal:
        print(f"{doing} {plural(len(files), 'file')}, {plural(size, 'byte')}.", flush=True)
    skipped: list[Unreadable] = []
    with Progress(
        *columns, console=console, disable=not (doing and console.is_terminal)
    ) as progress:
        bar = progress.add_task("")
        watched = replace(reading, opener=partial(progress.open, mode="rb", task_id=bar))
        for number, file in enumerate(files, 1):
            progress.reset(bar, description=f"{doing} file {number:,} of {len(files):,}")
            try:
                yield from read(file, watched)
            except Unreadable as error:
                skipped.append(error)
                cause, _, fix = str(error).partition("\n")
                if len(files) == 1:
                    raise
                if isinstance(error, Empty) or is_media(file):
                    notify(f"{cause} It is left out.")
                else:
                    reading.object_to(cause, f"{fix} Or move it away.", "it is left out")
    if len(skipped) == len(files):
        raise skipped[0]
