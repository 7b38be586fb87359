"""Tells whether a job's data is still what it was, so that old results do not pass for current."""

import contextlib
import glob
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from shoal.trainer.checkpoints.catalog import size_and_crc
from shoal.trainer.config.values import PATH_SUFFIXES, dotted
from shoal.trainer.system import own_files

_NAMES_FILES = (*PATH_SUFFIXES, "root", "folder", "file", "files", "tokenizer", "template")


class DataVersion(BaseModel):
    """The `data` of `job.json`."""

    paths: list[str]  # the files, folders and globs that `data.*` names
    cache: str | None = None  # a folder among them that is no data
    listing: int  # a checksum of the files' names, sizes and times, which saves reading them again
    content: int
    samples: str | None = None  # a checksum of some, for data from the user's own code

    def is_same(self, other: "DataVersion") -> bool:
        return (self.content, self.samples) == (other.content, other.samples)


def _is_output(folder: Path) -> bool:
    return (
        own_files.holds_run(folder)
        or (folder / ".sweep.lock").exists()
        or any(own_files.is_own(folder / name) for name in ("multirun.yaml", "config.yaml"))
    )


def _matches(path: str) -> list[str]:
    return [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))


def _entries(paths: Iterable[str], cache: str | None) -> Iterator[tuple[str, Path]]:
    """Yields the files, each with a name that stays if all the data is moved."""
    seen = {cache and os.path.realpath(cache)}
    for top in (Path(match) for path in paths for match in _matches(path)):
        if top.is_file():
            yield top.name, top
        for folder, children, files in os.walk(top, followlinks=True):
            is_output = Path(folder) != top and _is_output(Path(folder))
            if is_output or (real := os.path.realpath(folder)) in seen:
                children.clear()
                continue
            seen.add(real)
            children[:] = sorted(name for name in children if not name.startswith((".", "__py")))
            for file in (Path(folder, name) for name in sorted(files) if name[0] != "."):
                if file.is_file():
                    yield str(file.relative_to(top)), file


def _of_files(paths: list[str], cache: str | None, known: Iterable[DataVersion]) -> DataVersion:
    files, listing, content = list(_entries(paths, cache)), 0, 0
    for _, file in files:
        with contextlib.suppress(OSError):
            stat = file.stat()
            facts = (str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            listing = zlib.crc32(ascii(facts).encode(), listing)
    if same := next((each for each in known if each.listing == listing), None):
        return DataVersion(paths=paths, cache=cache, listing=listing, content=same.content)
    for name, file in files:
        with contextlib.suppress(OSError):  # the job itself says that it cannot be read
            content = zlib.crc32(ascii((name, size_and_crc(file))).encode(), content)
    return DataVersion(paths=paths, cache=cache, listing=listing, content=content)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def of(data: Mapping[str, Any], known: Iterable[DataVersion]) -> DataVersion:
    """The version of the files that a config's `data` names. `known` ones are not read again."""
    paths = []
    for key, value in dotted(data):
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and text and not key.endswith("cache_dir"):
                path = _absolute(text)
                paths += [path] if key.endswith(_NAMES_FILES) or os.path.isfile(path) else []
    cache = _absolute(str(data["cache_dir"])) if data.get("cache_dir") else None
    return _of_files(paths, cache, known)


def has_changed(version: DataVersion, known: list[DataVersion]) -> bool:
    """Whether the files differ now. Without any, as on another machine, they count as the same."""
    known.append(now := _of_files(version.paths, version.cache, known))
    return now.content not in (version.content, 0)


def has_newer_file(version: DataVersion, than: Path) -> bool:
    """For a job of Shoal 0.1.0, which recorded no version."""
    with contextlib.suppress(OSError):
        began = than.stat().st_mtime_ns
        files = _entries(version.paths, version.cache)
        return any(file.stat().st_mtime_ns > began for _, file in files)
    return False
