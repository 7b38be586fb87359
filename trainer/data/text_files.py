"""Reads text and JSON Lines files, gzipped or not and in any encoding, a block at a time."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from shoal.strategies.errors import ShoalError

_BLOCK = 1 << 18  # characters
_HEAD_BYTES = 4096  # read to detect the encoding
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DOCUMENT_MAGIC = (b"%PDF-", b"PAR1", b"\x89PNG", b"\xff\xd8\xff", b"GIF8")
_ARCHIVE_MAGIC = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")


class NotText(ShoalError):
    """The file is empty or binary. Among other files, it is skipped with a warning."""


def _looks_like_text(head: bytes, encoding: str) -> bool:
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return False
    return all(c.isprintable() or c.isspace() or c in "\u200b\u200c\u200d\xad" for c in text)


def _detect_encoding(head: bytes, fallback: str | None, path: Path) -> str:
    """Returns the encoding of a file that starts with `head`. Raises `NotText` if it is binary."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if not head.startswith(_DOCUMENT_MAGIC + _ARCHIVE_MAGIC):
        if b"\0" not in head or (fallback or "").lower().startswith(("utf-16", "utf-32")):
            return fallback or "utf-8"
        # With no byte-order mark, the zero bytes of spaces and Latin letters show the byte order.
        order = "le" if head[1::2].count(0) >= head[::2].count(0) else "be"
        for encoding in (f"utf-16-{order}", "utf-32-le", "utf-32-be"):
            if _looks_like_text(head, encoding):
                return encoding
    raise NotText(f"{path} is not a text file.\nConvert it to plain text or JSON Lines.")


@contextmanager
def _opened(path: Path, fallback: str | None) -> Iterator[tuple[IO[str], IO[bytes]]]:
    encoding = "UTF-8"
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(path.open("rb"))
            stream: Any = raw
            if raw.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.GzipFile(fileobj=raw))
            encoding = _detect_encoding(stream.read(_HEAD_BYTES), fallback, path)
            stream.seek(0)
            yield io.TextIOWrapper(stream, encoding, newline=None), raw
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            near = f" near {bytes(error.object[max(0, error.start - 20) : error.end + 8])!r}"
        other = "cp1252" if fallback is None else "NAME"
        raise ShoalError(
            f"{path} is not valid {encoding.upper()}{near}.\n"
            f"Save it as UTF-8, or name its encoding, as in data.encoding={other}."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ShoalError(f"{path} is a damaged gzip file ({error}).\nFetch it again.") from error
    except OSError as error:
        raise ShoalError(
            f"Cannot read {path}: {error.strerror}.\nMend that, or leave the file out."
        ) from error


def _split_point(text: str) -> int:
    """Returns an index near the end at which a tokenizer would split the text too.

    That is after a single line break, or else after a word.
    """
    at = len(text) - 1
    while (at := text.rfind("\n", 1, at)) > 0:
        if not text[at - 1].isspace() and not text[at + 1].isspace():
            return at + 1
    return len(text[: text.rfind(" ") + 1].rstrip()) or len(text)


def _blocks(stream: IO[str]) -> Iterator[str]:
    text = stream.read(_BLOCK).removeprefix("\ufeff")
    while more := stream.read(_BLOCK):
        cut = _split_point(text)
        yield text[:cut]
        text = text[cut:] + more
    yield text


def _record_text(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise ShoalError(
            f"{where} is not JSON ({getattr(error, 'msg', error)}).\nJSON Lines has one whole "
            "record on each line. Leave the file out with a glob such as data.path='FOLDER/*.txt', "
            "or rename it to .txt to train on it as it is."
        ) from None
    text = record.get(field) if isinstance(record, dict) else record
    if not isinstance(text, str):
        names = record.items() if isinstance(record, dict) else ()
        other = next((name for name, value in names if isinstance(value, str)), None)
        fix = "Mend or remove that line."
        if other is not None and field not in record:
            fix = f"Try data.field={other}."
        raise ShoalError(f'{where} has no text in a field "{field}".\n{fix}')
    # JSON can spell half a surrogate pair, which UTF-8 cannot; a cut-off emoji leaves one.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_pieces(
    path: Path, field: str, encoding: str | None, on_progress: Callable[[int], None]
) -> Iterator[tuple[str, bool]]:
    """Yields the file's text in pieces, with Unix line ends, and whether each starts a document.

    A plain file is one document, and a JSON Lines file has one on each line. `encoding` is for
    files that have no byte-order mark. `on_progress` gets the bytes read so far.
    """
    has_records = path.name.lower().removesuffix(".gz").endswith(_RECORD_SUFFIXES)
    found = False
    with _opened(path, encoding) as (stream, raw):
        for number, text in enumerate(stream if has_records else _blocks(stream), 1):
            if has_records:
                line = text.removeprefix("\ufeff").strip()
                text = line and _record_text(line, field, f"Line {number} of {path}")
            if text.strip() or (found and not has_records):
                yield text, has_records or not found
                found = True
            on_progress(raw.tell())
    if not found:
        raise NotText(f"{path} is empty.\nName a file that has text in it.")
