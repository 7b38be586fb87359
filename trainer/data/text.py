"""`data=text`: a corpus as windows of tokens, each with its next tokens as the target."""

import itertools
import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.config.values import as_text
from shoal.trainer.data import holdout, splits
from shoal.trainer.data.files import Paths, cache_folder
from shoal.trainer.data.holdout import HoldOutBy
from shoal.trainer.data.mixture import Weights, mixed
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.token_cache import TokenCache, Tokens
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Tokenizer

_MAX_HELD_OUT = 1 << 20  # tokens: enough for a stable loss, and still quick to validate on

_BLOCK = 1 << 20  # tokens
_ASSET_ARGUMENTS = {"tokenizer": TOKENIZER_FILE}


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Consecutive windows of `seq_len` tokens, as (input, target) pairs.

    `bounds` are the start and the end of each stretch of `tokens` that they cover. Every token of
    those but the first is a target once. The last window is padded.
    """

    modality, kind = "tokens", "text"

    def __init__(self, tokens: Tokens, bounds: Any, seq_len: int, tokenizer: Tokenizer) -> None:
        self.tokens, self.max_len, self.vocab_size = tokens, seq_len, tokenizer.vocab_size
        self._starts, stops = np.reshape(bounds, (-1, 2)).astype(np.int64).T
        self._offsets = np.append(0, np.cumsum(stops - self._starts))
        self.span = range(int(self._offsets[-1]))  # of the stretches, once they are joined
        self._files = tokenizer.files

    def __len__(self) -> int:
        return len(self.span[: -1 : self.max_len])

    def read(self, span: range) -> NDArray[Any]:
        first, last = np.searchsorted(self._offsets, [span.start, span.stop - 1], "right") - 1
        cuts = [span.start, *self._offsets[first + 1 : last + 1], span.stop]
        shifts = (self._starts[i] - self._offsets[i] for i in range(first, last + 1))
        pairs = zip(itertools.pairwise(cuts), shifts, strict=True)
        return np.concatenate([self.tokens.read(range(a + by, b + by)) for (a, b), by in pairs])

    def assets(self) -> dict[str, str | None]:
        """Returns the tokenizer's files, for checkpoints to keep. None means byte tokens."""
        return self._files

    def largest_token(self) -> int:
        return self.tokens.largest()

    def fingerprint(self) -> int:
        """Returns a CRC-32 of all the tokens, or of 256 blocks spread over a large corpus."""
        checksum = 0
        for start in range(0, len(self.span), max(_BLOCK, len(self.span) // 256)):
            checksum = zlib.crc32(self.read(self.span[start : start + _BLOCK]).data, checksum)
        return checksum

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.span[: -1 : self.max_len][index]
        window = torch.from_numpy(self.read(self.span[start:][: self.max_len + 1]).astype(np.int64))
        padding = (0, self.max_len + 1 - len(window))
        return torch.constant_pad_nd(window[:-1], padding, 0), torch.constant_pad_nd(
            window[1:], padding, IGNORED
        )


def _held_by_content(candidates: NDArray[np.int64], fraction: float) -> NDArray[np.int64]:
    """The bounds of whole records, and of the last `fraction` of pieces of other documents."""
    hashes, starts, stops, is_record = candidates.T
    ranks = holdout.share_of(hashes) / np.where(is_record, fraction, 1)
    tails = np.round((stops - starts) * fraction).clip(2, stops - starts - 1).astype(np.int64)
    starts = np.where(is_record, starts, stops - tails)
    is_held = holdout.choose(np.where(starts < stops, ranks, np.inf), stops - starts, _MAX_HELD_OUT)
    return np.sort(np.append(starts[is_held], stops[is_held]))


def _help_topics() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _whole(cache: TokenCache, files: Any, path: Paths | None, seq_len: int) -> Windows:
    if len(tokens := cache.of(files)[0]) < 2:
        raise ShoalError(
            f"{as_text(path)} is too short: it has {plural(len(tokens), 'token')}.\n"
            "Name a longer text as data.val_path."
        )
    return Windows(tokens, [0, len(tokens)], seq_len, cache.tokenizer)


@with_attributes(asset_arguments=_ASSET_ARGUMENTS)
def text_to_score(
    path: Paths,
    tokenizer: str | None = "bytes",
    seq_len: Count = 128,
    field: str = "text",
    encoding: str | None = None,
    cache_dir: str | None = None,
    val_path: Paths | None = None,
    strict: bool = True,
) -> tuple[Windows, Windows]:
    """Loads all of the text for `shoal eval`, as both the training and the validation set."""
    reading = Reading(encoding, strict)
    files = (splits.validation_files if val_path else splits.all_files)(path, reading)
    cache = TokenCache(cache_folder(cache_dir), tokenizer, field, reading)
    return (windows := _whole(cache, files, path, seq_len)), windows


@with_attributes(asset_arguments=_ASSET_ARGUMENTS, for_scoring=text_to_score)
def load_text(
    path: Paths | None = None,
    val_path: Paths | None = None,
    tokenizer: str | None = "bytes",
    seq_len: Count = 128,
    field: str = "text",
    encoding: str | None = None,
    cache_dir: str | None = None,
    val_fraction: float = 0.1,
    hold_out_by: HoldOutBy = "content",
    strict: bool = True,
    weights: Weights | None = None,
) -> tuple[Any, Any]:
    """Returns the training and validation windows. Without `val_path`, a part is held out.

    Without `path`, the text is Python's built-in help, and that part is its end.
    """
    if weights is not None:
        rest = tokenizer, seq_len, field, encoding, cache_dir, val_fraction, hold_out_by, strict
        return mixed(lambda own, val: load_text(own, val, *rest), path, val_path, weights)
    reading = Reading(encoding, strict, is_older=hold_out_by == "position" and not strict)
    if path is None:
        files, val_files = None, splits.validation_files(val_path, reading) if val_path else None
    else:
        files, val_files = splits.training_and_validation_files(path, val_path, reading)
    cache = TokenCache(cache_folder(cache_dir), tokenizer, field, reading)
    tokens, candidates = cache.of(files or _help_topics())

    held: Any = []
    if val_fraction and not val_files and files and hold_out_by == "content":
        held = _held_by_content(candidates, val_fraction)
    elif val_fraction and not val_files:
        count = min(_MAX_HELD_OUT, max(2, round(len(tokens) * val_fraction)))
        held = [max(0, len(tokens) - count), len(tokens)]
    train = Windows(tokens, [0, *held, len(tokens)], seq_len, cache.tokenizer)
    if (length := len(train.span)) <= seq_len:
        shorter = f"data.seq_len={length - 1}, or " if length > 1 else ""
        raise ShoalError(
            f"{as_text(path) if files else 'The built-in text'} is too short: it leaves "
            f"{plural(length, 'token')} to train on, and data.seq_len={seq_len} needs "
            f"{seq_len + 1:,}.\nTry {shorter}a longer text."
        )
    if val_files:
        return train, _whole(cache, val_files, val_path or path, seq_len)
    return train, Windows(tokens, held, seq_len, cache.tokenizer)
