"""Writes and locks files, so that a crash or a power cut leaves the old content or the new."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
_partial_files: set[Path] = set()


def fsync(path: Path) -> None:
    """Calls fsync on a file or a folder, so that its content or its entries survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot do it for a folder
            raise
    finally:
        os.close(descriptor)


def move_to_new(source: Path, target: Path) -> None:
    """Renames a file, and raises FileExistsError if that would replace another."""
    target.touch(exist_ok=False)  # one atomic call, which needs no hard links
    source.replace(target)


@contextlib.contextmanager
def partial_file(path: Path, is_new: bool = False) -> Iterator[Path]:
    """Yields a hidden file to write, which becomes `path` if the block ends without an error.

    With `is_new`, a file that is there by then stays, and FileExistsError is raised.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    _partial_files.add(partial)
    try:
        yield partial
        fsync(partial)
        move_to_new(partial, path) if is_new else partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        _partial_files.discard(partial)


def remove_partial_files() -> None:
    """Removes those that this process is writing. For one that is about to be killed."""
    for partial in list(_partial_files):
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with partial_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def locked(path: Path, timeout: float) -> Iterator[bool]:
    """Holds a lock that ends with its process. Yields False if the file system has no locks.

    Raises TimeoutError if another has it. A marker file in its place would outlive a kill.
    """
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(filelock.FileLock(path, timeout, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            lock = None
        yield lock is not None
