"""Finds the files that a path names: one file, a folder's tree, or the matches of a glob."""

import glob
import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.strategies.errors import ShoalError, closest
from shoal.trainer.data import hub_data
from shoal.trainer.system import own_files

_SYSTEM_FILES = re.compile(
    r"thumbs\.db|desktop\.ini|__macosx|__pycache__|@eadir|(tokens|chat|examples)-v\d|checked-images-v\d"
    r"|mlflow\.db|.*\.bak|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+",
    re.IGNORECASE,
)
_OF_A_RUN = re.compile(  # or of a sweep
    r"(config|hparams|multirun|optimization_results)\.yaml|(summary|job|timeline)(-\d+)?\.json"
    r"|(metrics|metrics_earlier|report)(-\d+)?\.(csv|html)|timeline\.png|train\.log|events\.out\..*"
    r"|checkpoints|logs|profile|wandb"
)

Paths = str | list[str]


def is_hidden(name: str) -> bool:
    """Whether a name is that of a hidden, backup or system file."""
    return name.startswith((".", "~$")) or name.endswith("~") or bool(_SYSTEM_FILES.fullmatch(name))


def is_media(path: Path) -> bool:
    """Whether its name is that of a picture, a sound or the like, which has no text to lose."""
    kind = mimetypes.guess_type(path.name)[0] or {".webp": "image/"}.get(path.suffix, "")
    return kind.startswith(("image/", "audio/", "video/", "font/"))


def is_run(folder: Path) -> bool:
    """Whether Shoal has written a run or a sweep there, or is about to."""
    is_claimed = all(os.path.exists(folder / name) for name in (".lock", "config.yaml"))
    return is_claimed or os.path.exists(folder / ".sweep.lock") or own_files.holds_run(folder)


def _is_of_a_run(path: Path) -> bool:
    return bool(_OF_A_RUN.fullmatch(path.name)) and is_run(path.parent)


def walk(folder: Path, seen: set[Path]) -> list[Path]:
    """Lists a tree's files in sorted order, without hidden ones, a run's, or those in `seen`."""
    if folder.resolve() in seen:  # a link back up the tree
        return []
    seen.add(folder.resolve())
    entries = sorted(e for e in folder.iterdir() if not (is_hidden(e.name) or _is_of_a_run(e)))
    return [
        file for entry in entries for file in (walk(entry, seen) if entry.is_dir() else [entry])
    ]


def _folders_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.is_dir() and folder.resolve() not in seen:
        seen.add(folder.resolve())
        yield folder
        for inner in (folder / name for name in sorted(glob.glob("*/", root_dir=folder))):
            if not (is_hidden(inner.name) or _is_of_a_run(inner)):
                yield from _folders_under(inner, seen)


def _matches_in(folder: Path, part: str) -> list[Path]:
    if os.path.exists(folder / part):
        return [folder / part]
    if part == "**":
        return list(_folders_under(folder, set()))
    names = glob.glob(part, root_dir=folder) or glob.glob(part.replace("[", "[[]"), root_dir=folder)
    return [folder / name for name in names]


def expand(pattern: str) -> list[Path]:
    """The matches of a glob. Unlike Python's, it takes a name that exists as it is, brackets and
    all, and enters a linked folder only once.
    """
    matches = [Path()]
    for part in Path(os.path.expanduser(pattern)).parts:
        matches = [match for folder in matches for match in _matches_in(folder, part)]
    return sorted(matches, key=str) if pattern else []


def missing(pattern: str, key: str) -> ShoalError:
    """Returns the error for a path that does not exist, with a similar name if there is one."""
    if glob.has_magic(pattern):
        return ShoalError(f"{key}={pattern} matches no file in {Path.cwd()}.\nCheck the pattern.")
    path = Path(pattern).expanduser()
    nearby = {p.name.lower(): p for p in path.parent.iterdir()} if path.parent.is_dir() else {}
    guess = closest(path.name, nearby)
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    fix = f"Try {key}={nearby[guess]}." if guess else "Name a file, a folder or a glob that does."
    return ShoalError(f"{key}={pattern} does not exist{where}.\n{fix}")


@contextmanager
def listing(fix: str = "Mend that.") -> Iterator[None]:
    """Turns a failure to list a folder into a message for the user."""
    try:
        yield
    except OSError as error:
        raise ShoalError(f"Cannot list {error.filename}: {error.strerror}.\n{fix}") from error


def find_files(patterns: Paths, key: str) -> list[Path]:
    """Returns the files that `patterns` name, each once and in a fixed order.

    Hidden files count only if they are named explicitly. `key` is the config key, for errors.
    """
    found: list[Path] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if hub_data.is_on_hub(pattern):
            found += [
                file for own in hub_data.files_by_split(pattern, key).values() for file in own
            ]
            continue
        exists, matches = os.path.exists(os.path.expanduser(pattern)), expand(pattern)
        if not matches:
            raise missing(pattern, key)
        seen: set[Path] = set()
        with listing(f"Mend that, or narrow {key}."):
            for match in matches:
                is_own = any(map(_is_of_a_run, (match, *match.parents)))
                if exists or not (is_hidden(match.name) or is_own):
                    found += walk(match, seen) if match.is_dir() else [match]
    if not found:
        raise ShoalError(f"{key}={patterns} holds no files.\nName a folder that has some.")
    return list({file.resolve(): file for file in found}.values())


def cache_folder(chosen: str | None) -> Path:
    if chosen:
        return Path(chosen).expanduser()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal"
    with suppress(OSError):  # entries of version 1 could be read by everyone
        folder.chmod(0o700)
    return folder
