"""Tokenises records once, into a file of the cache that is read a record at a time.

The file has the tokens of each record's columns as int32. Then come, as int64, the offset of each
column and of the end, and each record's hash; then a `Summary` as JSON, and its length as int64.
"""

import itertools
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.data import cache, holdout, splits
from shoal.trainer.data.files import Paths, cache_folder
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.token_cache import Tokens
from shoal.trainer.data.tokenizer import Tokenizer, identity_of

FORMAT_VERSION = 1
_TOKEN, _NUMBER = np.dtype("<i4"), np.dtype("<i8")
_TOKENISED_TOGETHER = 256  # records
_MAX_HELD_OUT = 1000

Record = tuple[str, Any]  # where it is, and its fields


class Example(NamedTuple):
    columns: Sequence[Sequence[int]]
    subject: str  # records with the same one are held out together
    is_cut: bool
    label: Any = None


class Summary(NamedTuple):
    labels: list[Any]  # one for each record
    columns: int
    cut_short: int
    left_out: int


@dataclass
class Form:
    """How one kind of data is read. `encode` gives None for a record that is left out."""

    read: Callable[[Path, Reading], Iterator[Record]]
    encode: Callable[[list[Record]], Sequence[Example | None]]
    tokenizer: Tokenizer
    settings: list[Any]  # all else that changes the examples
    left_out: str  # why records are, as in "with no text"


def _write(files: Sequence[Path], form: Form, reading: Reading, file: IO[bytes]) -> None:
    offsets, hashes, labels, cut_short, left_out = array("q", [0]), array("q"), [], 0, 0
    found = cache.read_each(files, reading, form.read)
    while some := list(itertools.islice(found, _TOKENISED_TOGETHER)):
        for example in form.encode(some):
            left_out += example is None
            if example is not None:
                for tokens in example.columns:
                    offsets.append(offsets[-1] + file.write(np.array(tokens, _TOKEN).data) // 4)
                hashes.append(holdout.hash_of(example.subject.encode(errors="replace")))
                labels.append(example.label)
                cut_short += example.is_cut
    cause = f"Of {plural(len(labels) + left_out, 'record')}, {left_out:,} are {form.left_out}."
    if not labels:
        raise ShoalError(f"{cause}\nMend {files[0]}, or check the data.* settings.")
    if left_out > len(labels):
        reading.object_to(cause, "Mend them, or check the data.* settings.", "they are left out")
    summary = json.dumps(Summary(labels, len(offsets[1:]) // len(labels), cut_short, left_out))
    file.write(np.array([*offsets, *hashes], _NUMBER).tobytes() + summary.encode())
    file.write(np.array(len(summary), _NUMBER).tobytes())


class Store:
    def __init__(self, files: Sequence[Path], form: Form, reading: Reading, folder: Path) -> None:
        key = [identity_of(form.tokenizer), *form.settings, reading.encoding, reading.strict]
        write = partial(_write, files, form, reading)
        path = cache.entry(
            folder / f"examples-v{FORMAT_VERSION}",
            [*key, cache.stamps_of(files)],
            "examples",
            write,
        )
        end = path.stat().st_size - _NUMBER.itemsize
        end -= (size := int(np.fromfile(path, _NUMBER, offset=end)[0]))
        self.summary = Summary(*json.loads(np.fromfile(path, "u1", size, offset=end).tobytes()))
        count, columns = len(self.summary.labels), self.summary.columns
        size = count * (columns + 1) + 1
        numbers = np.fromfile(path, _NUMBER, size, offset=end - size * _NUMBER.itemsize)
        self._offsets, self.hashes = numbers[:-count], numbers[-count:]
        self.tokens = Tokens(path, _TOKEN, int(self._offsets[-1]))
        self.lengths = np.diff(self._offsets).reshape(count, columns)
        self.has_column = self.lengths.max(0) > 0

    def read(self, index: int) -> list[NDArray[np.int64]]:
        bounds = self._offsets[index * self.summary.columns :][: self.summary.columns + 1]
        tokens = self.tokens.read(range(bounds[0], bounds[-1])).astype(np.int64)
        return np.split(tokens, bounds[1:-1] - bounds[0])


class Part(NamedTuple):
    store: Store
    rows: NDArray[np.int64]


def open_parts(
    form: Form,
    reading: Reading,
    path: Paths,
    val_path: Paths | None,
    val_fraction: float,
    cache_dir: str | None,
    is_scored: bool,
) -> tuple[Part, Part]:
    """The training and the validation records. With `is_scored`, both are all that `path` has."""

    def whole(files: Sequence[Path]) -> Part:
        store = Store(files, form, reading, cache_folder(cache_dir))
        return Part(store, np.arange(len(store.hashes)))

    if is_scored:
        every = whole((splits.validation_files if val_path else splits.all_files)(path, reading))
        return every, every
    files, val_files = splits.training_and_validation_files(path, val_path, reading)
    store, rows = every = whole(files)
    if val_files:
        return every, whole(val_files)
    is_held = holdout.held_out(store.hashes, val_fraction, _MAX_HELD_OUT)
    return Part(store, rows[~is_held]), Part(store, rows[is_held])
