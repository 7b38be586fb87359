"""Finds labelled images in a tree with a folder for each class, and warns of what it skips."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shoal.strategies.errors import ShoalError, closest, plural
from shoal.strategies.seeds import derive_seed
from shoal.trainer.data import holdout
from shoal.trainer.data.files import is_hidden, is_run, listing, missing, walk
from shoal.trainer.data.image_io import SUFFIXES
from shoal.trainer.data.reading import notify
from shoal.trainer.data.splits import TEST, TRAIN, UNLABELLED, VAL, is_only_a_split, split_named

_HASHED = 1 << 14  # bytes of an image
_LAYOUT_HINT = "Put each class's images in a folder of its own, as in train/cat/1.jpg."

Classes = dict[str, list[Path]]  # by name, in the order of their labels


def _brief(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def _holds_runs(folder: Path) -> bool:
    """Whether it is a run's folder, or the one in which runs are made by default."""
    is_default = folder.name == "runs" and folder.is_dir()
    return folder.is_dir() and (
        is_run(folder) or (is_default and any(map(is_run, folder.iterdir())))
    )


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not is_hidden(entry.name))
    return sorted(entry for entry in entries if not _holds_runs(entry))


def _folder(path: str, key: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.exists():
        raise missing(path, key)
    if not folder.is_dir():
        raise ShoalError(f"{key}={path} is a file, not a folder.\nUnpack it. {_LAYOUT_HINT}")
    return folder


def _unwrapped(folder: Path) -> Path:
    """Goes down through folders that unpacking has doubled, as in seg_train/seg_train."""
    while [folder.name] == sorted(_folders_in(folder)) and not (folder / folder.name).is_symlink():
        folder /= folder.name
    return folder


def _with_the_same_classes(root: Path) -> list[str]:
    """The folders in `root` that each hold the same two or more folders, and so are splits."""
    inner = {name: frozenset(_folders_in(_unwrapped(root / name))) for name in _folders_in(root)}
    counts = Counter(folders for folders in inner.values() if len(folders) > 1)
    widest = max(counts, key=len, default=frozenset())
    alike = sorted(name for name, folders in inner.items() if len(folders & widest) > 1)
    is_repeated = counts[widest] > 1 or any(split_named(name) == TRAIN for name in alike)
    return alike if is_repeated and len(alike) > max(1, len(inner) / 2) else []


def _split_folders(root: Path, is_older: bool = False) -> dict[str, Path]:
    """The folder of each split in `root` that has class folders in it.

    A name such as seg_train counts only if all the folders have such names, or the same classes.
    """
    names = sorted(_folders_in(root), key=lambda name: (not is_only_a_split(name), name))
    alike = [] if is_older else _with_the_same_classes(root)
    all_are = all(map(split_named, names))
    found: dict[str, Path] = {}
    for name in (name for name in names if all_are or name in alike or is_only_a_split(name)):
        if _folders_in(folder := _unwrapped(root / name)):
            found.setdefault(split_named(name) or name, folder)
    others = [name for name in found if name not in (TRAIN, VAL, TEST, UNLABELLED)]
    if TRAIN in found and VAL not in found and len(others) == 1:  # such as holdout
        found[VAL] = found.pop(others[0])
    return found


def _without_unlabelled(classes: Classes, folder: Path) -> Classes:
    """Leaves out a folder such as test/ that lies beside the classes. train/ may be a class."""
    others = [name for name in classes if is_only_a_split(name) and split_named(name) != TRAIN]
    if not others or len(classes) - len(others) < 2:
        return classes
    notify(
        f"{folder / others[0]} is taken for unlabelled images, and left out. If it is a class, "
        "rename it."
    )
    return {name: images for name, images in classes.items() if name not in others}


def _read_classes(folder: Path, apart_from: Path | None = None) -> Classes:
    classes: Classes = {}
    strays: list[Path] = []
    for entry in _entries(folder):
        if not entry.is_dir():
            strays.append(entry)
        elif apart_from is None or not apart_from.resolve().is_relative_to(entry.resolve()):
            # macOS stores accents in file names decomposed (NFD), and other systems do not.
            images = classes.setdefault(unicodedata.normalize("NFC", entry.name), [])
            for file in walk(entry, {folder.resolve()}):
                (images if file.suffix.lower() in SUFFIXES else strays).append(file)
    kinds = _brief([kind or "no extension" for kind in Counter(f.suffix.lower() for f in strays)])
    if not any(classes.values()):
        found = f" It has only other files ({kinds})." if strays and classes else ""
        raise ShoalError(f"{folder} has no folder with images in it.{found}\n{_LAYOUT_HINT}")
    if strays:
        notify(
            f"Left out of {folder}: {plural(len(strays), 'file')} ({kinds}) of another type, or in "
            f"no class's folder, such as {strays[0]}."
        )
    if empty := [name for name, images in classes.items() if not images]:
        notify(f"Folders in {folder} with no images are not classes: {_brief(empty)}.")
    return {name: images for name, images in sorted(classes.items()) if images}


def _hash_of(image: Path) -> int:
    with image.open("rb") as file:
        return holdout.hash_of(file.read(_HASHED) + b"%d" % image.stat().st_size)


def _split(classes: Classes, fraction: float, seed: int, by: str) -> tuple[Classes, Classes]:
    """Holds out about the same fraction of each class, wherever the tree lies."""
    val: Classes = {}
    for name, images in classes.items():
        if by == "content" or not fraction:
            hashes = [_hash_of(image) if fraction else 0 for image in images]
            val[name] = list(itertools.compress(images, holdout.held_out(hashes, fraction)))
        else:
            order = sorted(images, key=lambda image: derive_seed(seed, name, image.name))
            val[name] = sorted(order[: min(len(order) - 1, max(1, round(len(order) * fraction)))])
    return {name: sorted({*images} - {*val[name]}) for name, images in classes.items()}, val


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
        notify(f"{where} has no images of {_brief(lacking)}, so validation leaves that out.")
    return {name: val.get(name, []) for name in train}


def _folders_in(folder: Path) -> set[str]:
    return (
        {entry.name for entry in _entries(folder) if entry.is_dir()} if folder.is_dir() else set()
    )


def _refuse_splits_as_classes(root: Path, val: Path | None, is_older: bool) -> None:
    names = {n for n in _folders_in(root) if val is None or (root / n).resolve() != val.resolve()}
    inner = {name: _folders_in(root / name) for name in sorted(names)}
    for name in (name for name in inner if len(inner[name] & names) > 1):
        raise ShoalError(
            f"{root / name} has folders named after the classes, so it is no class itself.\n"
            f"Try data.val_path={root / name}, or move it away."
        )
    if not is_older and (alike := _with_the_same_classes(root)):
        inside = _brief(sorted(_folders_in(_unwrapped(root / alike[0]))))
        raise ShoalError(
            f"The folders in {root} each hold {inside}, so they look like splits, but none is "
            f"named train.\nTry data.path={root / alike[0]}, with another as data.val_path. If "
            "they are the classes, move the images up into them."
        )


def find_images(
    path: str, val_path: str | None, val_fraction: float, seed: int, by: str
) -> tuple[Classes, Classes]:
    """Returns the training and validation images, with the same classes in the same order.

    If there is no validation folder, `val_fraction` of each class is held out.
    """
    with listing():
        root = _unwrapped(_folder(path, "data.path"))
        splits, names = _split_folders(root, by == "position"), sorted(_folders_in(root))
        val = _unwrapped(_folder(val_path, "data.val_path")) if val_path else None
        if (train := splits.get(TRAIN)) is None:
            named = [name for name in names if split_named(name) == TRAIN]
            if named and all(map(split_named, names)):
                raise ShoalError(
                    f"{root / named[0]} has no folder with images in it.\n{_LAYOUT_HINT}"
                )
            _refuse_splits_as_classes(train := root, val, is_older=by == "position")
            classes = _without_unlabelled(_read_classes(root, apart_from=val), root)
        else:
            val = val or splits.get(VAL)
            used = [folder.resolve() for folder in (train, val) if folder is not None]
            for folder in (root / name for name in names):
                if not any(each.is_relative_to(folder.resolve()) for each in used):
                    has_labels = val is None and _folders_in(_unwrapped(folder))
                    fix = " To validate on it, name it as data.val_path." if has_labels else ""
                    notify(f"{folder} is not used, as {train.name}/ holds the classes.{fix}")
            classes = _read_classes(train, apart_from=val)
        if len(classes) < 2:
            [name] = classes
            fix = f"Try data.path={train / name}." if _folders_in(train / name) else _LAYOUT_HINT
            raise ShoalError(f"{train} has only one class, {name}.\n{fix}")
        if val is None:
            return _split(classes, val_fraction, seed, by)
        return classes, _align_classes(classes, _read_classes(val), val)


def find_images_to_score(path: str, names: Sequence[str] | None) -> Classes:
    """Returns the images for `shoal eval`, under the class `names` that the model was trained on.

    If the tree has a validation or test folder, only that is used.
    """
    with listing():
        splits = _split_folders(top := (root := _unwrapped(_folder(path, "data.path"))))
        own = (splits.get(split) for split in (VAL, TEST))
        root = next((each for each in own if each and each.name not in (names or ())), root)
        if others := [
            n for n in sorted(_folders_in(top)) if root != top and not root.is_relative_to(top / n)
        ]:
            notify(f"Only {root} is scored, and not {_brief(others)}. Name another as data.path.")
        found = _read_classes(root)
        if not found.keys() <= set(names or ()):
            found = _without_unlabelled(found, root)
    return _align_classes({name: [] for name in names}, found, root) if names else found
