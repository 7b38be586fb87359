"""Turns a record in any of the usual forms into a list of messages."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shoal.strategies.errors import ShoalError
from shoal.trainer.data import records
from shoal.trainer.data.records import NoColumn, Progress
from shoal.trainer.data.streams import Unreadable, suffix_of

Message = dict[str, Any]

_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "completion", "response", "answer")
_COLUMNS = (
    *_LISTS,
    *_QUESTIONS,
    *_CONTEXTS,
    *_ANSWERS,
    "system",
    "system_prompt",
    "history",
    "tools",
)
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_LISTED = re.compile(r'\[\s*\{\s*"(role|content)"\s*:')  # messages, in a table's cell
_FORMS = (
    "Give each record messages, conversations, a prompt and a completion, or an instruction and "
    "an output. For plain text, try data=text."
)


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the places of the messages that are trained on
    tools: Any = None


class _Malformed(Exception):
    pass


def _parsed(value: Any) -> Any:
    """A table holds a list as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise _Malformed("has text that is not JSON where a list belongs") from None


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(_text(part["text"]) for part in content)
    if isinstance(content, dict | list | bytes):
        raise _Malformed("has a message that is not text")
    return records.clean("" if content is None else str(content))


def _tool_call(call: Any) -> dict[str, Any]:
    """As templates take it, with its arguments as a dict, where OpenAI's form has JSON."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
        raise _Malformed("has a tool call without a name and arguments")
    function = function | {"arguments": _parsed(function.get("arguments") or {})}
    return (call if "function" in call else {"type": "function"}) | {"function": function}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each dict of a column all the keys that any of them has."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _messages(value: Any, role: str) -> list[Message]:
    """A list of messages in their usual form. A plain text is one message of `role`."""
    if isinstance(value, str) and _LISTED.match(value):
        with contextlib.suppress(_Malformed):
            value = _parsed(value)
    if not isinstance(value, list):
        value = [{"role": role, "content": value}]
    found = []
    for item in value:
        if not isinstance(item, dict):
            raise _Malformed("has a message without a role and a content")
        own = {key: part for key, part in item.items() if part is not None}
        speaker = own.pop("role", None) or own.pop("from", None)
        if (known := _ROLES.get(str(speaker).strip().lower())) is None:
            raise _Malformed(f"has a message from {speaker!r:.40}, which is no user or assistant")
        if item.keys().isdisjoint(("content", "value", "tool_calls")):
            raise _Malformed("has a message without a content")
        content = _text(own.pop("content" if "content" in own else "value", None))
        if speaker == "function_call":  # ShareGPT's, with the call as its text
            own["tool_calls"], content = _parsed(content), ""
        if calls := own.pop("tool_calls", None):
            own["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
        found.append(own | {"role": known, "content": content})
    return found


def _conversation(record: Any) -> Conversation:
    fields = record.items() if isinstance(record, dict) else ()
    given = {key: value for key, value in fields if value not in (None, "")}

    def first(names: tuple[str, ...]) -> Any:
        return next((given[name] for name in names if name in given), None)

    untrained = 0
    if (listed := first(_LISTS)) is not None:
        messages = _messages(_parsed(listed), "user")
    elif any(key in (*_LISTS, *_QUESTIONS, "input") for key, _ in fields):
        # Beside an instruction, a prompt is the same once more, in some model's format.
        parts = ("instruction" if "instruction" in given else "prompt", "question", *_CONTEXTS)
        question, *more = [given[name] for name in parts if name in given] or [""]
        messages, answer = _messages(question, "user"), first(_ANSWERS)
        for message in messages[-1:]:
            message["content"] = "\n\n".join([message["content"], *map(_text, more)])
        for pair in reversed(_parsed(given.get("history", []))):
            if not isinstance(pair, list) or len(pair) != 2:
                raise _Malformed("has a history that is not a list of pairs")
            messages[:0] = _messages(pair[0], "user") + _messages(pair[1], "assistant")
        untrained = len(messages)
        messages += [] if answer is None else _messages(answer, "assistant")
    else:
        names = ", ".join(repr(key)[1:-1][:30] for key, _ in fields)
        raise _Malformed("is not a conversation" + f": it has {names}" * bool(names))
    system = first(("system", "system_prompt"))
    if system is not None and all(message["role"] != "system" for message in messages):
        messages, untrained = _messages(system, "system") + messages, untrained + 1
    answers = [
        place
        for place, message in enumerate(messages)
        if message["role"] == "assistant" and place >= untrained and message.get("weight") != 0
    ]
    return Conversation(messages, answers, _parsed(given.get("tools")))


def read_conversations(
    path: Path, encoding: str | None, on_progress: Progress
) -> Iterator[tuple[str, Conversation]]:
    """Yields each conversation, and where it is, as in "Line 3 of chats.jsonl"."""
    if not records.has_records(path):
        raise Unreadable(f"{path} is not named as JSON, CSV, Parquet or Arrow is.\n{_FORMS}")
    where = None
    try:
        for where, record in records.read_records(path, _COLUMNS, encoding, on_progress):
            if suffix_of(path) in records.ARROW_SUFFIXES:
                record = {name: _without_nulls(value) for name, value in record.items()}
            yield f"{where} of {path}", _conversation(record)
    except NoColumn as error:
        raise Unreadable(f"{str(error).rpartition(', and no')[0]}.\n{_FORMS}") from None
    except _Malformed as fault:
        raise ShoalError(f"{where} of {path} {fault}.\n{_FORMS}") from None
    if where is None:
        raise Unreadable(f"{path} is empty.\n{_FORMS}")
