"""Tokenises a corpus once, into a file that every rank reads a window at a time.

An entry has the tokens, as the narrowest little-endian unsigned integers that fit the vocabulary.
Then come, as int64, the rows of `Candidates`, and their number. Version 1 has only the tokens.
"""

import heapq
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shoal.trainer.data import cache, holdout, version1
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.text_files import Piece, read_pieces
from shoal.trainer.data.tokenizer import identity_of, load_tokenizer

FORMAT_VERSION = 2
_BATCH_CHARACTERS = 1 << 21  # that the tokenizer gets at once
_LONG_RECORD = 1 << 13  # characters
_PIECE = 1 << 15  # tokens of a long document, of which the last are held out
_MAX_CANDIDATES = 1 << 16  # of each kind
_NUMBER = np.dtype("<i8")


@dataclass(frozen=True)
class Tokens:
    """The first `count` tokens of a file. It pickles as its path, for loader workers."""

    path: Path
    dtype: np.dtype[Any]
    count: int

    def __len__(self) -> int:
        return self.count

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self.path, self.dtype, self.count)

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def read(self, span: range) -> NDArray[Any]:
        """Reads the tokens in `span`. A memory map would add the corpus to each rank's memory."""
        width = self.dtype.itemsize
        content = os.pread(self._descriptor, len(span) * width, span.start * width)
        return np.frombuffer(content, self.dtype)

    def largest(self) -> int:
        every = range(self.count)
        blocks = (every[start : start + _BATCH_CHARACTERS] for start in every[::_BATCH_CHARACTERS])
        # The chat cache inverts the trained tokens.
        read = (self.read(block).astype(np.int64) for block in blocks)
        return max((int(np.maximum(tokens, ~tokens).max()) for tokens in read), default=0)


class Candidates:
    """What may be held out: short records, and the pieces of other documents, with low hashes.

    A row has a hash, the first token and the end, and 1 for a record.
    """

    def __init__(self) -> None:
        self._heaps: tuple[list[Any], list[Any]] = [], []
        self._kept: set[int] = set()  # the highest hash of each file, which stays in training
        self._highest = 0

    def _add(self, hash: int, start: int, stop: int, is_record: bool) -> None:
        heap = self._heaps[is_record]
        push = heapq.heappush if len(heap) < _MAX_CANDIDATES else heapq.heappushpop
        push(heap, (-hash, start, stop, is_record))

    def add(self, first: Piece, start: int, stop: int, ends_file: bool) -> None:
        """Adds a document, of which `first` is the first piece of text."""
        if len(first.text) <= _LONG_RECORD and not (first.starts_file and ends_file):
            self._add(hash := holdout.hash_of(first.text.encode()), start, stop, True)
            self._highest = max(self._highest, hash)
        else:
            for at in range(start, stop, _PIECE):
                hash = holdout.hash_of(f"{(at - start) // _PIECE} {first.text[:256]}".encode())
                self._add(hash, at, min(at + _PIECE, stop), False)
        if ends_file:
            self._kept.add(self._highest)
            self._highest = 0

    def rows(self) -> NDArray[np.int64]:
        rows = [(-h, *rest) for heap in self._heaps for h, *rest in heap if -h not in self._kept]
        return np.array(rows, _NUMBER).reshape(-1, 4)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = list[Piece](), 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield from [batch] if batch else []


@dataclass
class TokenCache:
    """A folder of tokenised corpora. A corpus that it lacks is tokenised on demand."""

    folder: Path
    name: str | None  # of the tokenizer
    field: str
    reading: Reading

    def __post_init__(self) -> None:
        self.tokenizer = load_tokenizer(self.name)
        self._dtype = np.min_scalar_type(self.tokenizer.vocab_size - 1).newbyteorder("<")

    def of(self, source: Sequence[Path] | str) -> tuple[Tokens, NDArray[np.int64]]:
        """Returns the tokens of some files or of a text, and the rows of their `Candidates`."""
        suffix, settings = self._dtype.name, (self.field, self.reading.encoding)
        if self.reading.is_older:
            key = version1.text_key(self.tokenizer, self.name, source, *settings)
            if (path := cache.path_of(self.folder / "tokens-v1", key, suffix)).exists():
                count = path.stat().st_size // self._dtype.itemsize
                return Tokens(path, self._dtype, count), Candidates().rows()
        what = source if isinstance(source, str) else cache.stamps_of(source)
        key = [identity_of(self.tokenizer), what, *settings, self.reading.strict]
        folder = self.folder / f"tokens-v{FORMAT_VERSION}"
        path = cache.entry(folder, key, suffix, lambda file: self._write(source, file))
        end = path.stat().st_size - _NUMBER.itemsize
        numbers = 4 * int(np.fromfile(path, _NUMBER, offset=end)[0])
        end -= numbers * _NUMBER.itemsize
        rows = np.fromfile(path, _NUMBER, numbers, offset=end).reshape(-1, 4)
        return Tokens(path, self._dtype, end // self._dtype.itemsize), rows

    def _write(self, source: Sequence[Path] | str, file: IO[bytes]) -> None:
        pieces: Iterable[Piece] = [Piece(str(source), True, True)]
        if not isinstance(source, str):
            pieces = cache.read_each(source, self.reading, partial(read_pieces, field=self.field))
        tokenizer, candidates, first, start, count = self.tokenizer, Candidates(), None, 0, 0
        for batch in _batches(pieces):
            for piece, tokens in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
                before = []
                if piece.starts_document:
                    candidates.add(first, start, count, piece.starts_file) if first else None
                    before = tokenizer.separator * bool(first) + tokenizer.begin
                    first, start = piece, count
                for part in (before, tokens):
                    file.write(np.asarray(part, self._dtype).tobytes())
                    count += len(part)
        candidates.add(first, start, count, True) if first else None
        file.write(np.append(rows := candidates.rows(), len(rows)).astype(_NUMBER).tobytes())
