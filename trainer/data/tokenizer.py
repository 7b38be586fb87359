"""Tokenizers: UTF-8 bytes, or one from Hugging Face."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.models import hf_files
from shoal.strategies.errors import ShoalError

TOKENIZER_FILE = "tokenizer.json"
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json", "generation_config.json")
# Where no file states the end token, it is the first of these that the vocabulary has.
_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", "[EOS]")


class Tokenizer(Protocol):
    """What the token cache and `shoal generate` need of a tokenizer."""

    identity: str  # changes whenever the tokens would
    files: dict[str, str | None]  # the texts that define it, by name
    vocab_size: int
    begin: list[int]  # goes before each document
    separator: list[int]  # goes between documents
    ends: set[int]  # the tokens that end a generated text
    special_tokens: dict[str, str]  # such as eos_token, for a chat template
    special_ids: set[int]

    def encode(self, texts: list[str]) -> list[ArrayLike]: ...

    def encode_with_offsets(self, text: str) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the tokens, and two rows: where in the text each starts, and where it ends."""

    def decode(self, tokens: list[int], with_special: bool = False) -> str: ...


class Prompt(NamedTuple):
    """What a language model is to continue."""

    tokens: list[int]
    tokenizer: Tokenizer
    ends: set[int]


class Bytes:
    """Makes each UTF-8 byte a token."""

    def __init__(self) -> None:
        self.identity = "bytes"
        self.files: dict[str, str | None] = {TOKENIZER_FILE: None}
        self.begin: list[int] = []
        self.ends: set[int] = set()
        self.special_tokens: dict[str, str] = {}
        self.special_ids: set[int] = set()
        self.vocab_size = 256
        self.separator = [ord("\n")]

    def encode(self, texts: list[str]) -> list[ArrayLike]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_with_offsets(self, text: str) -> tuple[NDArray[Any], NDArray[Any]]:
        tokens = np.frombuffer(text.encode(), np.uint8).astype(np.int64)
        ends = np.cumsum(tokens >> 6 != 2)  # UTF-8's later bytes of a character begin with 10
        return tokens, np.stack([ends - 1, ends])

    def decode(self, tokens: list[int], with_special: bool = False) -> str:
        return bytes(tokens).decode(errors="replace")


def _read_files(name: str) -> dict[str, str]:
    """The texts of the tokenizer's file, and of those beside it that name its special tokens."""
    local = Path(name).expanduser()
    if (path := local if local.is_file() else hf_files.fetch(name, TOKENIZER_FILE)) is None:
        raise FileNotFoundError(f"it has no {TOKENIZER_FILE}.")
    beside = _SETTINGS_FILES if path.name == TOKENIZER_FILE else ()
    texts = hf_files.read_texts(str(path.parent) if local.is_file() else name, beside)
    return texts | {TOKENIZER_FILE: path.read_text("utf-8-sig")}


def _stated_tokens(settings: dict[str, Any]) -> dict[str, str]:
    stated = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    return {k: v for k, v in stated.items() if k.endswith("_token") and isinstance(v, str)}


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
            files = _read_files(name)
            settings: dict[str, Any] = {}
            for file in _SETTINGS_FILES:
                settings |= json.loads(files.get(file, "{}"))
            definition = files[TOKENIZER_FILE]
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
        self.files: dict[str, str | None] = dict(files)
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1
        usual = self._ids_of(_EOS_TOKENS)[:1]
        stated = _stated_tokens(settings)
        end = self._ids_of([stated.get("eos_token")]) or usual
        self.separator = end or list(tokenizer.encode("\n", **self._options).ids)
        self.begin = self._added_before()
        found = {"bos_token": self.begin[:1], "eos_token": end}
        self.special_tokens = {
            k: tokenizer.id_to_token(n) for k, v in found.items() for n in v
        } | stated
        added = json.loads(definition).get("added_tokens") or ()
        self.special_ids = {*end, *(token["id"] for token in added if token.get("special"))}
        stops = settings.get("eos_token_id")
        self.ends = {*end, *(stops if isinstance(stops, list) else [stops])} - {None}
        special = f"{self.begin}{end}" if self.begin or end != usual else ""
        self.identity = hashlib.sha256((definition + special).encode()).hexdigest()

    def _ids_of(self, tokens: Iterable[str | None]) -> list[int]:
        return [n for t in tokens if t and (n := self._tokenizer.token_to_id(t)) is not None]

    def _added_before(self) -> list[int]:
        """The special tokens that the tokenizer itself puts before a text."""
        vocabulary = self._tokenizer.get_vocab()
        text = max(vocabulary, key=lambda token: (token.isalnum(), -vocabulary[token]))
        options = self._options | {"add_special_tokens": True}
        ids, plain = (list(self._tokenizer.encode(text, **o).ids) for o in (options, self._options))
        return ids[: ids.index(plain[0])] if plain else []

    def encode(self, texts: list[str]) -> list[ArrayLike]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(texts, **self._options)]

    def encode_with_offsets(self, text: str) -> tuple[NDArray[Any], NDArray[Any]]:
        encoding = self._tokenizer.encode(text, **self._options)
        return np.array(encoding.ids, np.int64), np.reshape(encoding.offsets, (-1, 2)).T

    def decode(self, tokens: list[int], with_special: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not with_special))


def load_tokenizer(name: str | None) -> Tokenizer:
    return Bytes() if name in (None, "bytes") else HuggingFace(str(name))
