"""Config values as the command line writes them, and nested configs as dotted keys."""

from collections.abc import Iterator, Mapping
from typing import Any

PATH_SUFFIXES = ("path", "_dir")  # of the arguments that may name a file or a folder


def as_text(value: Any) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


def dotted(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_overrides(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in values.items())
