"""Opens a user's file as bytes or as text, a block at a time, whether or not it is compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet

from shoal.strategies.errors import ShoalError

_BLOCK = 1 << 17  # bytes
_UNICODE = ("utf-8", "utf-8-sig", *(f"utf-{n}{e}" for n in (16, 32) for e in ("", "-le", "-be")))


class Unreadable(ShoalError):
    """The file is empty, or of no known format. Among other files, it is left out with a notice."""


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_COMPRESSIONS: dict[str, tuple[bytes, Callable[[IO[bytes]], Any]]] = {  # with their first bytes
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh\d1AY&SY", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}


def suffix_of(path: Path) -> str:
    """The suffix that gives the file's format, which is the one before a compression's."""
    return Path(re.sub(r"\.(gz|gzip|bz2|xz|zstd?)$", "", path.name.lower())).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields the file's content, and the file itself."""
    kind = None
    try:
        with path.open("rb") as raw:
            head = raw.peek(10)
            kind = next((k for k, (mark, _) in _COMPRESSIONS.items() if re.match(mark, head)), None)
            yield (_COMPRESSIONS[kind][1](raw) if kind else raw), raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise ShoalError(
                f"Cannot read {path}: {reason}.\nMend that, or leave the file out."
            ) from error
        what = f"a damaged {kind} file" if kind else "damaged"
        raise ShoalError(f"{path} is {what} ({error}).\nFetch it again.") from error


def _encoding_of(block: bytes, named: str | None) -> str | None:
    """The block's form of Unicode, or else the `named` encoding. None if it is not text."""
    options: Any = {"include_encodings": (*_UNICODE, "latin-1"), "no_match_encoding": "latin-1"}
    if (found := chardet.detect(block, **options)["encoding"]) is None:
        return named if (named or "").startswith(("utf-16", "utf-32")) else None
    return found.lower() if found.lower() in _UNICODE else named or "utf-8"


def _decode(blocks: Iterable[bytes], named: str | None, path: Path) -> Iterator[str]:
    """The first block that is not plain ASCII decides the encoding."""
    decoder, is_decided = codecs.getincrementaldecoder(named or "utf-8")(), False
    try:
        for number, block in enumerate(blocks):
            is_plain = block.isascii() and (number or not re.search(rb"\0|\A%PDF", block))
            if not is_decided and not is_plain:
                if (found := _encoding_of(block, named)) is None and not number:
                    raise Unreadable(
                        f"{path} is not a text file.\n"
                        "Convert it to plain text, JSON Lines, CSV or Parquet."
                    )
                decoder, is_decided = codecs.getincrementaldecoder(found or "utf-8")(), True
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        wrong = error if isinstance(error, UnicodeDecodeError) else None
        near = wrong and f" near {bytes(wrong.object[max(0, wrong.start - 20) : wrong.end + 8])!r}"
        encoding = wrong.encoding.replace("charmap", str(named)) if wrong else str(named)
        raise ShoalError(
            f"{path} is not valid {encoding.upper()}{near or ''}.\nSave it as UTF-8, or name its "
            f"encoding, as in data.encoding={'NAME' if named else 'cp1252'}."
        ) from error


def read_text(path: Path, named: str | None, on_progress: Callable[[int], None]) -> Iterator[str]:
    """Yields the file's text in blocks, with Unix line ends.

    `named` is the encoding of a file that is not Unicode. `on_progress` gets the bytes read so far.
    """
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    with open_bytes(path) as (stream, raw):
        for text in _decode(iter(partial(stream.read, _BLOCK), b""), named, path):
            yield line_ends.decode(text)
            on_progress(raw.tell())
        yield line_ends.decode("", final=True)


def check_encoding(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except LookupError:
        raise ShoalError(
            f"data.encoding={encoding} is not an encoding.\nTry data.encoding=cp1252 for "
            "Western European Windows files, or leave it out."
        ) from None
