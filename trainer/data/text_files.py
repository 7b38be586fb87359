"""Reads the documents of a file: all of a plain one, or a field of each record."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.overrides import quote
from shoal.trainer.data import records
from shoal.trainer.data.reading import Empty, Reading, Unreadable
from shoal.trainer.data.records.common import NoColumn

_BLOCK = 1 << 18  # characters

Pieces = Iterator[tuple[str, bool]]  # text, and whether it starts a document


class Piece(NamedTuple):
    text: str
    starts_document: bool
    starts_file: bool


def _split_point(text: str) -> int:
    """Returns an index near the end at which a tokenizer would split the text too.

    That is after a single line break, or else after a word.
    """
    at = len(text) - 1
    while (at := text.rfind("\n", 1, at)) > 0:
        if not text[at - 1].isspace() and not text[at + 1].isspace():
            return at + 1
    return len(text[: text.rfind(" ") + 1].rstrip()) or len(text)


def _document(parts: Iterable[str]) -> Pieces:
    """Cuts one document's text anew, into pieces that can be tokenised by themselves."""
    text, is_first = "", True
    for part in parts:
        text, start = text + part, 0
        while len(text) - start > _BLOCK:
            block = text[start : start + _BLOCK]
            piece = block[: _split_point(block)]
            if piece.strip() or not is_first:
                yield piece, is_first
                is_first = False
            start += len(piece)
        text = text[start:]
    if text.strip() or not is_first:
        yield text, is_first


def _advice(record: Any) -> str | None:
    """Suggests the field that has the most words."""
    items = record.items() if isinstance(record, dict) else ()
    texts = {name: value for name, value in items if isinstance(value, str)}
    best = max(texts, key=lambda name: (len(texts[name].split()), len(texts[name])), default=None)
    if any(name in ("messages", "conversations") for name, _ in items):
        return "Try data=chat."
    if items and all(isinstance(value, dict | list) for _, value in items):
        return 'Write a record on each line, as pandas does with orient="records", lines=True.'
    return best and f"Try data.field={best if best.isidentifier() else quote(best)}."


def _record_pieces(path: Path, reading: Reading, field: str) -> Pieces:
    for where, record in records.read_records(path, [field], reading):
        lacks_field = isinstance(record, dict) and field not in record
        text = record.get(field) if isinstance(record, dict) else record
        if lacks_field or not isinstance(text, str | None):
            fix = (lacks_field and _advice(record)) or "Mend or remove that record."
            raise ShoalError(f'{where} of {path} has no text in a field "{field}".\n{fix}')
        yield from _document([records.clean(text or "")])


def _pieces(path: Path, reading: Reading, field: str) -> Pieces:
    if records.has_records(path):
        try:
            return (yield from _record_pieces(path, reading, field))
        except NoColumn as error:
            cause = f"{error}, and no {field}."
            fix = _advice(error.example) or "Name a column of text as data.field."
            if not records.is_csv(path):
                raise Unreadable(f"{cause}\n{fix}") from None
            reading.object_to(cause, fix, "it is read as plain text")
    yield from _document(reading.blocks_of(path))


def read_pieces(path: Path, reading: Reading, field: str) -> Iterator[Piece]:
    """Yields the file's text in pieces, with Unix line ends."""
    is_empty = True
    for text, is_first in _pieces(path, reading, field):
        yield Piece(text.removeprefix("\ufeff") if is_first else text, is_first, is_empty)
        is_empty = False
    if is_empty:
        raise Empty(path)
