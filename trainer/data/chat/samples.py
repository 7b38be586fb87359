"""Makes samples of stored conversations: one in each, or several that are packed into one row."""

import bisect
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.errors import plural
from shoal.trainer.data.chat.store import Store
from shoal.trainer.data.chat.template import ChatTemplate

_SHORTEST = 4  # tokens
_PACKED_TOGETHER = 2048
_SHOWN = 300  # characters of each part of the example

Sample = tuple[Tensor, Tensor, Tensor]  # tokens, their positions, and their targets


def pack(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Puts each index, the longest first, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    for start in range(0, len(lengths), _PACKED_TOGETHER):
        rooms: list[tuple[int, int]] = []  # sorted, each with its row
        block = range(start, min(start + _PACKED_TOGETHER, len(lengths)))
        for index in sorted(block, key=lambda index: -lengths[index]):
            if (at := bisect.bisect_left(rooms, (lengths[index], 0))) == len(rooms):
                rooms.append((seq_len, len(rows)))
                rows.append([])
            room, row = rooms.pop(at)
            rows[row].append(index)
            bisect.insort(rooms, (room - lengths[index], row))
    return rows


def bucket_of(length: int) -> int:
    """Rounds up to one of eight lengths for each doubling, since cuDNN plans anew for each."""
    step = 1 << max(0, length.bit_length() - 4)
    return max(_SHORTEST, -(-length // step) * step)


def shortened(text: str) -> str:
    return f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}" if text[_SHOWN:] else text


class Conversations(Dataset[Sample]):
    """The `chosen` conversations of a store. A batch is padded on the right, which needs no mask.

    Positions start again with each conversation of a packed row, which keeps them apart.
    """

    modality, kind = "tokens", "text"

    def __init__(
        self,
        store: Store,
        chosen: NDArray[np.int64],
        template: ChatTemplate,
        seq_len: int,
        is_packed: bool,
    ) -> None:
        self.max_len, self.vocab_size = seq_len, template.tokenizer.vocab_size
        self.is_packed, self._store = is_packed, store
        self._assets = template.files()
        self._order, self._starts = chosen, np.arange(len(chosen) + 1)
        if is_packed:
            rows = pack(store.lengths()[chosen].tolist(), seq_len)
            self._order = chosen[list(itertools.chain(*rows))]
            self._starts = np.cumsum([0, *map(len, rows)])
        self._notices = _describe(store, int(chosen[0]), template, seq_len) if len(chosen) else []

    def __len__(self) -> int:
        return len(self._starts) - 1

    def assets(self) -> dict[str, str | None]:
        return self._assets

    def notices(self) -> list[str]:
        return self._notices

    def largest_token(self) -> int:
        return self._store.largest_token()

    def sample_lengths(self) -> NDArray[np.int64] | None:
        return None if self.is_packed else self._store.lengths()[self._order]

    def fingerprint(self) -> int:
        """Returns a CRC-32 of all the lengths, and of up to 256 samples spread over the data."""
        checksum = zlib.crc32(self._store.lengths()[self._order].tobytes())
        for index in range(0, len(self), len(self) // 256 + 1):
            checksum = zlib.crc32(torch.cat(self[index]).numpy().tobytes(), checksum)
        return checksum

    def __getitem__(self, index: int) -> Sample:
        parts = []
        for own in self._order[self._starts[index] : self._starts[index + 1]]:
            tokens, trained = self._store.read(own)
            targets = np.where(trained, tokens, IGNORED)[1:]
            parts.append([tokens[:-1], np.arange(len(targets)), targets])
        inputs, positions, targets_of_row = torch.from_numpy(np.concatenate(parts, axis=1))
        return inputs, positions, targets_of_row

    def collate_fn(self, samples: list[Sample]) -> tuple[Any, Tensor]:
        longest = max(len(tokens) for tokens, _, _ in samples)
        length = self.max_len if self.is_packed else min(self.max_len, bucket_of(longest))
        # Padding has position 0: some models scale all their positions by the batch's largest.
        padding = torch.tensor([[0], [0], [IGNORED]]).expand(3, length)
        rows = [torch.cat([torch.stack(s), padding[:, : length - len(s[0])]], 1) for s in samples]
        tokens, positions, targets = (part.clone() for part in torch.stack(rows, 1))
        return {
            "input_ids": tokens,
            "position_ids": positions,
        } if self.is_packed else tokens, targets


def _describe(store: Store, index: int, template: ChatTemplate, seq_len: int) -> list[str]:
    tokens, trained = store.read(index)
    shown = ""
    for part in np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(trained)) + 1)[:6]:
        text = shortened(template.tokenizer.decode(tokens[part].tolist(), with_special=True))
        shown += f"[[{text}]]" if trained[part[0]] else text
    kept, cut_short, left_out = store.counts
    counts = (
        f"{plural(kept, 'conversation')}, of which {cut_short:,} cut short "
        f"at data.seq_len={seq_len}."
    )
    if left_out:
        counts += f" Left out: {left_out:,} more, with no answer to train on within that length."
    example = f"The loss is on the parts in [[ ]], as here:\n{shown}"
    some = [tokens[mask][-3:] for tokens, mask in map(store.read, range(min(kept, 20)))]
    return [*template.notices(np.concatenate(some)), counts, example]
