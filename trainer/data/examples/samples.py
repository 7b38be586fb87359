"""What the data sets of stored examples share: their optional methods, tokenising and padding."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.data.chat.samples import bucket_of, shortened
from shoal.trainer.data.examples.store import Form, Part
from shoal.trainer.data.files import Paths
from shoal.trainer.data.reading import notify
from shoal.trainer.data.tokenizer import Tokenizer


def check_path(path: Paths | None, option: str, fields: str) -> Paths:
    if path is None:
        raise ShoalError(f"data={option} needs data.path.\nTry data.path=FILE, with {fields}.")
    return path


def padding_token(tokenizer: Tokenizer) -> int:
    """A tokenizer without one gets its end token, which an export then has too."""
    library = tokenizer.library
    if library.pad_token is None and library.eos_token is not None:
        library.pad_token = library.eos_token
    return int(library.pad_token_id or 0)


def encode(tokenizer: Tokenizer, seq_len: int, **texts: list[str]) -> list[tuple[Any, bool]]:
    """Each text's encoding with its special tokens, and whether it is cut short."""
    options = {"truncation": True, "max_length": seq_len, "verbose": False}
    return [(own, bool(own.overflowing)) for own in tokenizer.library(**texts, **options).encodings]


def padded(rows: Sequence[NDArray[np.int64]], value: Any, longest: int) -> Tensor:
    """Stacks arrays whose last lengths differ. `value` may be a column, with one for each row."""
    length = min(longest, bucket_of(max(row.shape[-1] for row in rows)))
    batch = np.empty((len(rows), *rows[0].shape[:-1], length), np.int64)
    batch[:] = value
    for own, row in zip(batch, rows, strict=True):
        own[..., : row.shape[-1]] = row
    return torch.from_numpy(batch)


def as_input(tokens: Sequence[int]) -> dict[str, Tensor]:
    """One text, for `shoal predict`."""
    return {"input_ids": (ids := torch.tensor(tokens)), "attention_mask": torch.ones_like(ids)}


def tell_of_cuts(count: int, seq_len: int) -> None:
    if count:
        notify(f"The model has seen only the first {seq_len:,} tokens of {plural(count, 'input')}.")


class Examples(Dataset[Any]):
    """Some of a store's records. A sample is the tokens of each column, and then any label."""

    modality, gives_mask = "tokens", True
    kind: str
    noun = "record"

    def __init__(self, part: Part, form: Form, seq_len: int) -> None:
        self._store, self._rows = part
        self.max_len, self.vocab_size = seq_len, form.tokenizer.vocab_size
        self._padding, self._files = padding_token(form.tokenizer), dict(form.tokenizer.files)
        summary = self._store.summary
        counts = (
            f"{plural(len(summary.labels), self.noun)}, of which {summary.cut_short:,} cut short "
            f"at data.seq_len={seq_len}."
        )
        counts += f" Left out: {summary.left_out:,} more, {form.left_out}." * bool(summary.left_out)
        columns = self._store.read(int(self._rows[0])) if len(self) else []
        texts = [shortened(form.tokenizer.decode(own.tolist(), True)) for own in columns]
        self._notices = (
            [counts, f"The model sees, for instance:\n{self.shown(*texts)}"] if texts else []
        )

    def shown(self, *texts: str) -> str:
        """The first record, given the text of each column."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._store.read(int(self._rows[index]))

    def assets(self) -> dict[str, str | None]:
        return self._files

    def notices(self) -> list[str]:
        return self._notices

    def largest_token(self) -> int:
        return self._store.tokens.largest()

    def column_lengths(self) -> NDArray[np.int64]:
        return self._store.lengths[self._rows]

    def sample_lengths(self) -> NDArray[np.int64]:
        return self.column_lengths().sum(1)

    def fingerprint(self) -> int:
        """A CRC-32 of all the lengths and labels, and of up to 256 samples' tokens."""
        labels = [self._store.summary.labels[row] for row in self._rows]
        checksum = zlib.crc32(self.column_lengths().tobytes() + ascii(labels).encode())
        for row in self._rows[:: len(self) // 256 + 1]:
            checksum = zlib.crc32(np.concatenate(self._store.read(row)).tobytes(), checksum)
        return checksum

    def inputs(self, rows: Sequence[NDArray[np.int64]]) -> dict[str, Tensor]:
        """The model's arguments for these texts, which are padded on the right."""
        return {
            "input_ids": padded(rows, self._padding, self.max_len),
            "attention_mask": padded(list(map(np.ones_like, rows)), 0, self.max_len),
        }
