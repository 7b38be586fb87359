"""`data=text`: a corpus as windows of tokens, each with its next tokens as the target."""

import zlib

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.step.batches import IGNORED
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.config.values import as_text
from shoal.trainer.data.files import Paths, cache_folder
from shoal.trainer.data.splits import files_to_score, training_and_validation_files
from shoal.trainer.data.streams import check_encoding
from shoal.trainer.data.token_cache import TokenCache, Tokens
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Tokenizer, load_tokenizer

_MAX_HELD_OUT = 1 << 20  # tokens: enough for a stable loss, and still quick to validate on

_BLOCK = 1 << 20  # tokens
_ASSET_ARGUMENTS = {"tokenizer": TOKENIZER_FILE}


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Consecutive windows of `seq_len` tokens, as (input, target) pairs.

    Every token of `span` but the first is a target once. The last window is padded.
    """

    modality = "tokens"

    def __init__(self, tokens: Tokens, span: range, seq_len: int, tokenizer: Tokenizer) -> None:
        self.tokens = tokens
        self.span = span
        self.max_len = seq_len
        self.vocab_size = tokenizer.vocab_size
        self._files = tokenizer.files

    def __len__(self) -> int:
        return len(self.span[: -1 : self.max_len])

    def assets(self) -> dict[str, str | None]:
        """Returns the tokenizer's files, for checkpoints to keep. None means byte tokens."""
        return self._files

    def fingerprint(self) -> int:
        """Returns a CRC-32 of all the tokens, or of 256 blocks spread over a large corpus."""
        checksum = 0
        for start in range(0, len(self.span), max(_BLOCK, len(self.span) // 256)):
            block = self.tokens.read(self.span[start : start + _BLOCK])
            checksum = zlib.crc32(block.data, checksum)
        return checksum

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.span[: -1 : self.max_len][index]
        stop = min(start + self.max_len + 1, self.span.stop)
        window = torch.from_numpy(self.tokens.read(range(start, stop)).astype(np.int64))
        padding = (0, self.max_len + 1 - len(window))
        return torch.constant_pad_nd(window[:-1], padding, 0), torch.constant_pad_nd(
            window[1:], padding, IGNORED
        )


def _help_topics() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _check_scorable(path: Paths | None, tokens: Tokens) -> None:
    if len(tokens) < 2:
        raise ShoalError(
            f"{as_text(path)} is too short: it has {plural(len(tokens), 'token')}.\n"
            "Name a longer text as data.val_path."
        )


@with_attributes(asset_arguments=_ASSET_ARGUMENTS)
def text_to_score(
    path: Paths,
    tokenizer: str | None = "bytes",
    seq_len: Count = 128,
    field: str = "text",
    encoding: str | None = None,
    cache_dir: str | None = None,
) -> tuple[Windows, Windows]:
    """Loads all of the text for `shoal eval`, as both the training and the validation set."""
    files, coder = files_to_score(path, "data.path"), load_tokenizer(tokenizer)
    cache = TokenCache(cache_folder(cache_dir), coder)
    _check_scorable(path, tokens := cache.of_files(files, field, check_encoding(encoding)))
    windows = Windows(tokens, range(len(tokens)), seq_len, coder)
    return windows, windows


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
) -> tuple[Windows, Windows]:
    """Returns the training and validation windows.

    Without `val_path`, the end of the text is held out. Without `path`, the text is Python's
    built-in help.
    """
    if path is None:
        files, val_files = None, files_to_score(val_path, "data.val_path") if val_path else None
    else:
        files, val_files = training_and_validation_files(path, val_path)
    encoding = check_encoding(encoding)
    coder = load_tokenizer(tokenizer)
    cache = TokenCache(cache_folder(cache_dir), coder)
    tokens = cache.of_files(files, field, encoding) if files else cache.of_text(_help_topics())

    whole = range(len(tokens))
    if val_files:
        val_tokens = cache.of_files(val_files, field, encoding)
        span, val_span = whole, range(len(val_tokens))
        _check_scorable(val_path or path, val_tokens)
    else:
        held = min(_MAX_HELD_OUT, max(2, round(len(whole) * val_fraction))) if val_fraction else 0
        cut = max(0, len(whole) - held)
        val_tokens, span, val_span = tokens, whole[:cut], whole[cut:]
    if len(span) <= seq_len:
        shorter = f"data.seq_len={len(span) - 1}, or " if len(span) > 1 else ""
        raise ShoalError(
            f"{as_text(path) if files else 'The built-in text'} is too short: it leaves "
            f"{plural(len(span), 'token')} to train on, and data.seq_len={seq_len} needs "
            f"{seq_len + 1:,}.\nTry {shorter}a longer text."
        )
    return (
        Windows(tokens, span, seq_len, coder),
        Windows(val_tokens, val_span, seq_len, coder),
    )
