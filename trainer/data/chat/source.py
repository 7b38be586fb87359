"""The `_target_` of `data=chat`, and its forms for scoring, predicting and generating."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shoal.strategies.errors import ShoalError
from shoal.strategies.seeds import derive_seed
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.config.values import as_text
from shoal.trainer.data import cache, holdout, splits
from shoal.trainer.data.chat.formats import read_conversations
from shoal.trainer.data.chat.messages import text_of
from shoal.trainer.data.chat.samples import Conversations
from shoal.trainer.data.chat.store import Store
from shoal.trainer.data.chat.template import TEMPLATE_FILE, ChatTemplate
from shoal.trainer.data.files import Paths, cache_folder
from shoal.trainer.data.holdout import HoldOutBy
from shoal.trainer.data.mixture import Weights, mixed
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.sampler import permute
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Prompt

_MAX_HELD_OUT = 1000  # conversations
_ASSET_ARGUMENTS = {"tokenizer": TOKENIZER_FILE, "template": TEMPLATE_FILE}


def _store(
    files: Sequence[Path],
    chat: ChatTemplate,
    seq_len: int,
    reading: Reading,
    cache_dir: str | None,
) -> Store:
    store = Store(files, chat, seq_len, reading, cache_folder(cache_dir))
    if not store.counts.kept:
        raise ShoalError(
            f"No conversation in {as_text(files[0])} has an answer within data.seq_len={seq_len} "
            f"tokens.\nGive them the assistant's turns, or try data.seq_len={4 * seq_len}."
        )
    return store


@with_attributes(asset_arguments=_ASSET_ARGUMENTS)
def chat_to_score(
    path: Paths,
    tokenizer: str | None = "bytes",
    template: str | None = None,
    seq_len: Count = 1024,
    pack: bool = False,
    encoding: str | None = None,
    cache_dir: str | None = None,
    val_path: Paths | None = None,
    strict: bool = True,
) -> tuple[Conversations, Conversations]:
    """Loads all the conversations for `shoal eval`, as both the training and the validation set."""
    reading, chat = Reading(encoding, strict), ChatTemplate(tokenizer, template)
    files = (splits.validation_files if val_path else splits.all_files)(path, reading)
    store = _store(files, chat, seq_len, reading, cache_dir)
    every = Conversations(store, np.arange(store.counts.kept), chat, seq_len, pack)
    return every, every


def chat_to_predict(
    path: Paths,
    tokenizer: str | None,
    template: str | None,
    encoding: str | None = None,
    strict: bool = True,
) -> Iterator[tuple[str, Prompt]]:
    """Yields each conversation's last question, and its prompt. An answer to it is dropped."""
    reading, chat = Reading(encoding, strict), ChatTemplate(tokenizer, template)
    files, ends = splits.all_files(path, reading), chat.ends()
    read = partial(read_conversations, checks_answers=False)
    for where, (messages, _, options) in cache.read_each(files, reading, read, doing=None):
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise ShoalError(f"{where} has no question.\nMend or remove that record.")
        prompt = Prompt(chat.prompt(messages, options), chat.tokenizer, ends)
        yield text_of(messages[-1]["content"]), prompt


@with_attributes(
    asset_arguments=_ASSET_ARGUMENTS,
    for_scoring=chat_to_score,
    for_predicting=chat_to_predict,
    is_chat=True,
)
def load_chat(
    path: Paths | None = None,
    val_path: Paths | None = None,
    tokenizer: str | None = "bytes",
    template: str | None = None,
    seq_len: Count = 1024,
    pack: bool = False,
    encoding: str | None = None,
    cache_dir: str | None = None,
    val_fraction: float = 0.1,
    seed: int = 0,
    hold_out_by: HoldOutBy = "content",
    strict: bool = True,
    weights: Weights | None = None,
) -> tuple[Any, Any]:
    """Returns the training and validation samples. Without `val_path`, some are held out."""
    if path is None:
        raise ShoalError("data=chat needs data.path.\nTry data.path=FILE, with conversations.")
    if weights is not None:
        rest = (
            tokenizer,
            template,
            seq_len,
            pack,
            encoding,
            cache_dir,
            val_fraction,
            seed,
            hold_out_by,
            strict,
        )
        return mixed(lambda own, val: load_chat(own, val, *rest), path, val_path, weights)
    reading = Reading(encoding, strict, is_older=hold_out_by == "position" and not strict)
    files, val_files = splits.training_and_validation_files(path, val_path, reading)
    chat = ChatTemplate(tokenizer, template)
    store = val_store = _store(files, chat, seq_len, reading, cache_dir)
    is_held = np.zeros(count := store.counts.kept, bool)
    if val_files:
        val_store = _store(val_files, chat, seq_len, reading, cache_dir)
    elif hold_out_by == "content":
        is_held = holdout.held_out(store.hashes(), val_fraction, _MAX_HELD_OUT)
    elif val_fraction:
        held = min(count - 1, _MAX_HELD_OUT, max(1, round(count * val_fraction)))
        is_held[permute(range(held), count, derive_seed(seed, "hold out"))] = True
    val = np.arange(val_store.counts.kept) if val_files else np.flatnonzero(is_held)
    return (
        Conversations(store, np.flatnonzero(~is_held), chat, seq_len, pack),
        Conversations(val_store, val, chat, seq_len, pack),
    )
