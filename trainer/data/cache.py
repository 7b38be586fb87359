"""A cache of what is made from a user's files, which jobs may fill at the same time."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from shoal.strategies.errors import ShoalError, ShoalWarning, plural
from shoal.trainer.data.streams import Unreadable
from shoal.trainer.system.files import locked, partial_file, write_atomically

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
    return locked(path.parents[1] / "locks" / path.name, timeout)


def _remove_abandoned(folder: Path) -> None:
    """Removes what killed processes were writing."""
    for partial in folder.glob(".*.partial"):
        entry = folder / ".".join(partial.name.split(".")[1:3])
        with suppress(OSError), _lock(entry, 0) as is_free:
            partial.unlink() if is_free else None
    for older in folder.glob("partial-*"):  # an older Shoal's
        shutil.rmtree(older, ignore_errors=True)


def _fill(path: Path, notices: Path, write: Callable[[IO[bytes]], None]) -> None:
    with partial_file(path) as partial, partial.open("wb") as file:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ShoalWarning)
            write(file)
        if texts := [str(each.message) for each in caught if each.category is ShoalWarning]:
            more = [f"There are {len(texts) - _MAX_NOTICES:,} more notices of that kind."]
            texts = texts[:_MAX_NOTICES] + more * bool(texts[_MAX_NOTICES:])
            write_atomically(notices, json.dumps(texts))


def entry(folder: Path, key: Any, suffix: str, write: Callable[[IO[bytes]], None]) -> Path:
    """Returns the file for `key`, which `write` fills if it is new.

    What that warns of is kept beside the file, and is told whenever the file is used.
    """
    path = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.{suffix}"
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
        warnings.warn(text, ShoalWarning, stacklevel=1)
    return path


def read_each(
    files: Sequence[Path], read: Callable[[Path, Callable[[int], None]], Iterator[Item]]
) -> Iterator[Item]:
    """Reads the files in turn, and shows the progress. Unreadable ones are left out."""
    console, sizes = Console(), [file.stat().st_size for file in files]
    columns = ("Tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    if not console.is_terminal:
        print(f"Tokenising {plural(len(files), 'file')}, {plural(sum(sizes), 'byte')}.", flush=True)
    skipped: list[Unreadable] = []
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar, done = progress.add_task("", total=sum(sizes)), 0

        def advance(position: int) -> None:
            progress.update(bar, completed=done + position)

        for file, size in zip(files, sizes, strict=True):
            try:
                yield from read(file, advance)
            except Unreadable as error:
                skipped.append(error)
            done += size
            advance(0)
    if len(skipped) == len(files):
        raise skipped[0]
    for reason in skipped:
        warnings.warn(f"{str(reason).splitlines()[0]} It is left out.", ShoalWarning, stacklevel=1)
