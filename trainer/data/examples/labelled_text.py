"""`data=labelled_text`: a text, or a pair of texts, and its label."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.data import cache, splits
from shoal.trainer.data.examples import labels
from shoal.trainer.data.examples.fields import read_fields, text_in
from shoal.trainer.data.examples.labels import LabelType
from shoal.trainer.data.examples.samples import (
    Examples,
    as_input,
    check_path,
    encode,
    padded,
    padding_token,
    tell_of_cuts,
)
from shoal.trainer.data.examples.store import Example, Form, Part, Record, open_parts
from shoal.trainer.data.files import Paths
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Tokenizer, load_tokenizer

_DESCRIPTIONS = {"class": "one class", "classes": "any number of classes", "number": "a number"}


def _wanted(field: str, pair_field: str | None) -> dict[str, list[str]]:
    names = {"field": [field, *["sentence"] * (field == "text")]}
    return names | ({"pair_field": [pair_field]} if pair_field else {})


def _encode(tokenizer: Tokenizer, seq_len: int, records: list[Record]) -> list[Example | None]:
    """The second column tells a pair's two texts apart, for a model that takes that."""
    keys = [key for key in ("field", "pair_field") if key in records[0][1]]
    texts = [[text_in(record[key], where) for where, record in records] for key in keys]
    coded = encode(tokenizer, seq_len, **dict(zip(("text", "text_pair"), texts, strict=False)))
    has_types = len(keys) > 1 and "token_type_ids" in tokenizer.library.model_input_names
    return [
        Example(
            [own.ids or [padding_token(tokenizer)], own.type_ids * has_types],
            "\n".join(parts),
            is_cut,
            labels.label_in(record.get("label_field"), where),
        )
        if any(parts) or "label_field" not in record
        else None
        for (where, record), (own, is_cut), *parts in zip(records, coded, *texts, strict=True)
    ]


class LabelledTexts(Examples):
    kind, noun = "labelled_text", "text"

    def __init__(
        self, part: Part, form: Form, seq_len: int, label_type: LabelType, classes: list[str]
    ) -> None:
        self.label_type, self.classes, self.num_classes = (
            label_type,
            classes or None,
            len(classes) or 1,
        )
        self._targets = labels.targets_of(part.store.summary.labels, label_type, classes)
        rows = [row for row in part.rows if self._targets[row] is not None]
        super().__init__(Part(part.store, np.array(rows, np.int64)), form, seq_len)
        told = f"A label is {_DESCRIPTIONS[label_type]} (data.label_type={label_type})."
        if label_type == "class" and labels.has_separators(classes):
            told += " If some are lists of classes, try data.label_type=classes."
        unlabelled = self._targets.count(None)
        self._notices.append(told + f" Left out, with none: {unlabelled:,}." * bool(unlabelled))

    def shown(self, *texts: str) -> str:
        return f"{texts[0]}\nlabel: {self._store.summary.labels[self._rows[0]]!s:.300}"

    def model_arguments(self) -> dict[str, Any]:
        return {"label_type": self.label_type, "padding_token": self._padding}

    def __getitem__(self, index: int) -> Any:
        return *super().__getitem__(index), self._targets[self._rows[index]]

    def collate_fn(self, samples: list[Any]) -> tuple[dict[str, Tensor], Tensor]:
        tokens, types, targets = zip(*samples, strict=True)
        inputs = self.inputs(tokens)
        inputs |= {"token_type_ids": padded(types, 0, self.max_len)} if len(types[0]) else {}
        return inputs, torch.from_numpy(labels.as_array(targets, self.label_type, self.num_classes))


def texts_to_predict(
    path: Paths,
    tokenizer: str | None,
    seq_len: int,
    field: str,
    pair_field: str | None,
    encoding: str | None = None,
    strict: bool = True,
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    reading, coder = Reading(encoding, strict), load_tokenizer(tokenizer)
    read = partial(read_fields, _wanted(field, pair_field), {})
    cut_short = 0
    for record in cache.read_each(splits.all_files(path, reading), reading, read, doing=None):
        for example in filter(None, _encode(coder, seq_len, [record])):
            tokens, types = example.columns
            cut_short += example.is_cut
            yield (
                example.subject,
                as_input(tokens) | ({"token_type_ids": torch.tensor(types)} if types else {}),
            )
    tell_of_cuts(cut_short, seq_len)


@with_attributes(asset_arguments={"tokenizer": TOKENIZER_FILE}, for_predicting=texts_to_predict)
def load_labelled_text(
    path: Paths | None = None,
    val_path: Paths | None = None,
    tokenizer: str | None = "bytes",
    seq_len: Count = 512,
    field: str = "text",
    pair_field: str | None = None,
    label_field: str = "label",
    label_type: LabelType | None = None,
    encoding: str | None = None,
    cache_dir: str | None = None,
    val_fraction: float = 0.1,
    strict: bool = True,
    classes: list[str] | None = None,
    is_scored: bool = False,
) -> tuple[LabelledTexts, LabelledTexts]:
    """Returns the training and validation texts. `classes` fixes the classes and their order."""
    path, reading = (
        check_path(path, "labelled_text", "a text and a label"),
        Reading(encoding, strict),
    )
    if label_field in (field, pair_field):
        raise ShoalError(f"{label_field} is both a text and the label.\nCheck data.label_field.")
    padding_token(coder := load_tokenizer(tokenizer))
    wanted = _wanted(field, pair_field)
    wanted["label_field"] = [label_field, *["labels"] * (label_field == "label")]
    read = partial(read_fields, wanted, {}, lists=["label_field"])
    form = Form(read, partial(_encode, coder, seq_len), coder, [wanted, seq_len], "without a text")
    train, val = open_parts(form, reading, path, val_path, val_fraction, cache_dir, is_scored)
    every = [x for store in dict.fromkeys([train.store, val.store]) for x in store.summary.labels]
    kind = label_type or labels.type_of(every)
    names = [] if kind == "number" else classes or labels.classes_in(every, kind, reading)
    return LabelledTexts(train, form, seq_len, kind, names), LabelledTexts(
        val, form, seq_len, kind, names
    )


vars(load_labelled_text)["for_scoring"] = load_labelled_text
