"""Reads JSON values that follow one another, and the items of any that is an array.

Python's decoder parses them. The streaming parsers refuse what real files have: NaN, a raw tab,
or half of an emoji.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.records.common import Fields, Record, Source

_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_IS_MARK = np.isin(np.arange(256), list(b'"{}[],\n'))


def _whole_values(source: Source) -> Iterator[str | None]:
    """Cuts the text between values. Yields None at one that is too long, before it is parsed."""
    begun, size, escape, quotes, braces, brackets = bytearray(), 0, b"", [0], [0], [0]
    for block in source.reading.blocks_of(source.path):
        plain = (escape + block.encode("ascii", "replace")).replace(b"\\\\", b"__")
        codes = np.frombuffer(plain.replace(b'\\"', b"__"), np.uint8, offset=len(escape))
        places, escape = np.flatnonzero(_IS_MARK[codes]), b"\\" * plain.endswith(b"\\")
        if len(marks := codes[places].view("S1")):
            is_outside = (quotes := quotes[-1] + np.cumsum(marks == b'"')) % 2 == 0
            braces, brackets = (
                depth[-1] + np.cumsum(is_outside * ((marks == opens) * 1 - (marks == closes)))
                for depth, opens, closes in ((braces, b"{", b"}"), (brackets, b"[", b"]"))
            )
            places = places[is_outside & (braces <= 0) & (brackets <= 1)] + 1
        if (size := size + (places[0] if len(places) else len(block))) > source.limit:
            yield None
        begun += (block[: places[-1]] if len(places) else block).encode()  # a text can be wider
        if len(places):
            rest = block[places[-1] :]
            text, begun, size = begun.decode(), bytearray(rest.encode()), len(rest)
            yield text
    yield begun.decode()


def read(source: Source) -> Iterator[Record]:
    last: list[Any] = []  # the pairs of the object that was closed last, which is the outermost

    def keep(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last[:] = pairs
        return dict(pairs)

    decoder = json.JSONDecoder(strict=False, object_pairs_hook=keep)
    line, number, in_array = 1, 0, False
    for text in _whole_values(source):
        if text is None:
            raise source.too_long(f"Line {line:,}")
        at = 0
        while found := _NOT_BLANK.search(text, at):
            line, at = line + text.count("\n", at, found.start()), found.start()
            if text[at] in (",]" if in_array else "["):
                in_array, at = text[at] != "]", at + 1
                continue
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply, or has a huge number")
                raise ShoalError(
                    f"Line {line:,} of {source.path} is not JSON ({reason}).\nMend it, or leave "
                    "the file out with a glob such as data.path='FOLDER/*.txt'."
                ) from None
            where = f"Record {(number := number + 1):,}" if in_array else f"Line {line:,}"
            yield where, Fields(last[:]) if isinstance(value, dict) else value
            line, at = line + text.count("\n", at, end), end
        line += text.count("\n", at)
    if in_array:
        raise ShoalError(
            f"{source.path} ends within its array, so it is cut short.\nFetch it again."
        )
