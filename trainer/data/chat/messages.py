"""Turns messages, as any of the usual tools writes them, into the form that templates take."""

import ast
import json
import math
import re
from typing import Any

from shoal.trainer.data import records

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_KNOWN_TO_TEMPLATES = ("developer", "observation", "ipython")
TRAINED = ("weight", "train", "training", "trainable", "loss", "loss_mask", "calculate_loss")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)


class Malformed(Exception):
    """Its text follows the place of the record."""


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {}) or (isinstance(value, float) and math.isnan(value))


def is_off(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0")


def parsed(value: Any) -> Any:
    """A table holds a list as JSON, or as Python writes it."""
    if not isinstance(value, str):
        return value
    for parse in (json.JSONDecoder(strict=False).decode, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise Malformed("has text that is not JSON where a list belongs")


def text_of(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(text_of(part["text"]) for part in content)
    if isinstance(content, dict | list):
        raise Malformed("has a message that is not text")
    return "" if is_empty(content) else records.clean(str(content))


def _with_parts(parts: list[Any]) -> Message:
    """The content, and any reasoning, of a message whose content is a list of parts."""
    texts, thoughts = list[str](), list[str]()
    for part in parts:
        own = part if isinstance(part, dict) else {}
        kind = str(own.get("type") or "text")
        text = next((own[k] for k in ("text", "value", "thinking") if own.get(k) is not None), None)
        if text is None or not kind.endswith(("text", "thinking", "reasoning")):
            raise Malformed(f"has a message with a part that is not text ({part!r:.60})")
        (texts if kind.endswith("text") else thoughts).append(text_of(text))
    reasoning = {REASONING_KEYS[0]: "".join(thoughts)} if thoughts else {}
    return {"content": [{"type": "text", "text": text} for text in texts] or "", **reasoning}


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed("has a tool call without a name and arguments")
    own = {
        k: v for k, v in function.items() if k not in ("parameters", "args", "input", "id", "type")
    }
    given = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    own["arguments"] = next((value for value in given if not is_empty(value)), {})
    outer = call if "function" in call else {"id": call["id"]} if "id" in call else {}
    return outer | {"type": outer.get("type", "function"), "function": own}


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise Malformed("has a message without a role and a content")
    keys = dict.fromkeys(str(key).lower() for key in item).keys()
    own = {str(key).lower(): part for key, part in item.items() if not is_empty(part)}
    role = str(own.get("role")).lower()
    speaker = str(own.pop("role", None) or own.pop("from", None))
    if (known := ROLES.get(speaker.strip().lower())) is None:
        raise Malformed(f"has a message from {speaker!r:.40}, which is no user or assistant")
    if keys.isdisjoint(("content", "value", "tool_calls", "function_call")):
        raise Malformed("has a message without a content")
    content, *others = [own.pop(key) for key in ("content", "value", "refusal") if key in own] or [
        ""
    ]
    if any(other != content for other in others):
        raise Malformed("has a message with both a content and a value")
    if speaker.lower() == "function_call":  # ShareGPT's, with the call as its text
        own["function_call"], content = content, ""
    if known == "tool" and isinstance(result := item.get("content"), dict | list):
        are_parts = result and all(isinstance(p, dict) and "type" in p for p in result)
        content = content if are_parts else json.dumps(result, ensure_ascii=False)
    given = [parsed(own.pop(key)) for key in ("tool_calls", "function_call") if key in own]
    if calls := [c for each in given for c in (each if isinstance(each, list) else [each])]:
        own["tool_calls"] = list(map(_tool_call, calls))
    own |= {key: text_of(own[key]) for key in REASONING_KEYS if key in own}
    own |= _with_parts(content) if isinstance(content, list) else {"content": text_of(content)}
    own["role"] = role if role in _KNOWN_TO_TEMPLATES else known
    return {key: own[key] for key in (*keys, "role", *own) if key in own}  # a template may dump it


def has_messages(value: Any) -> bool:
    """Whether it is a text that spells a list of messages, as in a table's cell."""
    patterns = r"""\A\s*\[\s*\{\s*["']""", _SPEAKER.pattern, r"""["'](content|value)["']"""
    return isinstance(value, str) and all(re.search(each, value, re.I) for each in patterns)


def messages_in(value: Any, role: str) -> list[Message]:
    """A list of messages in their usual form. A plain text is one message of `role`."""
    value = parsed(value) if has_messages(value) else value
    if isinstance(value, dict) and not {"role", "from"}.isdisjoint(value):
        value = [value]
    return list(
        map(_message, value if isinstance(value, list) else [{"role": role, "content": value}])
    )


def is_answer(message: Message) -> bool:
    """Whether it is the assistant's, says something, and is not marked to be left untrained."""
    is_excluded = any(is_off(message.get(key)) for key in TRAINED) or message.get("masked") is True
    says = any(message.get(key) for key in ("content", "tool_calls", *REASONING_KEYS))
    return message["role"] == "assistant" and says and not is_excluded
