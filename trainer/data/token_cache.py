"""Tokenises a corpus once, into a file that every rank reads a window at a time.

An entry holds only the tokens, as the narrowest little-endian unsigned integers that fit the
vocabulary. Its name is a hash of all that the tokens depend on, the format's version included.
"""

import hashlib
import json
import os
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from shoal.strategies.errors import ShoalError, ShoalWarning, plural
from shoal.trainer.data.text_files import NotText, read_pieces
from shoal.trainer.data.tokenizer import Tokenizer
from shoal.trainer.system.files import locked, partial_file

FORMAT_VERSION = 1
_BATCH_CHARACTERS = 1 << 21  # characters that the tokenizer gets at once

Pieces = Iterable[tuple[str, bool]]  # text, and whether it starts a document


@dataclass(frozen=True)
class Tokens:
    """An entry of the cache. It pickles as its path, for loader workers."""

    path: Path
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self.path, self.dtype)

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def read(self, span: range) -> np.ndarray[Any, Any]:
        """Reads the tokens in `span`. A memory map would add the corpus to each rank's memory."""
        width = self.dtype.itemsize
        content = os.pread(self._descriptor, len(span) * width, span.start * width)
        return np.frombuffer(content, self.dtype)


def _batches(pieces: Pieces) -> Iterator[list[tuple[str, bool]]]:
    batch: list[tuple[str, bool]] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0])
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class TokenCache:
    """A folder of tokenised corpora. A corpus that it lacks is tokenised on demand."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder = folder / f"tokens-v{FORMAT_VERSION}"
        self._tokenizer = tokenizer
        self._dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")

    def of_text(self, text: str) -> Tokens:
        return self._entry(text, lambda: [(text, True)])

    def of_files(self, files: Sequence[Path], field: str, encoding: str | None) -> Tokens:
        try:
            stats = [file.stat() for file in files]
        except OSError as error:
            raise ShoalError(
                f"Cannot read {error.filename}: {error.strerror}.\nMend that, or leave it out."
            ) from error
        # The change time also catches a copy that kept the size and modification time.
        stamps = [
            (str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file, stat in zip(files, stats, strict=True)
        ]
        sizes = [stat.st_size for stat in stats]
        return self._entry([stamps, field, encoding], lambda: _read(files, sizes, field, encoding))

    def _entry(self, source: Any, pieces: Callable[[], Pieces]) -> Tokens:
        key = json.dumps([FORMAT_VERSION, self._tokenizer.identity, source])
        name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.{self._dtype.name}"
        path = self._folder / name
        if not path.exists():
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._remove_abandoned()
                with self._lock(name, timeout=-1):  # jobs that start together tokenise once
                    if not path.exists():
                        with partial_file(path) as partial, partial.open("wb") as file:
                            self._write(pieces(), file)
            except OSError as error:
                raise ShoalError(
                    f"Cannot write the token cache in {self._folder}: {error.strerror}.\n"
                    "Try data.cache_dir=FOLDER, on a disk with room."
                ) from error
        return Tokens(path, self._dtype)

    def _lock(self, name: str, timeout: float) -> AbstractContextManager[bool]:
        return locked(self._folder.parent / "locks" / name, timeout)

    def _remove_abandoned(self) -> None:
        """Removes what killed processes were writing."""
        for partial in self._folder.glob(".*.partial"):
            with suppress(OSError), self._lock(partial.name[1:].rsplit(".", 2)[0], 0) as is_free:
                partial.unlink() if is_free else None
        for folder in self._folder.glob("partial-*"):  # an older Shoal's
            shutil.rmtree(folder, ignore_errors=True)

    def _write(self, pieces: Pieces, file: IO[bytes]) -> None:
        separator, begin = (
            np.asarray(tokens, self._dtype).tobytes()
            for tokens in (self._tokenizer.separator, self._tokenizer.begin)
        )
        for batch in _batches(pieces):
            encoded = self._tokenizer.encode([text for text, _ in batch])
            for (_, starts_document), tokens in zip(batch, encoded, strict=True):
                if starts_document:
                    file.write(separator + begin if file.tell() else begin)
                file.write(np.asarray(tokens, self._dtype).tobytes())


def _read(files: Sequence[Path], sizes: Sequence[int], field: str, encoding: str | None) -> Pieces:
    console = Console()
    columns = ("Tokenising", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    if not console.is_terminal:
        print(f"Tokenising {plural(len(files), 'file')}, {plural(sum(sizes), 'byte')}.", flush=True)
    skipped: list[NotText] = []
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar, done = progress.add_task("", total=sum(sizes)), 0

        def advance(position: int) -> None:
            progress.update(bar, completed=done + position)

        for file, size in zip(files, sizes, strict=True):
            try:
                yield from read_pieces(file, field, encoding, advance)
            except NotText as error:
                skipped.append(error)
            done += size
            advance(0)
    if len(skipped) == len(files):
        raise skipped[0]
    for reason in skipped:
        warnings.warn(f"{str(reason).splitlines()[0]} It is left out.", ShoalWarning, stacklevel=1)
