"""Reads the rows of a CSV or TSV file, as people and their tools write them."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.data.reading import BLOCK, Empty
from shoal.trainer.data.records.common import (
    MAX_RECORD,
    Fields,
    NoColumn,
    Record,
    Source,
    plain_name,
)

_SEPARATORS = ",;\t|"
_HEADER_LINES = 20  # among which the header is looked for, since titles may stand above it
_MAX_CELLS = 1 << 23  # in a record: each takes memory before the record's length is known
_MISSING = {"nan", "NaN", "<NA>", "null", "NULL", "\\N", "#N/A"}  # pandas, SQL and spreadsheets
_PYTHON_LIST = re.compile(r"""\[('.*['"]|".*')\]""", re.DOTALL)
_QUOTING = 'Put a text in double quotes, and write one inside it as "".'


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _find_header(source: Source) -> tuple[int, str]:
    """Returns the number of lines above the header, and the separator, with any space after it."""
    with source.reading.text_of(source.path) as file:
        lines = [file.readline(8 * BLOCK) for _ in range(_HEADER_LINES)]
    found: list[tuple[int, str]] = []
    for above, line in enumerate(lines):
        for separator in sorted(_SEPARATORS, key=lambda each: -len(_cells(line, each))):
            header = list(map(source.spelt, _cells(line, separator)))
            is_spaced = line.count(f"{separator} ") == len(header) - 1
            # Under a line that is more than a title, it is a row that happens to have such a word.
            titles = (t if is_spaced else t.replace(f"{separator} ", " ") for t in lines[:above])
            is_first = all(
                sum(map(bool, _cells(t, separator))) < max(2, len(header)) for t in titles
            )
            if is_first and not set(source.wanted).isdisjoint(header):
                if header[1:] and not (found and is_spaced):
                    return above, separator + " " * is_spaced
                found.append((above, "\x1f"))  # one column, unless that word is a title
    if found:
        return found[0]
    if not (filled := [line for line in lines if line.strip("\ufeff \n")]):
        raise Empty(source.path)
    separator = max(_SEPARATORS, key=filled[0].count)
    header, row, *_ = [_cells(line.lstrip("\ufeff"), separator) for line in filled[:2]] + [[]]
    raise NoColumn(source.path, dict.fromkeys(header) | dict(zip(header, row, strict=False)))


def _rows(
    source: Source, above: int, separator: str, quoting: Any
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields the number of each row's first line, its lines, and its cells."""
    number, own = above + 1, list[str]()

    def lines() -> Iterator[str]:
        size = cells = 0
        while line := file.readline(source.limit + 1):
            size, cells = size * bool(own) + len(line), cells * bool(own) + line.count(separator[0])
            if size > source.limit or cells > _MAX_CELLS or len(own) > _MAX_CELLS // 2:
                raise source.too_long(f"Line {number:,}")
            own.append(line)
            yield line

    with source.reading.text_of(source.path) as file:
        for _ in range(above):
            file.readline()
        try:
            dialect = {"delimiter": separator[0], "skipinitialspace": len(separator) > 1}
            for row in csv.reader(lines(), quoting=quoting, strict=True, **dialect):  # type: ignore[arg-type]
                yield number, own, row
                number, own = number + len(own), []
        except csv.Error as error:
            raise csv.Error(f"Line {number:,} of {source.path} is not CSV ({error}).") from None


def _are_rows(lines: list[str], row: list[str], separator: str) -> bool:
    """Whether each line of a row has as many cells as the whole."""
    return all(line.count(separator[0]) == len(row) - 1 > 0 for line in lines if line.strip())


def _is_quoted(source: Source, above: int, separator: str) -> bool:
    """Whether the quotation marks are CSV's. Many tools write tabs with no quoting.

    Then one mark can open a "cell" that a later one closes, of lines that are each a whole row.
    """
    swallows_rows = has_escapes = False
    try:
        for _, lines, row in _rows(source, above, separator, csv.QUOTE_MINIMAL):
            swallows_rows |= len(lines) > 1 and _are_rows(lines, row, separator)
            has_escapes |= any('"' in cell and cell not in "".join(lines) for cell in row)
    except csv.Error:
        return False
    return has_escapes or not swallows_rows


def read(source: Source) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    (above, separator), path, reading = _find_header(source), source.path, source.reading
    is_quoted = separator[0] in ",;" or _is_quoted(source, above, separator)
    rows = _rows(source, above, separator, csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE)
    try:
        header, seen = next(rows)[2], set[str]()
        plain, quoted, merged = sorted(map(plain_name, header)), 0, None
        for line, lines, row in rows:
            where, width = f"Line {line:,}", len(header)
            shape = f"{where} of {path} has {plural(len(row), 'cell')}, and the header {width}."
            if any(cell.strip() for cell in row[width:]):
                raise ShoalError(f"{shape}\n{_QUOTING}")
            if sorted(map(plain_name, row[:width])) == plain:
                header = row[:width]  # files that were joined each have their own
                continue
            if not "".join(row).strip() or row == ["```"]:  # as a chat's answer ends
                continue
            is_wanted = [source.spelt(name) in source.wanted for name in header]
            # Some tools leave out empty cells at the end. But this is the rest of a broken row.
            is_rest = any(is_wanted[len(row) :]) and (len(row) == 1 or not is_wanted[len(row) - 1])
            if is_rest and " " in row[-1].strip():
                reading.object_to(shape, _QUOTING, "the missing cells are empty")
            for name, cell in itertools.compress(zip(header, row, strict=False), is_wanted):
                if name not in seen and cell not in ("", "[]"):
                    seen.add(name)
                    if _PYTHON_LIST.fullmatch(cell) and source.spelt(name) not in source.lists:
                        cause = f"The column {name} of {path} has Python lists, and not texts."
                        reading.object_to(cause, "Join each list's items.", "they are kept")
            quoted += '"' in lines[0]
            merged = where if lines[2:] and _are_rows(lines, row, separator) else merged
            cells = [None if cell in _MISSING else cell for cell in row] + [None] * width
            yield where, Fields(list(zip(header, cells, strict=False)))
        if merged and quoted == 1:
            cause = f"{merged} of {path} has the file's only quotation, which takes in whole rows."
            reading.object_to(cause, _QUOTING, "they are one text")
    except csv.Error as error:
        raise ShoalError(f"{error}\n{_QUOTING}") from None
