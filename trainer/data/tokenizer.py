"""Tokenizers: UTF-8 bytes, or one that transformers' `AutoTokenizer` opens."""

import hashlib
import json
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.models.huggingface import files as hub
from shoal.strategies.errors import ShoalError

TOKENIZER_FILE, GENERATION_FILE = "tokenizer.json", "generation_config.json"
# Where no file states the end token, it is the first of these that the vocabulary has.
EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]", "[EOS]")


class Tokenizer(Protocol):
    """What the token cache and `shoal generate` need of a tokenizer."""

    vocab_size: int
    begin: list[int]  # goes before each document
    separator: list[int]  # goes between documents
    ends: set[int]  # the tokens that end a generated text

    @property
    def library(self) -> Any:
        """The tokenizer of transformers, which renders chat templates."""

    @property
    def files(self) -> dict[str, str | None]:
        """The texts that define it, by name."""

    def encode(self, texts: list[str]) -> list[Any]: ...

    def decode(self, tokens: list[int], with_special: bool = False) -> str: ...


class Prompt(NamedTuple):
    """What a language model is to continue."""

    tokens: list[int]
    tokenizer: Tokenizer
    ends: set[int]
    is_cut: bool = False  # short, as the source of an encoder may be


def identity_of(tokenizer: Tokenizer) -> str:
    """Changes whenever the tokens would."""
    return hashlib.sha256(json.dumps(tokenizer.files, sort_keys=True).encode()).hexdigest()


def _transformers(needed_by: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ShoalError(
            f"{needed_by} needs transformers.\nRun pip install 'transformers>=5'."
        ) from None
    return transformers


class Bytes:
    """Makes each UTF-8 byte a token."""

    def __init__(self) -> None:
        self.files: dict[str, str | None] = {TOKENIZER_FILE: None}
        self.begin: list[int] = []
        self.ends: set[int] = set()
        self.vocab_size = 256
        self.separator = [ord("\n")]

    @cached_property
    def library(self) -> Any:
        wrap = _transformers("This data").PreTrainedTokenizerFast
        import tokenizers

        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(self.vocab_size)}
        model = tokenizers.models.BPE(vocabulary, [], byte_fallback=True)
        return wrap(tokenizer_object=tokenizers.Tokenizer(model))

    def encode(self, texts: list[str]) -> list[Any]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: list[int], with_special: bool = False) -> str:
        return bytes(tokens).decode(errors="replace")


def _open(name: str) -> tuple[Any, dict[str, str]]:
    """Returns the tokenizer, and the model's settings for generating if it has any."""
    transformers = _transformers(f"data.tokenizer={name}")
    where, revision = hub.split_revision(name)
    options = {"revision": revision, "trust_remote_code": False}
    if (file := Path(where)).is_file():
        if file.name != TOKENIZER_FILE:
            return transformers.PreTrainedTokenizerFast(tokenizer_file=where), {}
        # A config.json beside it may be that of a model with another tokenizer.
        name = where = str(file.parent)
        options["config"] = transformers.PreTrainedConfig(tokenizer_class="TokenizersBackend")
    tokenizer = transformers.AutoTokenizer.from_pretrained(where, **options)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FileNotFoundError(f"it has no {TOKENIZER_FILE}.")
    return tokenizer, hub.read_texts(name, [GENERATION_FILE])


class HuggingFace:
    """A tokenizer of transformers, from a tokenizer.json, a folder or a model's name."""

    def __init__(self, name: str) -> None:
        try:
            self.library, self._generation = _open(name)
            stops = json.loads(self._generation.get(GENERATION_FILE, "{}")).get("eos_token_id")
        except ShoalError:
            raise
        except Exception as error:  # the library raises plain Exceptions
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise ShoalError(
                f"Cannot load data.tokenizer={name}: {reason}\nName a {TOKENIZER_FILE}, a folder "
                "or a Hugging Face model that has one, or try data.tokenizer=bytes."
            ) from error
        vocabulary = self.library.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        end = [vocabulary[t] for t in (self.library.eos_token, *EOS_TOKENS) if t in vocabulary][:1]
        if end and self.library.eos_token is None:  # for a template
            self.library.eos_token = self.library.convert_ids_to_tokens(end[0])
        self.separator = end or self.encode(["\n"])[0]
        self.ends = {*end, *(stops if isinstance(stops, list) else [stops])} - {None}
        word = max(vocabulary, key=lambda token: (token.isalnum(), -vocabulary[token]))
        ids, [plain] = self.library(word).input_ids, self.encode([word])
        self.begin = ids[: ids.index(plain[0])] if plain else []
        if self.begin and self.library.bos_token is None:
            self.library.bos_token = self.library.convert_ids_to_tokens(self.begin[0])

    @cached_property
    def files(self) -> dict[str, str | None]:
        with tempfile.TemporaryDirectory() as folder:
            # Several named templates would go into a folder of their own.
            has_several = isinstance(self.library.chat_template, dict)
            self.library.save_pretrained(folder, save_jinja_files=not has_several)
            saved = (Path(folder, name) for name in hub.TOKENIZER_FILES)
            texts = {file.name: file.read_text("utf-8") for file in saved if file.exists()}
        return {**texts, **self._generation}

    def encode(self, texts: list[str]) -> list[Any]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self.library(texts, **options).input_ids)

    def decode(self, tokens: list[int], with_special: bool = False) -> str:
        options = {"skip_special_tokens": not with_special, "clean_up_tokenization_spaces": False}
        return str(self.library.decode(tokens, **options))


def load_tokenizer(name: str | None) -> Tokenizer:
    return Bytes() if name in (None, "bytes") else HuggingFace(str(name))
