"""Reads the records of JSON, JSON Lines, CSV, Parquet and Arrow files, in bounded memory."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.data.streams import Unreadable, open_bytes, read_text, suffix_of

MAX_RECORD = 1 << 27  # characters

JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_SEPARATORS = ",;\t|"
_HEADER_LINES = 20  # among which the header is looked for, since titles may stand above it
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_ROWS = 256  # read at once

Record = tuple[str, Any]  # where it is, such as "Line 3", and its value
Progress = Callable[[int], None]


class NoColumn(Unreadable):
    """A table has none of the wanted columns. `example` is its first row."""

    def __init__(self, path: Path, wanted: Collection[str], example: dict[str, Any]) -> None:
        self.example = example
        names = ", ".join(repr(name[:30])[1:-1] for name in list(example)[:20])
        super().__init__(f"{path} has the columns {names}, and no {' or '.join(wanted)}.")


def has_records(path: Path) -> bool:
    return suffix_of(path) in (*JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES)


def _too_long(line: int, path: Path) -> ShoalError:
    return ShoalError(
        f"Line {line:,} of {path} begins a record of more than {MAX_RECORD:,} characters, which "
        "is the limit.\nSplit it into several records, or save its text as a .txt file."
    )


def _json_records(blocks: Iterator[str], path: Path) -> Iterator[Record]:
    """Yields values that follow one another, and the items of any that is an array."""
    decoder, text, at, line = json.JSONDecoder(strict=False), "", 0, 1
    in_array = has_ended = False
    number = 0

    def read_on() -> None:  # at least as much again, so that a long record is parsed few times
        nonlocal text, at, has_ended
        if len(text) - at > MAX_RECORD:
            raise _too_long(line, path)
        parts, wanted = [text[at:]], min(len(text) - at, MAX_RECORD - len(text) + at)
        while wanted >= 0 and not (has_ended := (block := next(blocks, None)) is None):
            parts.append(block or "")
            wanted -= len(parts[-1])
        text, at = "".join(parts), 0

    while at < len(text) or not has_ended:
        end = found.start() if (found := _NOT_BLANK.search(text, at)) else len(text)
        line, at = line + text.count("\n", at, end), end
        if at == len(text):
            read_on()
        elif text[at] in (",]" if in_array else "["):
            in_array, at = text[at] != "]", at + 1
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply, or has a huge number")
                is_cut = "Unterminated" in reason or getattr(error, "pos", 0) > len(text) - 16
                if is_cut and not has_ended:
                    read_on()
                    continue
                raise ShoalError(
                    f"Line {line:,} of {path} is not JSON ({reason}).\nMend it, or leave the file "
                    "out with a glob such as data.path='FOLDER/*.txt'."
                ) from None
            number += 1
            yield f"Record {number:,}" if in_array else f"Line {line:,}", value
            line, at = line + text.count("\n", at, end), end
    if in_array:
        raise ShoalError(f"{path} ends within its array, so it is cut short.\nFetch it again.")


def _lines(blocks: Iterator[str], path: Path) -> Iterator[str]:
    begun: list[str] = []
    number = size = 0
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*begun, end, "\n"])
            begun, number, size = [], number + 1, 0
        begun.append(rest)
        if (size := size + len(rest)) > MAX_RECORD:
            raise _too_long(number + 1, path)
    yield "".join(begun)


def _names_in(header: list[str], wanted: Collection[str]) -> list[str]:
    """The header's names, spelt as the wanted ones where they differ only in case or spaces."""
    spelling = {name.strip().lower(): name for name in wanted if name not in header}
    return [spelling.get(name.strip(' \ufeff"\xa0').lower(), name) for name in header]


def _find_header(lines: list[str], wanted: Collection[str], path: Path) -> tuple[int, str]:
    """Returns the number of lines above the header, and the separator."""

    def cells(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator), [])

    for above, line in enumerate(lines):
        for separator in sorted(_SEPARATORS, key=lambda each: -len(cells(line, each))):
            header = _names_in(cells(line, separator), wanted)
            # Under a line that is more than a title, it is a row that happens to have such a word.
            is_first = all(
                sum(map(bool, cells(each, separator))) < max(2, len(header))
                for each in lines[:above]
            )
            if is_first and not set(wanted).isdisjoint(header):
                return above, separator if header[1:] else "\x1f"  # one column has no separator
    if not (filled := [line for line in lines if line.strip("\ufeff \n")]):
        raise Unreadable(f"{path} is empty.\nName a file that has text in it.")
    separator = max(_SEPARATORS, key=filled[0].count)
    header, *rows = (cells(line.lstrip("\ufeff"), separator) for line in filled[:2])
    raise NoColumn(
        path, wanted, dict.fromkeys(header) | dict(zip(header, *rows or [[]], strict=False))
    )


def _is_quoted(lines: Iterator[str], separator: str) -> bool:
    """Whether all the quotation marks follow CSV's rules. Many tools write tabs without those."""
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _csv_records(
    path: Path, wanted: Collection[str], encoding: str | None, on_progress: Progress
) -> Iterator[Record]:
    def lines(start: int, stop: int | None, report: Progress = lambda _: None) -> Iterator[str]:
        return itertools.islice(_lines(read_text(path, encoding, report), path), start, stop)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    above, separator = _find_header(list(lines(0, _HEADER_LINES)), wanted, path)
    is_quoted = separator in ",;" or _is_quoted(lines(above, None), separator)
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    rows = csv.reader(
        lines(above, None, on_progress), delimiter=separator, quoting=quoting, strict=True
    )
    line, fix = above + 1, 'Put a text in double quotes, and write one inside it as "".'
    try:
        header = _names_in(next(rows), wanted)
        for row in rows:
            where, line = f"Line {line + 1:,}", above + rows.line_num
            if any(cell.strip() for cell in row[len(header) :]):
                raise ShoalError(
                    f"{where} of {path} has {plural(len(row), 'cell')}, and the header "
                    f"{len(header)}.\n{fix}"
                )
            if any(row):
                yield where, dict.fromkeys(header) | dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise ShoalError(f"Line {line + 1:,} of {path} is not CSV ({error}).\n{fix}") from None


def _arrow_batches(stream: Any, is_parquet: bool, wanted: Collection[str]) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if is_parquet:
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        has_any = not set(wanted).isdisjoint(spelt := _names_in(names, wanted))
        columns = [n for n, name in zip(names, spelt, strict=True) if name in wanted or not has_any]
        yield from file.iter_batches(_ROWS, columns=columns, use_threads=False)
    elif getattr(stream, "peek", bytes)(6).startswith(b"ARROW1"):
        file = ipc.open_file(stream)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from ipc.open_stream(stream)


def _arrow_records(path: Path, wanted: Collection[str], on_progress: Progress) -> Iterator[Record]:
    import pyarrow

    numbers = itertools.count(1)
    with open_bytes(path) as (stream, raw):
        try:
            for batch in _arrow_batches(stream, suffix_of(path) in ARROW_SUFFIXES[:2], wanted):
                batch = batch.rename_columns(names := _names_in(batch.schema.names, wanted))
                if not (columns := [name for name in names if name in wanted]):
                    first = batch.slice(0, 1).to_pylist() or [dict.fromkeys(names)]
                    raise NoColumn(path, wanted, first[0])
                for start in range(0, len(batch), _ROWS):
                    for row in batch.select(columns).slice(start, _ROWS).to_pylist():
                        yield f"Row {next(numbers):,}", row
                on_progress(raw.tell())
        except (pyarrow.ArrowException, UnicodeError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise ShoalError(
                f"{path} is damaged, or is not the table that its name says ({reason}).\n"
                "Fetch it again; from a Git repository, with git lfs pull."
            ) from error


def read_records(
    path: Path, wanted: Collection[str], encoding: str | None, on_progress: Progress
) -> Iterator[Record]:
    """Yields the file's records. A table's are dicts, and it must have a `wanted` column."""
    if (suffix := suffix_of(path)) in ARROW_SUFFIXES:
        return _arrow_records(path, wanted, on_progress)
    if suffix in CSV_SUFFIXES:
        return _csv_records(path, wanted, encoding, on_progress)
    return _json_records(read_text(path, encoding, on_progress), path)


def clean(text: str) -> str:
    """Gives a text Unix line ends, and replaces half a surrogate pair, as of a cut emoji."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
