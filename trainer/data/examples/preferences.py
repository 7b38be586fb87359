"""`data=preferences`: a prompt, the answer that was chosen, and the one that was rejected."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.errors import ShoalError
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.data import cache, holdout, splits
from shoal.trainer.data.chat.messages import text_of
from shoal.trainer.data.chat.samples import bucket_of
from shoal.trainer.data.chat.template import TEMPLATE_FILE, ChatTemplate
from shoal.trainer.data.examples import pairs_of_answers as pairs
from shoal.trainer.data.examples.fields import read_fields
from shoal.trainer.data.examples.samples import (
    Examples,
    as_input,
    check_path,
    padded,
    padding_token,
    tell_of_cuts,
)
from shoal.trainer.data.examples.store import Form, Part, open_parts
from shoal.trainer.data.files import Paths
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Prompt, load_tokenizer

FORM_FILE = "preferences.json"  # a checkpoint's note of whether they were conversations


def _shared_row(prompt: NDArray[np.int64], *answers: NDArray[np.int64]) -> NDArray[np.int64]:
    """The tokens, positions, parts and targets of one row that has both answers.

    Each answer's part starts with the prompt's last token, which predicts the answer's first.
    """
    start = max(0, len(prompt) - 1)
    parts = [[prompt[:start], np.arange(start), np.zeros(start, int), np.full(start, IGNORED)]]
    for part, answer in enumerate(answers, 1):
        size = len(own := np.append(prompt[start:], answer)) - 1
        parts.append([own[:-1], start + np.arange(size), np.full(size, part), own[1:]])
    return np.concatenate(parts, axis=1)


class Preferences(Examples):
    """A batch has each pair in two rows, and also as one `shared` row. That lacks the answers' last
    tokens, which predict nothing, and `shared_whole` has them.

    `reference` has the reference model's log-probabilities of the answers, where a task needs them.
    A batch has their bits as integers, or Lightning would round them to the run's precision.
    """

    kind, noun, num_classes, label_type = "preferences", "pair", 1, "number"

    def __init__(self, part: Part, form: Form, seq_len: int, files: dict[str, str | None]) -> None:
        super().__init__(part, form, seq_len)
        self._files, self.reference = files, np.full((len(self), 2), np.nan)

    def shown(self, *texts: str) -> str:
        return "{}\nchosen: [[{}]]\nrejected: [[{}]]".format(*texts)

    def model_arguments(self) -> dict[str, Any]:
        return {"label_type": self.label_type, "padding_token": self._padding}

    def longest_row(self) -> int:
        """Of the shared rows of the whole store, with its padding."""
        return bucket_of(int(self._store.lengths.sum(1).max()) + 1)

    def key_of(self, index: int) -> str:
        """It is the same for a pair with the same tokens in other data."""
        columns = super().__getitem__(index)
        return f"{holdout.hash_of(json.dumps([own.tolist() for own in columns]).encode()):x}"

    def __getitem__(self, index: int) -> Any:
        return *super().__getitem__(index), self.reference[index]

    def collate_fn(self, samples: list[Any]) -> dict[str, Tensor]:
        whole = [(sample[0], own) for sample in samples for own in sample[1:3]]
        targets = [np.append(np.full(len(prompt), IGNORED), own)[1:] for prompt, own in whole]
        batch = self.inputs([np.concatenate(parts) for parts in whole])
        batch["targets"] = padded(
            [np.append(own, IGNORED) for own in targets], IGNORED, self.max_len
        )
        rows, padding = [_shared_row(*sample[:3]) for sample in samples], [[0], [0], [3], [IGNORED]]
        to_end = [_shared_row(s[0], *(np.append(own, 0) for own in s[1:3])) for s in samples]
        return {key: tensor.unflatten(0, (-1, 2)) for key, tensor in batch.items()} | {
            "shared": padded(rows, padding, 2 * self.max_len),
            "shared_whole": padded(to_end, padding, 2 * self.max_len),
            "reference": torch.from_numpy(
                np.stack([sample[3] for sample in samples]).view(np.int64)
            ),
        }


def preferences_to_predict(
    path: Paths,
    tokenizer: str | None,
    template: str | None,
    seq_len: int,
    chat: bool | None,
    generates: bool,
    was_chat: bool,
    encoding: str | None = None,
    strict: bool = True,
) -> Iterator[tuple[str, Any]]:
    """Yields each prompt for a language model, or each answer for a reward model."""
    reading, coder = Reading(encoding, strict), ChatTemplate(tokenizer, template)
    answers = pairs.ANSWERS | {"chosen": ["chosen", "completion", "response", "answer", "text"]}
    read, cut_short = partial(read_fields, {}, answers | pairs.OTHERS), 0
    for where, fields in cache.read_each(
        splits.all_files(path, reading), reading, read, doing=None
    ):
        if not generates and fields["chosen"] is None:  # a whole conversation
            fields |= {"chosen": fields["question"], "question": None}
        has_prompt = any(fields[key] for key in ("prompt", "question", "input"))
        texts = pairs.texts_in((where, fields), True if was_chat and has_prompt else chat)
        if not (texts.prompt if generates else texts.answers):
            lacks = "prompt" if generates else "chosen, completion, text or messages"
            raise ShoalError(f"{where} has no {lacks}.\nMend or remove that record.")
        if generates:
            while texts.is_chat and texts.prompt[1:] and texts.prompt[-1]["role"] == "assistant":
                texts.prompt.pop()
            ends = coder.ends() if texts.is_chat else coder.tokenizer.ends
            yield (
                _name(texts.prompt),
                Prompt(pairs.prompt_tokens(coder, texts), coder.tokenizer, ends),
            )
            continue
        for answer, own in zip(
            texts.answers, pairs.answer_tokens(coder, texts, where, reading), strict=True
        ):
            cut_short += len(own) > seq_len
            yield _name(answer), as_input(own[:seq_len])
    tell_of_cuts(cut_short, seq_len)


def _name(text: Any) -> str:
    return text if isinstance(text, str) else text_of(text[-1]["content"])


@with_attributes(
    asset_arguments={"tokenizer": TOKENIZER_FILE, "template": TEMPLATE_FILE},
    for_predicting=preferences_to_predict,
)
def load_preferences(
    path: Paths | None = None,
    val_path: Paths | None = None,
    tokenizer: str | None = "bytes",
    template: str | None = None,
    chat: bool | None = None,
    seq_len: Count = 1024,
    encoding: str | None = None,
    cache_dir: str | None = None,
    val_fraction: float = 0.1,
    strict: bool = True,
    is_scored: bool = False,
) -> tuple[Preferences, Preferences]:
    """Returns the training and validation pairs. With `chat`, plain texts get the template too."""
    path, reading = (
        check_path(path, "preferences", "chosen and rejected answers"),
        Reading(encoding, strict),
    )
    padding_token((coder := ChatTemplate(tokenizer, template)).tokenizer)
    encode = partial(pairs.encode, coder, chat, seq_len, reading)
    form = Form(
        partial(read_fields, pairs.ANSWERS, pairs.OTHERS),
        lambda records: list(map(encode, records)),
        coder.tokenizer,
        ["preferences", coder.text, chat, seq_len],
        f"without two different answers within data.seq_len={seq_len}",
    )
    train, val = open_parts(form, reading, path, val_path, val_fraction, cache_dir, is_scored)
    if len({*train.store.summary.labels, *val.store.summary.labels}) > 1:
        cause = "Some pairs are conversations, and others plain texts."
        reading.object_to(cause, "Try data.chat=true.", "only the former get the chat template")
    if is_chat := any(train.store.summary.labels):
        files = coder.files()
    else:  # with no template that the model has not been trained on
        padding_token(plain := load_tokenizer(tokenizer))
        files = dict(plain.files)
    files[FORM_FILE] = json.dumps({"version": 1, "is_chat": is_chat})
    return Preferences(train, form, seq_len, files), Preferences(val, form, seq_len, files)


vars(load_preferences)["for_scoring"] = load_preferences
