"""Tokenises conversations once, into a file of the cache that is read a conversation at a time.

The file has each conversation's tokens as int32, of which the trained ones are inverted (~token).
Then come, as int64, the offset of each conversation and of the end, and the three `Counts`.
"""

import warnings
from array import array
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.strategies.errors import ShoalError, ShoalWarning, plural
from shoal.trainer.data import cache
from shoal.trainer.data.chat.formats import read_conversations
from shoal.trainer.data.chat.template import ChatTemplate
from shoal.trainer.data.records import Progress
from shoal.trainer.data.token_cache import Tokens

FORMAT_VERSION = 1
MAX_CHARACTERS, MAX_MESSAGES = 1 << 22, 1000  # of a conversation, which is tokenised whole
_TOKEN, _NUMBER = np.dtype("<i4"), np.dtype("<i8")


class Counts(NamedTuple):
    kept: int
    cut_short: int  # of those
    left_out: int  # with no answer, or none within the length


def _write(
    files: Sequence[Path],
    template: ChatTemplate,
    seq_len: int,
    encoding: str | None,
    file: IO[bytes],
) -> None:
    def read(path: Path, on_progress: Progress) -> Any:
        return read_conversations(path, encoding, on_progress)

    offsets, cut_short, left_out = array("q", [0]), 0, 0
    changed, first_changed = 0, None
    for where, conversation in cache.read_each(files, read):
        messages = conversation.messages
        if messages[MAX_MESSAGES:] or sum(len(m["content"]) for m in messages) > MAX_CHARACTERS:
            raise ShoalError(
                f"{where} has more than {MAX_MESSAGES:,} messages or {MAX_CHARACTERS:,} "
                "characters, which is the limit.\nSplit it, or remove it."
            )
        try:
            tokens, trained = template.encode(conversation)
        except ShoalError as error:
            raise ShoalError(f"{where}: {error}") from None
        if not len(places := np.flatnonzero(trained[: seq_len + 1])):
            left_out += 1
            continue
        if template.drops_text(conversation):
            changed, first_changed = changed + 1, first_changed or where
        cut_short += bool(np.any(trained[seq_len + 1 :]))
        file.write(np.where(trained, ~tokens, tokens)[: places[-1] + 1].astype(_TOKEN).tobytes())
        offsets.append(offsets[-1] + places[-1] + 1)
    if changed:
        text = f"The chat template leaves out some text of {plural(changed, 'conversation')}"
        warnings.warn(f"{text}, first of {first_changed}.", ShoalWarning, stacklevel=1)
    file.write(
        np.append(offsets, Counts(len(offsets) - 1, cut_short, left_out)).astype(_NUMBER).tobytes()
    )


class Store:
    """The conversations in `files`, each up to its last trained token within `seq_len`."""

    def __init__(
        self,
        files: Sequence[Path],
        template: ChatTemplate,
        seq_len: int,
        encoding: str | None,
        cache_folder: Path,
    ) -> None:
        tokenizer = template.tokenizer
        key = [tokenizer.identity, tokenizer.special_tokens, template.text, seq_len, encoding]
        write = partial(_write, files, template, seq_len, encoding)
        folder = cache_folder / f"chat-v{FORMAT_VERSION}"
        path = cache.entry(folder, [*key, cache.stamps_of(files)], "chat", write)
        end = path.stat().st_size - len(Counts._fields) * _NUMBER.itemsize
        self.counts = Counts(*np.fromfile(path, _NUMBER, offset=end).tolist())
        count = self.counts.kept + 1
        self._offsets = np.fromfile(path, _NUMBER, count, offset=end - count * _NUMBER.itemsize)
        self._tokens = Tokens(path, _TOKEN)

    def lengths(self) -> NDArray[np.int64]:
        """Of each conversation as an input, which lacks its last token."""
        return np.diff(self._offsets) - 1

    def read(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Returns a conversation's tokens, and which of them are trained on."""
        stored = self._tokens.read(range(*self._offsets[index : index + 2])).astype(np.int64)
        return np.where(stored < 0, ~stored, stored), stored < 0
