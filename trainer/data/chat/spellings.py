"""Finds the spelling of a conversation in which a template writes all of it.

Templates differ in the roles that they know, in the key for reasoning, and in whether a call's
arguments and a content are texts. The record's own spelling is tried first.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat.markers import Marker, find_markers, with_markers
from shoal.trainer.data.chat.messages import (
    REASONING_KEYS,
    ROLES,
    Malformed,
    Message,
    parsed,
    text_of,
)

Render = Callable[[list[Message]], str]
Respelling = Callable[[Message], Message]


class Rendered(NamedTuple):
    messages: list[Message]
    marked: list[Message]
    markers: list[Marker]
    text: str  # of the marked messages, without the markers
    places: dict[int, int]  # of the markers in that text
    lost: list[Marker]  # what the template never writes
    passed: list[Marker]  # what it writes only in the last turn, as is usual for reasoning


def _arguments_as(convert: Callable[[Any], Any]) -> Respelling:
    def respell(message: Message) -> Message:
        calls = [
            call | {"function": (f := call["function"]) | {"arguments": convert(f["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
        return message | ({"tool_calls": calls} if calls else {})

    return respell


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_object(value: Any) -> Any:
    with contextlib.suppress(Malformed):
        return parsed(value)
    return value


def _as_parts(message: Message) -> Message:
    is_text = isinstance(content := message["content"], str) and content
    return message | {"content": [{"type": "text", "text": content}]} if is_text else message


def _respellings(template: str) -> Iterator[Respelling]:
    yield lambda message: message | {"role": ROLES[message["role"]]}
    yield _arguments_as(_as_object)
    yield _arguments_as(_as_json)
    yield lambda message: message | {"content": text_of(message["content"])}
    for key in [key for key in REASONING_KEYS if key in template][:2]:
        yield lambda m, key=key: {key if k in REASONING_KEYS else k: v for k, v in m.items()}  # type: ignore[misc]
    for role in [role for role in ("observation", "ipython") if role in template][:1]:
        yield lambda m, role=role: m | {"role": role} if ROLES[m["role"]] == "tool" else m  # type: ignore[misc]
    yield _as_parts


def _garbled(messages: list[Message], text: str) -> Iterator[Marker]:
    """Finds arguments that are missing or quoted twice, and parts that are written as a list."""
    given = (
        (place, call["function"]["arguments"])
        for place, message in enumerate(messages)
        for call in message.get("tool_calls", ())[:1]
    )
    for place, own in {type(own): (place, own) for place, own in given if own}.values():
        is_text = isinstance(own, str)
        sample = own.strip() if is_text else next(iter(own)) if isinstance(own, dict) else ""
        if sample not in text or (is_text and json.dumps(own, ensure_ascii=False) in text):
            yield Marker(place, "arguments")
    for place in [i for i, m in enumerate(messages) if isinstance(m["content"], list)][:1]:
        if "[{'type': 'text', 'text': " in text or '[{"type": "text", "text": ' in text:
            yield Marker(place, "content")


def _attempt(messages: list[Message], render: Render) -> Rendered:
    marked, markers = with_markers(messages)
    text, places = find_markers(render(marked))
    lost, passed = [*_garbled(messages, text)], list[Marker]()
    verdicts: dict[tuple[str, str], bool] = {}
    for number, marker in (each for each in enumerate(markers) if each[0] not in places):
        role = messages[marker.message]["role"]
        if (kind := (role, marker.field)) not in verdicts:
            is_earlier = role == "assistant" and marker.message < len(messages) - 1
            verdicts[kind] = (
                is_earlier and number in find_markers(render(marked[: marker.message + 1]))[1]
            )
        (passed if verdicts[kind] else lost).append(marker)
    return Rendered(messages, marked, markers, text, places, lost, passed)


def best_rendering(messages: list[Message], template: str, render: Render) -> Rendered:
    """Tries ever more respellings, until nothing is lost. Raises if none can be rendered."""
    attempts, errors, useful = list[Rendered](), list[ShoalError](), list[Respelling]()
    for count in range(4):
        if count == 1:
            useful = [r for r in _respellings(template) if any(r(m) != m for m in messages)]
        for chosen in itertools.combinations(useful, count):
            own = messages
            for respell in chosen:
                own = list(map(respell, own))
            try:
                attempts.append(_attempt(own, render))
            except ShoalError as error:
                errors.append(error)
            if attempts and not attempts[-1].lost:
                return attempts[-1]
    if not attempts:
        raise errors[0]
    return min(attempts, key=lambda attempt: len(attempt.lost))
