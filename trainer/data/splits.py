"""Tells the training, validation and test data in a folder apart, by their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.data import hub_data
from shoal.trainer.data.files import Paths, find_files, is_media
from shoal.trainer.data.reading import Reading, notify, suffix_of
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
_ONLY_A_SPLIT = re.compile(r"[a-z]+[\W_]*(set|images|imgs|data|\d+(-of-\d+)?)?")

Splits = dict[str | None, list[Path]]


def split_named(name: str) -> str | None:
    """The split that a word of the name stands for, as in seg_train or test-00000-of-00002."""
    words = set(re.split(r"[\W\d_]+", name.lower()))
    return next((split for split, own in _WORDS.items() if words.intersection(own)), None)


def is_only_a_split(name: str) -> bool:
    """Unlike "test tube", the name says nothing but its split."""
    return split_named(name) is not None and bool(_ONLY_A_SPLIT.fullmatch(name.lower()))


def _without_descriptions(folder: Path, files: list[Path], reading: Reading) -> list[Path]:
    """Leaves out the README, scripts and pictures of a folder with records or with splits."""
    data = [file for file in files if not _ABOUT_DATA.fullmatch(file.name)]
    kept = [f for f in data if f.suffix != ".py" and (reading.is_older or not is_media(f))]
    data = kept if kept and all(map(has_records, kept)) else data
    splits = _by_split(folder, data, reading)
    if not any(map(has_records, data)) and not (TRAIN in splits and None not in splits):
        return files
    if others := sorted(set(files) - set(data)):
        names = ", ".join(dict.fromkeys(file.name for file in others))
        notify(f"Left out of {folder}, since it describes the data: {names}.")
    return data


def _spaced(name: str) -> str:
    """Writes TrainData, devset and holdout in the words that `split_named` knows."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=(set|data)\b)", "_", name)
    return re.sub(r"h[oe]ld[-_]?out", "validation", name, flags=re.IGNORECASE)


def _split_of(parts: Sequence[str]) -> str | None:
    """In training_data/test.jsonl the last name decides, and in train/test_tubes.txt the first."""
    names = list(map(_spaced, parts))
    words = [list(filter(None, map(split_named, re.split(r"[\W\d_]+", name)))) for name in names]
    sure = [split_named(name) for name in names if is_only_a_split(name.split(".")[0])]
    folders = [own[0] for own in words[:-1] if len(set(own)) == 1]  # unlike train_test_split
    return next(iter([*sure[-1:], *folders, *words[-1][-1:]]), None)


def _by_split(folder: Path, files: list[Path], reading: Reading) -> Splits:
    found: Splits = {}
    for file in files:
        parts = file.relative_to(folder).parts
        first = next(filter(None, map(split_named, parts)), None)
        found.setdefault(first if reading.is_older else _split_of(parts), []).append(file)
    return found


def _has_splits(folder: Path, found: Splits) -> bool:
    """Whether some names surely stand for splits, whatever the others are."""
    names = {
        split: [
            _spaced(part).split(".")[0] for file in files for part in file.relative_to(folder).parts
        ]
        for split, files in found.items()
    }
    held = [*names.get(VAL, ()), *names.get(TEST, ())]
    named = (n for n in (*held, *names.get(TRAIN, ())) if split_named(n))
    is_pair = TRAIN in found and bool(held) and not any(" " in name for name in named)
    return is_pair or any(map(is_only_a_split, held))


def _with_hub_splits(entries: list[str], key: str) -> Splits:
    """A data set with one split is taken whole. Any other entry counts as training data."""
    found: Splits = {}
    for entry in entries:
        own = (
            hub_data.files_by_split(entry, key)
            if hub_data.is_on_hub(entry)
            else {TRAIN: find_files(entry, key)}
        )
        for name, files in own.items():
            usual = split_named(name) or name
            split = TRAIN if len(own) == 1 else name if usual in own else usual
            found.setdefault(split, []).extend(files)
        if len(own) > 1 and TRAIN not in own and [*map(split_named, own)].count(TRAIN) != 1:
            raise ShoalError(
                f"{key}={entry} has the splits {', '.join(own)}.\n"
                f"Name the files of one, as in '{key}={entry}/**/{next(iter(own))}*'."
            )
    return found


def _find(path: Paths, key: str, reading: Reading) -> Splits:
    """Sorts the files of a data set's folder. Those of any other folder are all under None."""
    if any(map(hub_data.is_on_hub, entries := [path] if isinstance(path, str) else path)):
        return _with_hub_splits(entries, key)
    files = find_files(path, key)
    if not isinstance(path, str) or not (folder := Path(path).expanduser()).is_dir():
        return {None: files}
    found = _by_split(folder, files := _without_descriptions(folder, files, reading), reading)
    if None in found and _has_splits(folder, found):
        kinds = {suffix_of(file) for split in found if split for file in found[split]}
        strays = [
            f for f in found[None] if suffix_of(f) in kinds and not _ABOUT_DATA.fullmatch(f.name)
        ]
        if strays or reading.is_older or TRAIN not in found:
            reading.object_to(
                f"{folder} has files of splits, but {(strays or found[None])[0]} is in none.",
                "Move it away or rename it, or name the files with globs, as data.path and "
                "data.val_path.",
                "all the files are taken as one split",
            )
        else:
            names = ", ".join(file.name for file in found.pop(None)[:10])
            notify(f"Left out of {folder}, as in no split: {names}.")
    return found if TRAIN in found and None not in found else {None: files}


def all_files(path: Paths, reading: Reading) -> list[Path]:
    """Every data file that `path` names, whatever its split."""
    files = find_files(path, "data.path")
    is_folder = isinstance(path, str) and (folder := Path(path).expanduser()).is_dir()
    return _without_descriptions(folder, files, reading) if is_folder else files


def validation_files(val_path: Paths, reading: Reading) -> list[Path]:
    """Of a folder with splits, the validation or else the test files."""
    found = _find(val_path, "data.val_path", reading)
    split = next(split for split in (None, VAL, TEST, TRAIN) if split in found)
    if len(found) > 1:
        notify(f"{val_path} has splits, and only {split} is validated on.")
    return found[split]


def training_and_validation_files(
    path: Paths, val_path: Paths | None, reading: Reading
) -> tuple[list[Path], list[Path] | None]:
    """Validation files that lie among the others are not trained on."""
    found = _find(path, "data.path", reading)
    files = found.get(None) or found[TRAIN]
    val = found.get(VAL) if val_path is None else validation_files(val_path, reading)
    if found.keys() - {None, TRAIN}:
        uses = {TRAIN: "trained on"} | ({VAL: "validated on"} if val_path is None else {})
        parts = (
            f"{k} ({plural(len(v), 'file')}) is {uses.get(k or '', 'not trained on')}"
            for k, v in found.items()
        )
        notify(f"{path} has splits: {'; '.join(parts)}.")
    held_out = {file.resolve() for file in val or ()}
    if not (others := [file for file in files if file.resolve() not in held_out]):
        reading.object_to(
            "data.val_path covers all of data.path, which leaves nothing to train on.",
            "Try data.val_path=null, to hold out a part.",
            "the run is validated on its training data",
        )
    return others or files, val
