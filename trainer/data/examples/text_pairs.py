"""`data=text_pairs`: a source and its target, and for embeddings perhaps a hard negative."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shoal.strategies.data.batches import IGNORED
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.data import cache, splits
from shoal.trainer.data.chat.messages import is_off
from shoal.trainer.data.examples.fields import Wanted, read_fields, text_in
from shoal.trainer.data.examples.samples import (
    Examples,
    as_input,
    check_path,
    encode,
    padded,
    padding_token,
    tell_of_cuts,
)
from shoal.trainer.data.examples.store import Example, Form, Record, open_parts
from shoal.trainer.data.files import Paths
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Prompt, Tokenizer, load_tokenizer

_ALSO = {
    "source": ["anchor", "query", "question", "input", "text"],
    "target": ["positive", "answer", "output", "summary"],
}


def _names(field: str) -> list[str]:
    return [field, *_ALSO.get(field, ())]


def _read(needed: Wanted, optional: Wanted, path: Path, reading: Reading) -> Iterator[Record]:
    """Where there may be negatives, the pairs are matches, and a label may say that one is not."""
    has_objected, label = False, {"label": ["label", "score"]} if optional else {}
    for where, record in read_fields(needed, {**optional, **label}, path, reading):
        if is_off(record.get("label")) and not has_objected:
            cause, has_objected = f"{where} is marked as a pair that does not match.", True
            reading.object_to(cause, "Remove such records, or that field.", "it counts as a match")
        yield where, record


def _encode(
    tokenizer: Tokenizer, seq_len: int, prefix: str, records: list[Record]
) -> list[Example | None]:
    sources, targets, negatives = (
        [text_in(record.get(f"{name}_field"), where) for where, record in records]
        for name in ("source", "target", "negative")
    )
    coded = [encode(tokenizer, seq_len, text=[prefix + source for source in sources])]
    coded += [encode(tokenizer, seq_len, text_target=texts) for texts in (targets, negatives)]
    return [
        Example([a.ids, b.ids, c.ids if negative else []], source, any(cuts))
        if source and target and a.ids and b.ids
        else None
        for source, target, negative, *own in zip(sources, targets, negatives, *coded, strict=True)
        for (a, b, c), cuts in [zip(*own, strict=True)]
    ]


class TextPairs(Examples):
    """`labels` and `negatives` are padded with -100. A record with no negative has its target."""

    kind, noun = "text_pairs", "pair"

    def shown(self, *texts: str) -> str:
        named = zip(("source", "target", "negative"), texts, strict=True)
        return "\n".join(f"{name}: {text}" for name, text in named if text)

    def sample_lengths(self) -> NDArray[np.int64]:
        """Each column is padded by itself, so samples are sorted by the longest, coarsely, and then
        by the next."""
        lengths = self.column_lengths()
        second, first = lengths[:, lengths.std(0).argsort()[-2:]].T
        return (4 * np.log2(first + 1)).astype(np.int64) * (self.max_len + 1) + second

    def collate_fn(self, samples: list[Any]) -> dict[str, Tensor]:
        sources, targets, negatives = zip(*samples, strict=True)
        batch = self.inputs(sources) | {"labels": padded(targets, IGNORED, self.max_len)}
        if self._store.has_column[2]:
            others = [
                own if len(own) else target for target, own in zip(targets, negatives, strict=True)
            ]
            batch["negatives"] = padded(others, IGNORED, self.max_len)
        return batch


def source_as_prompt(
    text: str, tokenizer: str | Tokenizer | None, seq_len: int, prefix: str
) -> Prompt:
    coder = load_tokenizer(tokenizer) if isinstance(tokenizer, str | None) else tokenizer
    [(own, is_cut)] = encode(coder, seq_len, text=[prefix + text])
    return Prompt(own.ids or [padding_token(coder)], coder, coder.ends, is_cut)


def sources_to_predict(
    path: Paths,
    tokenizer: str | None,
    seq_len: int,
    source_field: str,
    prefix: str,
    generates: bool,
    encoding: str | None = None,
    strict: bool = True,
) -> Iterator[tuple[str, Any]]:
    reading, coder = Reading(encoding, strict), load_tokenizer(tokenizer)
    read = partial(read_fields, {"source_field": _names(source_field)}, {})
    cut_short = 0
    for where, record in cache.read_each(
        splits.all_files(path, reading), reading, read, doing=None
    ):
        text = text_in(record["source_field"], where)
        prompt = source_as_prompt(text, coder, seq_len, prefix)
        cut_short += prompt.is_cut and not generates  # an answer's row says so
        yield text, prompt if generates else as_input(prompt.tokens)
    tell_of_cuts(cut_short, seq_len)


@with_attributes(
    asset_arguments={"tokenizer": TOKENIZER_FILE},
    for_predicting=sources_to_predict,
    for_generating=source_as_prompt,
)
def load_text_pairs(
    path: Paths | None = None,
    val_path: Paths | None = None,
    tokenizer: str | None = "bytes",
    seq_len: Count = 512,
    source_field: str = "source",
    target_field: str = "target",
    negative_field: str | None = None,
    prefix: str = "",
    encoding: str | None = None,
    cache_dir: str | None = None,
    val_fraction: float = 0.1,
    strict: bool = True,
    is_scored: bool = False,
) -> tuple[TextPairs, TextPairs]:
    """Returns the training and validation pairs. `prefix` goes before each source."""
    path, reading = (
        check_path(path, "text_pairs", "a source and a target"),
        Reading(encoding, strict),
    )
    padding_token(coder := load_tokenizer(tokenizer))
    needed = {"source_field": _names(source_field), "target_field": _names(target_field)}
    optional = {"negative_field": [negative_field]} if negative_field else {}
    needed |= optional if negative_field != "negative" else {}
    settings = [needed, optional, seq_len, prefix]
    encoder = partial(_encode, coder, seq_len, prefix)
    form = Form(
        partial(_read, needed, optional), encoder, coder, settings, "without a source or a target"
    )
    train, val = open_parts(form, reading, path, val_path, val_fraction, cache_dir, is_scored)
    return TextPairs(train, form, seq_len), TextPairs(val, form, seq_len)


vars(load_text_pairs)["for_scoring"] = load_text_pairs
