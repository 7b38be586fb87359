"""Turns a record in any of the usual forms into a conversation."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shoal.strategies.errors import ShoalError
from shoal.trainer.data import records
from shoal.trainer.data.chat.messages import (
    REASONING_KEYS,
    ROLES,
    TRAINED,
    Malformed,
    Message,
    is_answer,
    is_empty,
    is_off,
    messages_in,
    parsed,
    text_of,
)
from shoal.trainer.data.reading import Empty, Reading, Unreadable, notify
from shoal.trainer.data.records.common import NoColumn

MAX_CHARACTERS, MAX_MESSAGES = 1 << 22, 1000  # of a conversation, which is tokenised whole

_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "input", "context")
_ANSWERS = ("output", "completion", "response", "answer")
_SYSTEM = ("system", "system_prompt")
_FIELDS = (
    *(*_LISTS, *_QUESTIONS, *_ANSWERS, *_SYSTEM, *REASONING_KEYS, "history", "chosen"),
    *("tools", "functions", "documents", "chat_template_kwargs", "label", "weight"),
)
_OF_A_MESSAGE = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS, *TRAINED}
_BAD_LABELS = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "wrong", "incorrect")
_FORMATTED = re.compile(r"###|\[INST\]|<\||(Instruction|User|Human):")  # for some model
_FORMS = (
    "Give each record messages, conversations, a prompt and a completion, or an instruction and "
    "an output. For plain text, try data=text."
)

Object = Callable[[str, str, str], None]  # to what a record has, with a fix, and what else happens


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the places of the messages that are trained on
    options: dict[str, Any]  # for the template, such as the tools


def repeats(value: Any, messages: list[Message]) -> bool:
    """Whether a field says only what the messages do, as many data sets have it twice."""
    said = "".join("".join(text_of(message["content"]).split()) for message in messages)
    return all("".join(text_of(m["content"]).split()) in said for m in messages_in(value, "user"))


def _question(given: dict[str, Any]) -> list[Message]:
    parts = {name: given[name] for name in _QUESTIONS if name in given}
    prompt = str(parts.get("prompt", ""))
    if "instruction" in parts and text_of(parts["instruction"]) in prompt:
        del parts["prompt" if _FORMATTED.search(prompt) else "instruction"]
    first, *more = parts.values() or [""]
    messages = messages_in(first, "user")
    if more:
        messages[-1]["content"] = "\n\n".join(map(text_of, [messages[-1]["content"], *more]))
    return messages


def _history(given: dict[str, Any]) -> Iterator[Message]:
    for pair in parsed(given.get("history", [])):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise Malformed("has a history that is not a list of pairs")
        yield from messages_in(pair[0], "user") + messages_in(pair[1], "assistant")


def _is_marked_bad(given: dict[str, Any], messages: list[Message], object_to: Object) -> bool:
    label = str(given.get("label")).strip().lower()
    if label == "false" and ("completion" in given or not given.keys().isdisjoint(_LISTS)):
        return True
    # A class that is also the answer is no verdict on it.
    if label in _BAD_LABELS and not repeats(given["label"], messages[-1:]):
        fix = "Remove the records with bad answers, or else that field."
        object_to(f"has the label {label}, which may mark a bad answer", fix, "it is trained on")
    return is_off(given.get("weight"))


def options_in(given: dict[str, Any]) -> dict[str, Any]:
    options = parsed(given.get("chat_template_kwargs", {}))
    if not isinstance(options, dict):
        raise Malformed("has chat_template_kwargs that are no object")
    functions = [
        {"type": "function", "function": each} for each in parsed(given.get("functions", []))
    ]
    lists = {"tools": parsed(given.get("tools")) or functions, "documents": given.get("documents")}
    return options | {name: parsed(value) for name, value in lists.items() if value}


def _conversation(record: Any, object_to: Object) -> Conversation:
    fields = record if isinstance(record, dict) else {}
    given = {key: value for key, value in fields.items() if not is_empty(value)}
    listed, answers = ([name for name in names if name in given] for names in (_LISTS, _ANSWERS))
    is_pair = isinstance(given.get("chosen"), list)  # it may be the whole conversation
    if fields.keys().isdisjoint((*_LISTS, *_QUESTIONS)) and not is_pair:
        names = ", ".join(repr(key)[1:-1][:30] for key in fields)
        raise Malformed("is not a conversation" + f": it has {names}" * bool(names))
    messages = messages_in(parsed(given[listed[0]]), "user") if listed else _question(given)
    untrained, is_whole = 0 if listed else len(messages), bool(listed)
    answers += ["chosen"] * ("chosen" in given)  # of a pair of preferences
    if answers and not (listed and messages and messages[-1]["role"] == "assistant"):
        answer = messages_in(given[answers.pop(0)], "assistant")
        if answer and ROLES[answer[0]["role"]] in ("system", "user"):
            messages, untrained, is_whole = [], len(answer) - 1, True
        messages += answer
    first = bool(messages) and ROLES[messages[0]["role"]] == "system"
    messages[first:first] = history = list(_history(given))
    untrained += len(history) + (first and bool(history) and not untrained)
    system = next((given[name] for name in _SYSTEM if name in given), None)
    if system is not None and all(ROLES[message["role"]] != "system" for message in messages):
        messages, untrained = messages_in(system, "system") + messages, untrained + 1
    others = (*listed[1:], *answers, *_SYSTEM, *(_QUESTIONS if is_whole else ()))
    for name in (name for name in others if name in given and not repeats(given[name], messages)):
        fix = "Remove or rename that field, or put its text into the conversation."
        object_to(f"has text in its {name} that the conversation lacks", fix, "it is not read")
    for name in (name for name in REASONING_KEYS if name in given and messages):
        messages[-1].setdefault(name, text_of(given[name]))
    is_bad = _is_marked_bad(given, messages, object_to)
    places = [i for i, m in enumerate(messages) if i >= untrained and is_answer(m) and not is_bad]
    return Conversation(messages, places, options_in(given))


def read_conversations(
    path: Path, reading: Reading, checks_answers: bool = True
) -> Iterator[tuple[str, Conversation]]:
    """Yields each conversation, and where it is, as in "Line 3 of chats.jsonl"."""
    if not records.has_records(path):
        unknown = Unreadable(f"{path} is not named as JSON, CSV, Parquet or Arrow is.\n{_FORMS}")
        raise unknown if path.stat().st_size else Empty(path)
    where, told, unread = None, set[str](), dict[str, None]()

    def object_to(what: str, fix: str, otherwise: str) -> None:
        if what not in told:
            told.add(what)
            reading.object_to(f"{where} of {path} {what}.", fix, otherwise)

    try:
        # Escapes make a record longer than its text.
        for where, record in records.read_records(path, _FIELDS, reading, 4 * MAX_CHARACTERS):
            if not checks_answers and isinstance(record, dict):
                record = {k: v for k, v in record.items() if k not in (*_ANSWERS, "label")}
            conversation = _conversation(record, object_to)
            size = len(json.dumps(conversation, ensure_ascii=False, default=str))
            if conversation.messages[MAX_MESSAGES:] or size > MAX_CHARACTERS:
                raise ShoalError(
                    f"{where} of {path} has more than {MAX_MESSAGES:,} messages or "
                    f"{MAX_CHARACTERS:,} characters, which is the limit.\nSplit it, or remove it."
                )
            inner = (k for m in conversation.messages for k in m if k not in _OF_A_MESSAGE)
            others = [*(key for key in record if key not in _FIELDS), *inner]
            unread |= dict.fromkeys(others[: max(0, 10 - len(unread))])
            yield f"{where} of {path}", conversation
    except NoColumn as error:
        raise Unreadable(f"{error}.\n{_FORMS}") from None
    except (Malformed, TypeError) as fault:
        what = fault if isinstance(fault, Malformed) else "has a field of the wrong type"
        raise ShoalError(f"{where} of {path} {what}.\n{_FORMS}") from None
    if where is None:
        raise Empty(path)
    if checks_answers and "rejected" in unread:
        notify(
            f"{path} has preferences, of which data=chat takes only the chosen answers. To learn "
            "from both, try data=preferences."
        )
    if checks_answers and (names := ", ".join(name[:30] for name in unread if name.strip())):
        notify(f"These fields of {path} are none that Shoal reads: {names}.")
