"""Text that leaves the program cannot drive a terminal, nor fail on its encoding."""

import io
import json
import sys
from pathlib import Path

import pytest
from commands import shell, shoal
from rich.table import Table

from shoal.trainer.system.terminal import escaping_streams, plain_console, printable

NASTY = "a\x1b[2J\x9b\x08\u202eb"
SHOWN = r"a\x1b[2J\x9b\x08\u202eb"


def test_only_what_is_harmful_is_escaped():
    assert printable(f"{NASTY}\r.\udc80") == rf"{SHOWN}\r.\udc80"
    assert printable("é你\t👩‍🔬\r\n") == "é你\t👩‍🔬\r\n"
    assert printable("é你", "latin-1") == r"é\u4f60"


def test_a_console_keeps_its_own_colours_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    (table := Table("x", box=None)).add_row("\x1b[31mé")
    with escaping_streams():
        print(NASTY, "é")
        plain_console().print("\x1b[31m你", style="yellow")
        plain_console().print(table)
    terminal.seek(0)
    printed, styled, _, row = terminal.read().splitlines()
    assert (printed, styled) == (rf"{SHOWN} \xe9", "\x1b[33m\\x1b[31m\\u4f60\x1b[0m")
    assert row.strip().startswith(r"\x1b[")


@pytest.mark.parametrize("command", ["report", "generate", "train", "nonsense"])
def test_an_error_is_escaped(command, scratch):
    assert SHOWN in shoal(command, NASTY).err


def test_a_traceback_is_escaped():
    code = "from shoal.trainer.system.terminal import escaping_program as e\n"
    assert (
        SHOWN in shell(sys.executable, "-c", f"{code}with e(): raise OSError({NASTY!r})").err[-40:]
    )


def test_the_reports_are_escaped(scratch):
    (run := Path("runs", NASTY)).mkdir(parents=True)
    summary = {"format_version": 1, "status": "failed", "steps": 0, "error": NASTY}
    (run / "summary.json").write_text(json.dumps(summary))
    texts = [shoal("report runs").out, *(p.read_text() for p in Path("runs").glob("report.*"))]
    assert [text.count(SHOWN) for text in texts] == [2, 2, 2]
