"""Finds the cache entries that version 1 of the token and chat caches had for the same source.

A run that was stored with one goes on with exactly its tokens. No new run takes one, since the
readers of that version misread some files.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.trainer.data import cache
from shoal.trainer.data.tokenizer import EOS_TOKENS, TOKENIZER_FILE, Tokenizer

_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json", "generation_config.json")
_READ_AS_IN_0_1 = re.compile(r".*\.(txt|md|jsonl)(\.gz)?|[^.]*")


def _describe(tokenizer: Tokenizer, name: str | None) -> tuple[str, dict[str, str]]:
    """The tokenizer's identity and special tokens, from a checkpoint's copy of its files."""
    if not (file := Path(str(name))).is_file():
        return str(name or "bytes"), {}
    settings: dict[str, Any] = {}
    for beside in map(file.with_name, _SETTINGS if file.name == TOKENIZER_FILE else ()):
        settings |= json.loads(beside.read_bytes()) if beside.exists() else {}
    named = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    stated = {k: v for k, v in named.items() if k.endswith("_token") and isinstance(v, str)}
    ids = tokenizer.library.get_vocab()
    usual = [ids[token] for token in EOS_TOKENS if token in ids][:1]
    end = [ids[stated["eos_token"]]] if stated.get("eos_token") in ids else usual
    definition = file.read_text("utf-8-sig")
    definition += f"{tokenizer.begin}{end}" if tokenizer.begin or end != usual else ""
    found = {"bos_token": tokenizer.begin[:1], "eos_token": end}
    tokens = {k: tokenizer.library.convert_ids_to_tokens(v[0]) for k, v in found.items() if v}
    return hashlib.sha256(definition.encode()).hexdigest(), tokens | stated


def text_key(
    tokenizer: Tokenizer, name: str | None, files: Sequence[Path] | str, field: str, encoding: Any
) -> list[Any]:
    source: Any = files
    if not isinstance(files, str):
        source = [cache.stamps_of(files), field, encoding]
        if encoding or not all(_READ_AS_IN_0_1.fullmatch(file.name) for file in files):
            source.append("second reader")
    return [1, _describe(tokenizer, name)[0], source]


def chat_key(
    tokenizer: Tokenizer, name: str | None, files: Sequence[Path], *settings: Any
) -> list[Any]:
    """`settings` are the template, `seq_len` and the encoding."""
    return [*_describe(tokenizer, name), *settings, cache.stamps_of(files)]
