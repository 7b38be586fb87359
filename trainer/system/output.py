"""Output that cannot be written, to a closed pipe or a full disk, and must not end a run."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalWarning


class Forgiving:
    """Stands in for a text stream, and drops what that does not take."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # it stays broken, and Python would report it on exit
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        except OSError:
            pass

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    """Makes stdout and stderr `Forgiving` within the block."""
    out: Any = Forgiving(sys.stdout)
    err: Any = Forgiving(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


@contextlib.contextmanager
def warning_if_unwritten(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        text = f"Cannot write {what} for now: {error.strerror or error}. The run goes on."
        warnings.warn(text, ShoalWarning, stacklevel=1)


class PatientFile:
    """Appends bytes to a file. What does not fit is kept, and goes first in the next attempt."""

    def __init__(self, path: Path, what: str) -> None:
        self._path, self._what = path, what
        self._unwritten = bytearray()
        self.closed = False

    def write(self, data: bytes) -> None:
        self._unwritten += data
        self.flush()

    def flush(self) -> None:
        while self._unwritten:
            written = 0
            with warning_if_unwritten(self._what), self._path.open("ab", buffering=0) as file:
                written = file.write(self._unwritten)
            if not written:
                return
            del self._unwritten[:written]

    def close(self) -> None:
        self.flush()
        self.closed = True


@contextlib.contextmanager
def printing_notices() -> Iterator[None]:
    """Prints Shoal's warnings within the block as notes, and drops those of libraries."""

    def show(message: Any, category: type[Warning], *_: Any) -> None:
        if issubclass(category, ShoalWarning):
            print(f"Note: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield
