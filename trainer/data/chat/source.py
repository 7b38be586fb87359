"""The `_target_` of `data=chat`, and its forms for scoring, predicting and generating."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shoal.strategies.errors import ShoalError
from shoal.strategies.step.seeds import derive_seed
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.config.values import as_text
from shoal.trainer.data.chat.formats import read_conversations
from shoal.trainer.data.chat.samples import Conversations
from shoal.trainer.data.chat.store import Store
from shoal.trainer.data.chat.template import TEMPLATE_FILE, ChatTemplate
from shoal.trainer.data.files import Paths, cache_folder
from shoal.trainer.data.sampler import permute
from shoal.trainer.data.splits import files_to_score, training_and_validation_files
from shoal.trainer.data.streams import check_encoding
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Prompt

_MAX_HELD_OUT = 1000  # conversations
_ASSET_ARGUMENTS = {"tokenizer": TOKENIZER_FILE, "template": TEMPLATE_FILE}


def _store(
    files: Sequence[Path], chat: ChatTemplate, seq_len: int, encoding: str | None, cache: str | None
) -> Store:
    store = Store(files, chat, seq_len, check_encoding(encoding), cache_folder(cache))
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
) -> tuple[Conversations, Conversations]:
    """Loads all the conversations for `shoal eval`, as both the training and the validation set."""
    files, chat = files_to_score(path, "data.path"), ChatTemplate(tokenizer, template)
    store = _store(files, chat, seq_len, encoding, cache_dir)
    every = Conversations(store, np.arange(store.counts.kept), chat, seq_len, pack)
    return every, every


def chat_to_predict(
    path: Paths, tokenizer: str | None, template: str | None, encoding: str | None = None
) -> Iterator[tuple[str, Prompt]]:
    """Yields each conversation's last question, and its prompt. An answer to it is dropped."""
    chat = ChatTemplate(tokenizer, template)
    ends = chat.ends()
    for file in files_to_score(path, "data.path"):
        for where, (messages, _, tools) in read_conversations(
            file, check_encoding(encoding), lambda _: None
        ):
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            if not messages:
                raise ShoalError(f"{where} has no question.\nMend or remove that record.")
            yield (
                messages[-1]["content"],
                Prompt(chat.prompt(messages, tools), chat.tokenizer, ends),
            )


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
) -> tuple[Conversations, Conversations]:
    """Returns the training and validation samples. Without `val_path`, some are held out."""
    if path is None:
        raise ShoalError("data=chat needs data.path.\nTry data.path=FILE, with conversations.")
    files, val_files = training_and_validation_files(path, val_path)
    chat = ChatTemplate(tokenizer, template)
    store = val_store = _store(files, chat, seq_len, encoding, cache_dir)
    count = store.counts.kept
    if val_files:
        val_store = _store(val_files, chat, seq_len, encoding, cache_dir)
        train, val = np.arange(count), np.arange(val_store.counts.kept)
    else:
        held = min(count - 1, _MAX_HELD_OUT, max(1, round(count * val_fraction))) * bool(
            val_fraction
        )
        val = np.sort(
            np.array(permute(range(held), count, derive_seed(seed, "hold out")), np.int64)
        )
        train = np.setdiff1d(np.arange(count), val)
    return (
        Conversations(store, train, chat, seq_len, pack),
        Conversations(val_store, val, chat, seq_len, pack),
    )
