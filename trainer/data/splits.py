"""Tells the training, validation and test data in a folder apart, by their names."""

import re
import warnings
from pathlib import Path

from shoal.strategies.errors import ShoalWarning, plural
from shoal.trainer.data.files import Paths, find_files
from shoal.trainer.data.records import has_records

TRAIN, VAL, TEST, UNLABELLED = "train", "validation", "test", "unlabelled"
_WORDS = {
    TRAIN: ("train", "training"),
    VAL: ("val", "valid", "validation", "dev"),
    TEST: ("test", "testing", "eval", "evaluation"),
    UNLABELLED: ("pred", "predict", "unlabeled", "unlabelled", "unsupervised"),
}
_ABOUT_DATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.\w+)?|(dataset_(infos?|dict)|state)\.json"
    r"|cache-\w+\.arrow",
    re.IGNORECASE,
)


def split_named(name: str) -> str | None:
    """The split that a word of the name stands for, as in seg_train or test-00000-of-00002."""
    words = set(re.split(r"[\W\d_]+", name.lower()))
    return next((split for split, own in _WORDS.items() if words.intersection(own)), None)


def _warn(text: str) -> None:
    warnings.warn(text, ShoalWarning, stacklevel=1)


def _by_split(folder: Path, files: list[Path]) -> dict[str | None, list[Path]]:
    """Sorts the files of a data set's folder. Those of any other folder are all under None."""
    data = [file for file in files if not _ABOUT_DATA.fullmatch(file.name)]
    if any(map(has_records, data)) and all(has_records(f) or f.suffix == ".py" for f in data):
        data = list(filter(has_records, data))  # without the script that once made them
    found: dict[str | None, list[Path]] = {}
    for file in data:
        parts = file.relative_to(folder).parts
        found.setdefault(next(filter(None, map(split_named, parts)), None), []).append(file)
    is_split = None not in found and TRAIN in found
    if not is_split and not any(map(has_records, data)):
        return {None: files}
    if others := sorted(set(files) - set(data)):
        names = ", ".join(dict.fromkeys(file.name for file in others))
        _warn(f"Left out of {folder}, since it describes the data: {names}.")
    return found if is_split else {None: data}


def _find(path: Paths, key: str) -> dict[str | None, list[Path]]:
    files = find_files(path, key)
    if isinstance(path, str) and (folder := Path(path).expanduser()).is_dir():
        return _by_split(folder, files)
    return {None: files}


def files_to_score(path: Paths, key: str) -> list[Path]:
    """The files that `path` names. Of a folder with splits, the validation or else test files."""
    found = _find(path, key)
    return next(found[split] for split in (None, VAL, TEST, TRAIN) if split in found)


def training_and_validation_files(
    path: Paths, val_path: Paths | None
) -> tuple[list[Path], list[Path] | None]:
    """Validation files that lie among the others are not trained on."""
    found = _find(path, "data.path")
    files = found.get(None) or found[TRAIN]
    val = found.get(VAL) if val_path is None else files_to_score(val_path, "data.val_path")
    if found.keys() - {None, TRAIN}:
        uses = {TRAIN: "trained on"} | ({VAL: "validated on"} if val_path is None else {})
        parts = (
            f"{k} ({plural(len(v), 'file')}) is {uses.get(k or '', 'not trained on')}"
            for k, v in found.items()
        )
        _warn(f"{path} has splits: {'; '.join(parts)}.")
    held_out = {file.resolve() for file in val or ()}
    if not (others := [file for file in files if file.resolve() not in held_out]):
        _warn("data.val_path covers all of data.path, so validation is on the training text.")
    return others or files, val
