"""Tokenizers: UTF-8 bytes, or one from Hugging Face."""

import hashlib
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from shoal.models import hf_files
from shoal.strategies.errors import ShoalError

TOKENIZER_FILE = "tokenizer.json"
_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", "[EOS]")


class Tokenizer(Protocol):
    """What the token cache and `shoal generate` need of a tokenizer."""

    identity: str  # changes whenever the tokens would
    definition: str | None  # the text of its file
    vocab_size: int
    separator: list[int]  # goes between documents
    end: int | None  # the token that ends a text

    def encode(self, texts: list[str]) -> list[ArrayLike]: ...

    def decode(self, tokens: list[int]) -> str: ...


class Bytes:
    """Makes each UTF-8 byte a token."""

    def __init__(self) -> None:
        self.identity = "bytes"
        self.definition: str | None = None
        self.end: int | None = None
        self.vocab_size = 256
        self.separator = [ord("\n")]

    def encode(self, texts: list[str]) -> list[ArrayLike]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


def _read_definition(name: str) -> str:
    local = Path(name).expanduser()
    if (path := local if local.is_file() else hf_files.fetch(name, TOKENIZER_FILE)) is None:
        raise FileNotFoundError(f"it has no {TOKENIZER_FILE}.")
    return path.read_text("utf-8-sig")


class HuggingFace:
    """A `tokenizers` tokenizer, from a tokenizer.json, a folder or a model's name."""

    def __init__(self, name: str) -> None:
        try:
            import tokenizers
        except ImportError:
            raise ShoalError(
                f"data.tokenizer={name} needs the tokenizers package.\n"
                "Run pip install tokenizers, or try data.tokenizer=bytes."
            ) from None
        try:
            definition = _read_definition(name)
            tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises plain Exceptions
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise ShoalError(
                f"Cannot load data.tokenizer={name}: {reason}\nName a {TOKENIZER_FILE}, a folder "
                "or a Hugging Face model that has one, or try data.tokenizer=bytes."
            ) from error
        self._options: dict[str, Any] = {"add_special_tokens": False}
        if hasattr(tokenizer, "compile"):  # from version 1.0
            tokenizer = tokenizer.compile()
            self._options |= {"padding": None, "truncation": None}
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self.identity = hashlib.sha256(definition.encode()).hexdigest()
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1
        eos_ids = [n for mark in _EOS_TOKENS if (n := tokenizer.token_to_id(mark)) is not None]
        self.definition: str | None = definition
        self.end: int | None = eos_ids[0] if eos_ids else None
        self.separator = eos_ids[:1] or list(tokenizer.encode("\n", **self._options).ids)

    def encode(self, texts: list[str]) -> list[ArrayLike]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(texts, **self._options)]

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))


def load_tokenizer(name: str | None) -> Tokenizer:
    return Bytes() if name in (None, "bytes") else HuggingFace(str(name))
