"""Opens a user's file as bytes or as text, whether or not it is compressed."""

import codecs
import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from shoal.strategies.errors import ShoalError, ShoalWarning

BLOCK = 1 << 17  # bytes or characters
_UNICODE = ("utf-8", "utf-8-sig", *(f"utf-{n}{e}" for n in (16, 32) for e in ("", "-le", "-be")))
_LIBRARIES = ("zlib", "isal", "igzip", "lzma", "zstd")  # each has an error class of its own


class Unreadable(ShoalError):
    """The file is of no format that the reader knows."""


class Empty(Unreadable):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is empty.\nName a file that has text in it.")


def notify(text: str) -> None:
    warnings.warn(text, ShoalWarning, stacklevel=1)


def suffix_of(path: Path) -> str:
    """The suffix that gives the file's format, which is the one before a compression's."""
    return Path(re.sub(r"\.(gz|gzip|bz2|xz|zstd?)$", "", path.name.lower())).suffix


@dataclass(frozen=True)
class Reading:
    """How files are read. `encoding` is that of any that are not Unicode."""

    encoding: str | None = None
    strict: bool = True
    is_older: bool = False  # for a run that was stored with version 1 of the caches
    opener: Callable[[Path], Any] = io.FileIO

    def __post_init__(self) -> None:
        try:
            vars(self)["encoding"] = self.encoding and codecs.lookup(self.encoding).name
        except LookupError:
            raise ShoalError(
                f"data.encoding={self.encoding} is not an encoding.\nTry data.encoding=cp1252 for "
                "Western European Windows files, or leave it out."
            ) from None

    def object_to(self, cause: str, fix: str, otherwise: str) -> None:
        """Refuses data that would not be trained on as it was meant, unless `strict` is off."""
        if self.strict:
            raise ShoalError(f"{cause}\n{fix} With data.strict=false, {otherwise}.")
        notify(f"{cause} Since data.strict=false, {otherwise}.")

    @contextmanager
    def bytes_of(self, path: Path) -> Iterator[Any]:
        try:
            with self.opener(path) as raw:
                # xopen goes by a name before the content, and a browser may have unpacked a .gz.
                name = {"name": path.name if path.suffix == ".zst" else ""}
                file: Any
                with xopen(type("File", (io.BufferedReader,), name)(raw), "rb", threads=0) as file:
                    if file.peek(40).startswith(b"version https://git-lfs."):
                        raise ShoalError(f"{path} is only a Git LFS pointer.\nRun git lfs pull.")
                    yield file
        except Exception as error:
            is_of_library = any(name in type(error).__module__ for name in _LIBRARIES)
            if not (is_of_library or isinstance(error, OSError | EOFError)):
                raise
            if reason := getattr(error, "strerror", None):
                raise ShoalError(
                    f"Cannot read {path}: {reason}.\nMend that, or leave the file out."
                ) from error
            raise ShoalError(f"{path} is damaged ({error}).\nFetch it again.") from error

    def _encoding_of(self, path: Path) -> str:
        with self.bytes_of(path) as file:
            sample = file.read(BLOCK)
            while self.encoding and sample.isascii() and b"\0" not in sample and file.peek(1):
                sample = file.read(BLOCK)  # only other characters tell whether it is Unicode
        if sample.isascii() and not re.search(rb"\0|\A%PDF", sample):
            return self.encoding or "utf-8"
        found = chardet.detect(
            sample, include_encodings=(*_UNICODE, "latin-1"), no_match_encoding="latin-1"
        )["encoding"]
        if found is None and not (self.encoding or "").startswith(("utf-16", "utf-32")):
            raise Unreadable(
                f"{path} is not a text file.\nConvert it to plain text, JSON Lines, CSV or Parquet."
            )
        return found if found and found.lower() in _UNICODE else self.encoding or "utf-8"

    @contextmanager
    def text_of(self, path: Path) -> Iterator[IO[str]]:
        """Yields the file's text, with Unix line ends."""
        encoding = self._encoding_of(path)
        try:
            with self.bytes_of(path) as file:
                yield io.TextIOWrapper(file, encoding)
        except UnicodeError as error:
            at = getattr(error, "start", 0)
            near = bytes(getattr(error, "object", b"")[max(0, at - 20) : at + 9])
            raise ShoalError(
                f"{path} is not valid {encoding.upper()} near {near!r}.\nSave it as UTF-8, or name "
                f"its encoding, as in data.encoding={'NAME' if self.encoding else 'cp1252'}."
            ) from error

    def blocks_of(self, path: Path) -> Iterator[str]:
        with self.text_of(path) as file:
            yield from iter(partial(file.read, BLOCK), "")
