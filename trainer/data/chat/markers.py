"""Finds where a chat template has put each text of a conversation, in one rendering.

Each text gets a marker at either end, of plain letters, so that it survives any escaping. Tags and
spaces at the ends stay outside, since templates trim those and look for them.
"""

import re
from typing import Any, NamedTuple

from shoal.trainer.data.chat.messages import REASONING_KEYS, Message

_MARKER = re.compile(r"Zq(\d+)Xj", re.IGNORECASE)
_LEADING, _TRAILING = re.compile(r"(?:\s|<[^<>]{0,40}>)*"), re.compile(r"(?:\s|>[^<>]{0,40}<)*")


class Marker(NamedTuple):
    message: int
    field: str  # such as "content" or "tool call"
    before: str = ""  # the text's own characters that are outside, on either side
    after: str = ""


def _length(pattern: re.Pattern[str], text: str) -> int:
    return found.end() if (found := pattern.match(text)) else 0


def with_markers(messages: list[Message]) -> tuple[list[Message], list[Marker]]:
    markers: list[Marker] = []

    def new(*about: Any) -> str:
        markers.append(Marker(*about))
        return f"Zq{len(markers) - 1}Xj"

    def mark(text: str, *about: Any) -> str:
        start, end = _length(_LEADING, text), len(text) - _length(_TRAILING, text[::-1])
        if start >= end:  # it has only tags
            start, end = (
                len(text) - len(text.lstrip()),
                max(len(text.rstrip()), len(text) - len(text.lstrip())),
            )
        before, after = text[:start], text[end:]
        return f"{before}{new(*about, before)}{text[start:end]}{new(*about, '', after)}{after}"

    marked = []
    for place, message in enumerate(messages):
        own = {key: mark(message[key], place, key) for key in REASONING_KEYS if message.get(key)}
        content, calls = message["content"], message.get("tool_calls")
        if isinstance(content, list):
            own["content"] = [p | {"text": mark(p["text"], place, "content")} for p in content]  # type: ignore[assignment]
        elif content.strip() or not (calls or own or message["role"] == "system"):
            own["content"] = mark(content, place, "content")
        named = [
            call | {"function": function | {"name": name + new(place, "tool call", name)}}
            for call in calls or ()
            for function, name in [(call["function"], call["function"]["name"])]
        ]
        marked.append(message | own | ({"tool_calls": named} if named else {}))
    return marked, markers


def find_markers(marked: str) -> tuple[str, dict[int, int]]:
    """Returns the text without markers, and where each first stood in it, in that order."""
    parts, places, length = _MARKER.split(marked), dict[int, int](), 0
    for text, number in zip(parts[::2], parts[1::2], strict=False):
        places.setdefault(int(number), length := length + len(text))
    return "".join(parts[::2]), places
