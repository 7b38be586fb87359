"""Tells the files that Shoal wrote from the user's of the same name, and replaces only its own.

A file is known by how it starts, and not by a list that Shoal keeps. So that also holds for what
earlier releases wrote, and for a run that was copied.
"""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shoal.strategies.errors import ShoalError
from shoal.trainer.system.files import move_to_new, partial_file

_HEAD = 1 << 20  # bytes
_VERSIONED = rb'\{\s*"format_version": \d+,\s*'
# A run's config lists every key, of which nobody's own sets all of these.
_CONFIG_KEYS = (b"model", b"run_dir", b"resume", b"init_from", b"keep_checkpoints", b"  timeout_s")
_STARTS = {
    "summary.json": _VERSIONED + rb'"status": "(finished|failed|interrupted)",\s*"steps"',
    "job.json": _VERSIONED + rb'"overrides": \{',
    "plan.json": _VERSIONED + rb'"ranks": \d+,\s*"memory_limit"',
    "config.yaml": b"".join(rb"(?=.*^%s:)" % key for key in _CONFIG_KEYS),
    "hparams.yaml": rb"(?=.*^strategy: )(?=.*^trainer\.devices: )",
    "metrics.csv": rb"(?=([^\n]*,)?step[,\r\n])([^\n]*,)?(train|val|perf)/",
    "timeline.json": rb'\{"traceEvents": \[\{"name": "process_name", [^\n]{0,80}"rank 0"',
    "timeline.png": rb"\x89PNG.{12}\0\0\x05\x28.{0,40}Software\0Matplotlib",  # 1,320 pixels wide
    "report.csv": rb"(\xef\xbb\xbf)?run,([^\n]*,)?status,[^\n]*,reason\r\n",
    "report.html": rb"<!doctype html>\n[^\n]{0,200}<title>Shoal report: ",
    "multirun.yaml": rb"hydra:\n.*shoal\.trainer\.sweeps\.jobs\.NoteFolder",
    "optimization_results.yaml": rb"name: \w+\n(best_params|solutions):",
    ".lock": rb"\Z",
}


def is_own(path: Path, kind: str | None = None) -> bool:
    """Whether Shoal wrote the file. `kind` is the usual name of such a file, if it has another."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return bool(re.match(b"(?sm)" + _STARTS[kind or path.name], file.read(_HEAD)))
    return False


def is_foreign(path: Path, kind: str | None = None) -> bool:
    return os.path.lexists(path) and not is_own(path, kind)


def in_the_way(path: Path, key: str = "run_dir") -> ShoalError:
    return ShoalError(
        f"Shoal needs the name {path}, and never changes a file that it did not write.\n"
        f"Move that file, or try another {key}."
    )


def numbered(path: Path) -> Iterator[Path]:
    """Yields `path`, and then NAME-2.SUFFIX and so on."""
    yield path
    yield from (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(2))


def publish(path: Path, content: str | bytes, kind: str | None = None) -> Path:
    """Writes a file atomically, in place of Shoal's own earlier one. Returns where.

    If another's file has the name, that stays, and this one gets a number.
    """
    data = content.encode() if isinstance(content, str) else content
    kind = kind or path.name
    for target in (each for each in numbered(path) if not is_foreign(each, kind)):
        with suppress(FileExistsError):
            with partial_file(target, is_new=not is_own(target, kind)) as partial:
                partial.write_bytes(data)
            break
    return target


def set_aside(path: Path, name: str) -> None:
    """Renames a file to `name`, or to the first numbered variant of it that is free."""
    for target in numbered(path.with_name(name)):
        with suppress(FileExistsError):
            return move_to_new(path, target)


def detour_notices(wanted: Path, written: Path) -> list[str]:
    """The notice, if any, that `publish` had to take another name."""
    text = f"Shoal did not write {wanted}, so that stays as it is. Shoal's is {written.name}."
    return [text] if written != wanted else []


def holds_run(folder: Path) -> bool:
    """Whether a run has left more than its config in the folder."""
    has_results = any(is_own(folder / name) for name in ("summary.json", "job.json"))
    has_state = any(folder.glob("checkpoints/step_*/checkpoint.json"))
    has_log = (folder / "train.log").exists() and (folder / "logs" / "rank0.log").exists()
    return has_results or has_state or has_log
