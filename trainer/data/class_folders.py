"""Finds labelled images in a tree with a folder for each class, and warns of what it skips."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError, ShoalWarning, closest, plural
from shoal.strategies.step.seeds import derive_seed
from shoal.trainer.data.files import is_hidden, listing, missing, walk
from shoal.trainer.data.image_io import SUFFIXES

_TRAIN_NAMES = ("train", "training", "train_set", "training_set")
_VAL_NAMES = ("val", "valid", "validation", "val_set", "validation_set")
_LAYOUT_HINT = "Put each class's images in a folder of its own, as in train/cat/1.jpg."

Classes = dict[str, list[Path]]  # by name, in the order of their labels


def _warn(text: str) -> None:
    warnings.warn(text, ShoalWarning, stacklevel=1)


def _brief(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))


def _folder(path: str, key: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.exists():
        raise missing(path, key)
    if not folder.is_dir():
        raise ShoalError(f"{key}={path} is a file, not a folder.\nUnpack it. {_LAYOUT_HINT}")
    return folder


def _read_classes(folder: Path, apart_from: Path | None = None) -> Classes:
    classes: Classes = {}
    strays: list[Path] = []
    for entry in _entries(folder):
        if not entry.is_dir():
            strays.append(entry)
        elif apart_from is None or entry.resolve() != apart_from.resolve():
            # macOS stores accents in file names decomposed (NFD), and other systems do not.
            images = classes.setdefault(unicodedata.normalize("NFC", entry.name), [])
            for file in walk(entry, {folder.resolve()}):
                (images if file.suffix.lower() in SUFFIXES else strays).append(file)
    kinds = _brief([kind or "no extension" for kind in Counter(f.suffix.lower() for f in strays)])
    if not any(classes.values()):
        found = f" It has only other files ({kinds})." if strays and classes else ""
        raise ShoalError(f"{folder} has no folder with images in it.{found}\n{_LAYOUT_HINT}")
    if strays:
        _warn(
            f"Left out of {folder}: {plural(len(strays), 'file')} ({kinds}) of another type, or in "
            f"no class's folder, such as {strays[0]}."
        )
    if empty := [name for name, images in classes.items() if not images]:
        _warn(f"Folders in {folder} with no images are not classes: {_brief(empty)}.")
    return {name: images for name, images in sorted(classes.items()) if images}


def _split(classes: Classes, val_fraction: float, seed: int) -> tuple[Classes, Classes]:
    """Holds out the same fraction of each class, by file name, so that the tree can be moved."""
    train: Classes = {}
    val: Classes = {}
    for name, images in classes.items():
        order = sorted(images, key=lambda image: derive_seed(seed, name, image.name))
        held = min(len(order) - 1, max(1, round(len(order) * val_fraction))) if val_fraction else 0
        train[name], val[name] = sorted(order[held:]), sorted(order[:held])
    return train, val


def _align_classes(train: Classes, val: Classes, where: Path) -> Classes:
    """Returns `val` with the classes of `train`, in their order, so that labels match by name."""
    if unknown := [name for name in val if name not in train]:
        absent = {name.lower(): name for name in train if name not in val}
        guess = closest(unknown[0], absent)
        fix = f"Rename {unknown[0]} to {absent[guess]}" if guess else "Add them there"
        raise ShoalError(
            f"{where} has classes that the training images do not: {_brief(unknown)}.\n"
            f"{fix}, or remove them."
        )
    if lacking := [name for name in train if name not in val]:
        _warn(f"{where} has no images of {_brief(lacking)}, so validation leaves that out.")
    return {name: val.get(name, []) for name in train}


def _folders_in(folder: Path) -> set[str]:
    return (
        {entry.name for entry in _entries(folder) if entry.is_dir()} if folder.is_dir() else set()
    )


def _refuse_splits_as_classes(root: Path, val: Path | None) -> None:
    names = {n for n in _folders_in(root) if val is None or (root / n).resolve() != val.resolve()}
    inner = {name: _folders_in(root / name) for name in sorted(names)}
    for name in (name for name in inner if len(inner[name] & names) > 1):
        raise ShoalError(
            f"{root / name} has folders named after the classes, so it is no class itself.\n"
            f"Try data.val_path={root / name}, or move it away."
        )
    first, *others = [*inner.values()] or [set()]
    if len(first) > 1 and others and all(folders == first for folders in others):
        if splits := [name for name in inner if "train" in name.lower()]:
            raise ShoalError(
                f"The folders in {root} look like splits of the classes {_brief(sorted(first))}.\n"
                f"Try data.path={root / splits[0]}, with another as data.val_path."
            )
        _warn(f"The classes are {_brief(list(inner))}, not their folders: {_brief(sorted(first))}.")


def find_images(
    path: str, val_path: str | None, val_fraction: float, seed: int
) -> tuple[Classes, Classes]:
    """Returns the training and validation images, with the same classes in the same order.

    If there is no validation folder, `val_fraction` of each class is held out.
    """
    with listing():
        root = _folder(path, "data.path")
        parts = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
        train = next((parts[name] for name in _TRAIN_NAMES if name in parts), None)
        val = _folder(val_path, "data.val_path") if val_path else None
        # A folder with no folders in it is a class called "train", beside "car" and "bus".
        if train is None or not any(entry.is_dir() for entry in _entries(train)):
            if train is not None and parts.keys() <= {*_TRAIN_NAMES, *_VAL_NAMES, "test"}:
                raise ShoalError(f"{train} has no folder with images in it.\n{_LAYOUT_HINT}")
            train = root
            _refuse_splits_as_classes(root, val)
        else:
            val = val or next((parts[name] for name in _VAL_NAMES if name in parts), None)
            used = {folder.resolve() for folder in (train, val) if folder is not None}
            for folder in (folder for folder in parts.values() if folder.resolve() not in used):
                fix = " To validate on it, name it as data.val_path." if val is None else ""
                _warn(f"{folder} is not used, as {train.name}/ holds the classes.{fix}")
        classes = _read_classes(train, apart_from=val)
        if len(classes) < 2:
            [name] = classes
            fix = f"Try data.path={train / name}." if _folders_in(train / name) else _LAYOUT_HINT
            raise ShoalError(f"{train} has only one class, {name}.\n{fix}")
        if val is None:
            return _split(classes, val_fraction, seed)
        return classes, _align_classes(classes, _read_classes(val), val)


def find_images_to_score(path: str, names: Sequence[str] | None) -> Classes:
    """Returns the images for `shoal eval`, under the class `names` that the model was trained on.

    If the tree has a validation or test folder, only that is used.
    """
    with listing():
        root = _folder(path, "data.path")
        parts = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
        splits = (n for n in (*_VAL_NAMES, "test") if n in parts and n not in (names or ()))
        found = _read_classes(root := parts.get(next(splits, ""), root))
    return _align_classes({name: [] for name in names}, found, root) if names else found
