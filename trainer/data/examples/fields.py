"""Reads the named fields of a file's records, and suggests a setting for one that is missing."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.overrides import quote
from shoal.trainer.data import records
from shoal.trainer.data.chat.formats import MAX_CHARACTERS
from shoal.trainer.data.reading import Empty, Reading, Unreadable, notify
from shoal.trainer.data.records.common import NoColumn

Wanted = Mapping[str, Sequence[str]]  # for each setting, the names that its field may have

_SAMPLED = 100  # records, of which one must have each field that is needed


def _value(record: dict[str, Any], name: str) -> Any:
    """A name such as translation.en may lead into a field."""
    outer, _, inner = name.partition(".")
    is_nested = name not in record and isinstance(record.get(outer), dict)
    return record[outer].get(inner) if is_nested else record.get(name)


def _missing(path: Path, example: dict[str, Any], keys: list[str], wanted: Wanted) -> Unreadable:
    """A text is likely to be the longest field, and a label the shortest."""
    taken = {name for names in wanted.values() for name in names}
    inner = {f"{k}.{n}": x for k, v in example.items() if isinstance(v, dict) for n, x in v.items()}
    free = {
        k: str(v)
        for k, v in (example | inner).items()
        if k not in taken and not isinstance(v, dict)
    }
    names = [name for name in free if name.strip() and name.lower() not in ("id", "idx", "index")]
    fixes = []
    for key in keys:
        pick = min if "label" in key else max
        name = pick(names, key=lambda name: len(free[name]), default="NAME")
        names = [each for each in names if each != name]
        is_plain = name.replace(".", "_").isidentifier()
        fixes.append(f"data.{key}={name}" if is_plain else f'"data.{key}={quote(name[:60])}"')
    has = ", ".join(repr(name[:30])[1:-1] for name in list(example)[:20]) or "no fields"
    lacks = " and no ".join(wanted[key][0] for key in keys)
    fix = (
        f"Try {' '.join(fixes)}"
        if all(key.endswith("field") for key in keys)
        else f"Give each record {', '.join(wanted[key][0] for key in keys)}"
    )
    return Unreadable(f"{path} has no {lacks}: it has {has}.\n{fix}.")


def read_fields(
    needed: Wanted, optional: Wanted, path: Path, reading: Reading, lists: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record's place, and its value for each setting. `lists` may have several."""
    wanted = {**needed, **optional}
    names = {part for own in wanted.values() for n in own for part in (n, n.partition(".")[0])}
    if not records.has_records(path):
        unknown = Unreadable(f"{path} is not named as JSON, CSV, Parquet or Arrow is.\nRename it.")
        raise unknown if path.stat().st_size else Empty(path)
    listed = [name for key in lists for name in wanted.get(key, ())]
    found = records.read_records(path, names, reading, MAX_CHARACTERS, listed)
    try:
        first = list(itertools.islice(found, _SAMPLED))
    except NoColumn as error:
        raise _missing(path, error.example, list(needed), wanted) from None
    if not first:
        raise Empty(path)
    some = [record for _, record in first if isinstance(record, dict)]
    used = {
        key: next((n for n in own if any(n in r or _value(r, n) is not None for r in some)), None)
        for key, own in wanted.items()
    }
    if lacking := [key for key in needed if used[key] is None]:
        raise _missing(path, some[0] if some else {}, lacking, wanted)
    read = {name.partition(".")[0] for name in used.values() if name} | set(used.values())
    if unread := [name[:30] for name in some[0] if name not in read and name.strip()][:10]:
        notify(f"These fields of {path} are not read: {', '.join(unread)}.")
    for where, record in itertools.chain(first, found):
        if not isinstance(record, dict):
            raise ShoalError(f"{where} of {path} is not a record with fields.\nMend or remove it.")
        values = {key: _value(record, used[key] or own[0]) for key, own in wanted.items()}
        yield f"{where} of {path}", values


def text_in(value: Any, where: str) -> str:
    """A field's text. One that is missing or blank is empty."""
    if isinstance(value, dict | list | bytes):
        raise ShoalError(
            f"{where} has a {type(value).__name__} where a text belongs.\n"
            "Give each text a record of its own."
        )
    return "" if value is None or not str(value).strip() else records.clean(str(value))
