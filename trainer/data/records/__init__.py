"""Reads the records of JSON, JSON Lines, CSV, Parquet and Arrow files, in bounded memory."""

import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from shoal.trainer.data.reading import Reading, suffix_of
from shoal.trainer.data.records import arrow_rows, csv_rows, json_values
from shoal.trainer.data.records.common import MAX_RECORD, Fields, Record, Source

_READERS: dict[str, Callable[[Source], Iterator[Record]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), json_values.read),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), csv_rows.read),
    **dict.fromkeys((".parquet", ".pq"), arrow_rows.read_parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), arrow_rows.read_ipc),
}


def has_records(path: Path) -> bool:
    return suffix_of(path) in _READERS


def is_csv(path: Path) -> bool:
    return _READERS.get(suffix_of(path)) is csv_rows.read


def _as_dict(fields: Fields, where: str, source: Source, doubled: set[str]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in sorted(fields.pairs, key=lambda pair: pair[0] in source.wanted):
        name, is_nan = source.spelt(name), isinstance(value, float) and math.isnan(value)
        value, earlier = None if is_nan else value, record.get(name)
        if value in (None, "") and name in record:
            continue
        if name in source.wanted and name not in doubled and earlier not in (None, "", value):
            doubled.add(name)
            source.reading.object_to(
                f"{where} of {source.path} has two fields called {name}.",
                "Rename or remove one.",
                "only one of them is read",
            )
        record[name] = value
    return record


def read_records(
    path: Path,
    wanted: Collection[str],
    reading: Reading,
    limit: int = MAX_RECORD,
    lists: Collection[str] = (),
) -> Iterator[Record]:
    """Yields the file's records, of up to `limit` characters. A table must have a `wanted` column.

    A field that differs from a wanted one only in case has that name. NaN is None. In a CSV
    file, only the columns in `lists` may have Python's lists of texts.
    """
    source, doubled = Source(path, wanted, reading, limit, lists), set[str]()
    for where, value in _READERS[suffix_of(path)](source):
        yield where, _as_dict(value, where, source, doubled) if isinstance(value, Fields) else value


def clean(text: str) -> str:
    """Gives a text Unix line ends, and replaces half a surrogate pair, as of a cut emoji."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
