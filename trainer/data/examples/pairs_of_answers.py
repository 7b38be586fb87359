"""Turns a record of preferences, in any of TRL's forms, into a prompt and two answers as tokens."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat import formats
from shoal.trainer.data.chat.messages import (
    ROLES,
    Malformed,
    Message,
    has_messages,
    is_empty,
    messages_in,
    text_of,
)
from shoal.trainer.data.chat.template import ChatTemplate
from shoal.trainer.data.examples.store import Example, Record
from shoal.trainer.data.reading import Reading

ANSWERS = {name: [name] for name in ("chosen", "rejected")}
OTHERS = {
    "prompt": ["prompt"],
    "question": ["question", "instruction", "messages", "conversations"],
    **{name: [name] for name in ("input", "system", "tools", "chat_template_kwargs")},
}
_FORMS = "Give each record a chosen and a rejected answer, with a prompt or each with its own."


class Texts(NamedTuple):
    """As plain texts, or as messages. Each answer includes the prompt."""

    prompt: Any
    answers: list[Any]
    options: dict[str, Any]

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)


def _shared(sequences: Sequence[Any]) -> int:
    return len(os.path.commonprefix(list(sequences)))  # noqa: RUF071 (of any sequences)


def _as_plain(given: dict[str, Any], answers: list[Any]) -> Texts:
    prompt = text_of(given.get("prompt"))
    whole = [prompt + text_of(answer) for answer in answers]
    if "prompt" not in given:
        prompt = whole[0][: _shared(whole)].removesuffix(" ")
    return Texts(prompt, whole, {})


def _as_messages(given: dict[str, Any], answers: list[Any]) -> Texts:
    asked = [given[name] for name in ("prompt", "question") if name in given]
    prompt: list[Message] = messages_in(asked[0], "user") if asked else []
    if "input" in given:
        prompt += [] if prompt else messages_in("", "user")
        prompt[-1]["content"] = (
            f"{text_of(prompt[-1]['content'])}\n\n{text_of(given['input'])}".strip()
        )
    whole = [messages_in(answer, "assistant") for answer in answers]
    if whole and all(own and ROLES[own[0]["role"]] in ("system", "user") for own in whole):
        if prompt and not formats.repeats(prompt, whole[0]):
            raise Malformed("has a prompt that its conversations lack")
        size = next(
            (i for i, own in enumerate(zip(*whole, strict=False)) if own[0] != own[-1]),
            len(whole[0]) - 1,
        )
        prompt = whole[0][:size]
    else:
        whole = [prompt + own for own in whole]
    if not prompt:
        raise Malformed("has no prompt, and its answers begin with no message in common")
    if "system" in given and ROLES[prompt[0]["role"]] != "system":
        system = messages_in(given["system"], "system")
        prompt, whole = system + prompt, [system + own for own in whole]
    return Texts(prompt, whole, formats.options_in(given))


def texts_in(record: Record, chat: bool | None) -> Texts:
    """A prompt and answers that are plain texts stay so, as in TRL, unless `chat` is true."""
    where, fields = record
    given = {key: value for key, value in fields.items() if not is_empty(value)}
    answers = [fields[name] for name in ANSWERS if fields.get(name) is not None]
    try:
        values = [*answers, *(given[key] for key in ("prompt",) if key in given)]
        are_texts = all(not isinstance(v, list | dict) and not has_messages(v) for v in values)
        if are_texts and not chat and given.keys() <= {"prompt", *ANSWERS}:
            return _as_plain(given, answers)
        if chat is False:
            raise ShoalError(f"{where} is a conversation.\nLeave out data.chat=false.")
        return _as_messages(given, answers)
    except (Malformed, TypeError) as fault:
        what = fault if isinstance(fault, Malformed) else "has a field of the wrong type"
        raise ShoalError(f"{where} {what}.\n{_FORMS}") from None


def prompt_tokens(template: ChatTemplate, texts: Texts) -> list[int]:
    if texts.is_chat:
        return template.prompt(texts.prompt, texts.options)
    return list(template.tokenizer.library(texts.prompt, verbose=False).input_ids)


def answer_tokens(
    template: ChatTemplate, texts: Texts, where: str, reading: Reading
) -> list[list[int]]:
    """Each with the prompt before it. A plain text gets the end token."""
    library, found = template.tokenizer.library, []
    for answer in texts.answers:
        if texts.is_chat:
            tokens, lost = template.tokens(answer, texts.options)
            if lost:
                fix = "Name one that writes it as data.template, or remove it from the data."
                reading.object_to(
                    f"{where}: The chat template leaves out {lost}.", fix, "it stays out"
                )
        else:
            tokens, end = library(answer, verbose=False).input_ids, library.eos_token_id
            tokens += [end] * (end is not None and tokens[-1:] != [end])
        found.append(tokens)
    return found


def encode(
    template: ChatTemplate, chat: bool | None, seq_len: int, reading: Reading, record: Record
) -> Example | None:
    """The columns are the prompt and the two answers. The label says if it is a chat."""
    texts = texts_in(record, chat)
    if len(texts.answers) < 2:
        return None
    try:
        prompt = prompt_tokens(template, texts)
    except ShoalError as error:
        raise ShoalError(f"{record[0]}: {error}") from None
    whole = answer_tokens(template, texts, record[0], reading)
    size = _shared([prompt, *whole])  # tokens may merge across the prompt's end
    chosen, rejected = (tokens[size:seq_len] for tokens in whole)
    if chosen == rejected or not all(tokens[1:] for tokens in whole):
        return None
    subject = json.dumps(texts.prompt or texts.answers, default=str)
    return Example(
        [prompt[:size], chosen, rejected], subject, max(map(len, whole)) > seq_len, texts.is_chat
    )
