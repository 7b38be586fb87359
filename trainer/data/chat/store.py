"""Tokenises conversations once, into a file of the cache that is read a conversation at a time.

The file has each conversation's tokens as int32, of which the trained ones are inverted (~token).
Then come, as int64, each conversation's hash, the offset of each and of the end, and the three
`Counts`. Version 1 lacks the hashes.
"""

import json
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.data import cache, holdout, version1
from shoal.trainer.data.chat.formats import read_conversations
from shoal.trainer.data.chat.template import ChatTemplate
from shoal.trainer.data.reading import Reading, notify
from shoal.trainer.data.token_cache import Tokens
from shoal.trainer.data.tokenizer import identity_of

FORMAT_VERSION = 2
_TOKEN, _NUMBER = np.dtype("<i4"), np.dtype("<i8")


class Counts(NamedTuple):
    kept: int
    cut_short: int  # of those
    left_out: int  # with no answer to train on, or none within the length


def _check_lengths(needs: Counter[int], seq_len: int, reading: Reading) -> None:
    """`needs` counts the answers by the `seq_len` that holds each whole."""
    if 2 * (cut := sum(count for need, count in needs.items() if need > seq_len)) > needs.total():
        enough = np.quantile(list(needs.elements()), 0.9, method="higher")
        reading.object_to(
            f"data.seq_len={seq_len} cuts off {cut:,} of the {plural(needs.total(), 'answer')}.",
            f"Try data.seq_len={-(-int(enough) // 64) * 64}.",
            "the run takes what fits",
        )


def _write(
    files: Sequence[Path], template: ChatTemplate, seq_len: int, reading: Reading, file: IO[bytes]
) -> None:
    offsets, hashes, needs = array("q", [0]), array("q"), Counter[int]()
    cut_short = left_out = passed = 0
    has_lost = False
    for where, conversation in cache.read_each(files, reading, read_conversations):
        if not conversation.answers:
            left_out += 1
            continue
        try:
            tokens, trained, ends, lost, has_passed = template.encode(conversation)
        except ShoalError as error:
            raise ShoalError(f"{where}: {error}") from None
        if lost and not has_lost:
            fix = "Name one that writes it as data.template, or remove it from the data."
            reading.object_to(f"{where}: The chat template leaves out {lost}.", fix, "it stays out")
        has_lost, passed = has_lost or bool(lost), passed + has_passed
        needs.update(ends)
        if not len(places := np.flatnonzero(trained[: seq_len + 1])):
            left_out += 1
            continue
        cut_short += ends[-1] > seq_len
        file.write(np.where(trained, ~tokens, tokens)[: places[-1] + 1].astype(_TOKEN).tobytes())
        offsets.append(offsets[-1] + places[-1] + 1)
        said = [[m["content"], m.get("tool_calls")] for m in conversation.messages]
        hashes.append(holdout.hash_of(json.dumps(said, sort_keys=True, default=str).encode()))
    _check_lengths(needs, seq_len, reading)
    if passed:
        notify(
            f"The chat template leaves out the reasoning of earlier turns, as it does when the "
            f"model is used, in {plural(passed, 'conversation')}. To train on it, end one there."
        )
    counts = Counts(len(hashes), cut_short, left_out)
    file.write(np.array([*hashes, *offsets, *counts], _NUMBER).tobytes())


class Store:
    """The conversations in `files`, each up to its last trained token within `seq_len`."""

    def __init__(
        self,
        files: Sequence[Path],
        template: ChatTemplate,
        seq_len: int,
        reading: Reading,
        folder: Path,
    ) -> None:
        settings, path = [template.text, seq_len, reading.encoding], None
        if reading.is_older:
            key = version1.chat_key(template.tokenizer, template.name, files, *settings)
            path = cache.path_of(folder / "chat-v1", key, "chat")
        if path is None or not path.exists():
            key = [
                identity_of(template.tokenizer),
                *settings,
                reading.strict,
                cache.stamps_of(files),
            ]
            write = partial(_write, files, template, seq_len, reading)
            path = cache.entry(folder / f"chat-v{FORMAT_VERSION}", key, "chat", write)
        end = path.stat().st_size - len(Counts._fields) * _NUMBER.itemsize
        self.counts = Counts(*np.fromfile(path, _NUMBER, offset=end).tolist())
        count = self.counts.kept + 1
        self._offsets = np.fromfile(path, _NUMBER, count, offset=end - count * _NUMBER.itemsize)
        self._tokens = Tokens(path, _TOKEN, int(self._offsets[-1]))

    def hashes(self) -> NDArray[np.int64]:
        start = len(self._tokens) * _TOKEN.itemsize
        return np.fromfile(self._tokens.path, _NUMBER, self.counts.kept, offset=start)

    def largest_token(self) -> int:
        return self._tokens.largest()

    def lengths(self) -> NDArray[np.int64]:
        """Of each conversation as an input, which lacks its last token."""
        return np.diff(self._offsets) - 1

    def read(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Returns a conversation's tokens, and which of them are trained on."""
        stored = self._tokens.read(range(*self._offsets[index : index + 2])).astype(np.int64)
        return np.where(stored < 0, ~stored, stored), stored < 0
