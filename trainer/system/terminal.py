"""Makes text harmless where it leaves the program, so that no message has to see to that.

A file's name or a record can hold the codes that drive a terminal, or characters that the
terminal's encoding lacks. Both are shown as Python would escape them.
"""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from rich.console import Console
from rich.segment import Segment

_PLAIN_WIDTH = 200
# Control characters but for tabs and the ends of lines, and those that reorder a line's text.
_UNSAFE = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def printable(text: str, encoding: str = "utf-8") -> str:
    text = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Styled(str):
    """A console's output, whose text is printable already, and whose codes are its own."""


class _Wrapper:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Escaping(_Wrapper):
    """Stands in for a text stream, and makes all that is written to it `printable`."""

    def write(self, text: str) -> int:
        if isinstance(text, _Styled):
            self._stream.write(text)
        else:
            start = "\r" * text.startswith("\r")  # as a library's progress bar redraws its line
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            self._stream.write(start + printable(text[len(start) :], encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))


class _ForConsole(_Wrapper):
    def write(self, text: str) -> Any:
        return self._stream.write(_Styled(text))


class _EscapingConsole(Console):
    def render(self, *args: Any, **kwargs: Any) -> Iterator[Segment]:
        for each in super().render(*args, **kwargs):
            yield each if each.control else each._replace(text=printable(each.text, self.encoding))


def plain_console(log: TextIO | None = None) -> Console:
    """A console for stdout or a log. It prints text literally, and is wide unless on a terminal."""
    file: Any = _ForConsole(log or sys.stdout)
    literal: Any = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    console = _EscapingConsole(file=file, force_terminal=False if log else None, **literal)
    if not console.is_terminal:
        console.width = _PLAIN_WIDTH
    return console


@contextlib.contextmanager
def escaping_streams() -> Iterator[None]:
    """Makes stdout and stderr `Escaping` within the block."""
    out: Any = Escaping(sys.stdout)
    err: Any = Escaping(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


@contextlib.contextmanager
def escaping_program() -> Iterator[None]:
    """As `escaping_streams`, and also for what Python prints if the block ends the program."""
    try:
        with escaping_streams():
            yield
    except SystemExit as stop:
        stop.code = printable(stop.code) if isinstance(stop.code, str) else stop.code
        raise
    except Exception:
        sys.excepthook = escaping_streams()(sys.excepthook)
        raise
