"""Tokenises a corpus once, into a file that every rank reads a window at a time.

An entry holds only the tokens, as the narrowest little-endian unsigned integers that fit the
vocabulary. Its name is a hash of all that the tokens depend on, the format's version included.
"""

import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from shoal.trainer.data import cache
from shoal.trainer.data.text_files import read_pieces
from shoal.trainer.data.tokenizer import Tokenizer, identity_of

FORMAT_VERSION = 1
_BATCH_CHARACTERS = 1 << 21  # characters that the tokenizer gets at once
# Shoal 0.1.0 read these as it is now, so its entries for them are used. Of others they are not.
_READ_AS_EVER = re.compile(r".*\.(txt|md|jsonl)(\.gz)?|[^.]*")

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
        def read(file: Path, on_progress: Callable[[int], None]) -> Iterator[tuple[str, bool]]:
            return read_pieces(file, field, encoding, on_progress)

        source: list[Any] = [cache.stamps_of(files), field, encoding]
        if encoding or not all(_READ_AS_EVER.fullmatch(file.name) for file in files):
            source.append("second reader")
        return self._entry(source, lambda: cache.read_each(files, read))

    def _entry(self, source: Any, pieces: Callable[[], Pieces]) -> Tokens:
        key, suffix = [FORMAT_VERSION, identity_of(self._tokenizer), source], self._dtype.name
        path = cache.entry(self._folder, key, suffix, lambda file: self._write(pieces(), file))
        return Tokens(path, self._dtype)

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
