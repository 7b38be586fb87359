"""Reads labels as people write them: names, numbers, lists, or names with commas between."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shoal.strategies.errors import ShoalError, closest, plural
from shoal.trainer.data.chat.messages import Malformed, parsed
from shoal.trainer.data.reading import Reading

LabelType = Literal["class", "classes", "number"]
Label = str | list[str] | None

_SEPARATORS = re.compile(r"\s*[,;|]\s*")
_MARKS = {"0": False, "1": True, "false": False, "true": True}
_FEW = 20  # records, among which every label may well be different


def _number(text: Any) -> float | None:
    """A comma is a decimal one, unless it may be for thousands."""
    try:
        number = float(re.sub(r"^(-?\d+),(?!\d{3}$)(\d+)$", r"\1.\2", text))
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _name(value: Any) -> str:
    """A table with a gap in a column of integers writes the others as 1.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", str(value)).strip())


def label_in(value: Any, where: str) -> Label:
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL):
        try:
            value = parsed(value)
        except Malformed:
            return value.strip()
    if any(
        isinstance(each, dict | list) for each in (value if isinstance(value, list) else [value])
    ):
        raise ShoalError(f"{where} has a label with fields.\nGive it a name, a number or a list.")
    if isinstance(value, list):
        return list(map(_name, value))
    return None if value is None else _name(value) or None


def type_of(labels: Sequence[Label]) -> LabelType:
    given = [label for label in labels if label is not None]
    if any(isinstance(label, list) for label in given):
        return "classes"
    names = set(map(str, given))
    lists = (parts for name in names if (parts := _SEPARATORS.split(name))[1:])
    are_lists, numbers = any(map(names.issuperset, lists)), list(map(_number, names))
    if are_lists and None not in numbers:
        raise ShoalError(
            f"A label such as {min(n for n in names if ',' in n)} may be a number, or two "
            "classes.\n"
            "Try data.label_type=number, or data.label_type=classes."
        )
    known = [number for number in numbers if number is not None]
    is_varied = len(given) >= _FEW and 2 * len(known) > len(given)
    # The odd label that is no number is then refused by name.
    is_number = 2 * len(known) > len(names) and (is_varied or any(n % 1 for n in known))
    return "classes" if are_lists else "number" if is_number else "class"


def names_of(
    labels: Sequence[Label], kind: LabelType, classes: Sequence[str] = ()
) -> list[list[str]]:
    """Each record's classes. Lists of 0s and 1s of one length mark them by their places."""
    if kind != "classes" and any(isinstance(label, list) for label in labels):
        raise ShoalError("Some records have a list of labels.\nTry data.label_type=classes.")
    if kind != "classes":
        return [[] if label is None else [str(label)] for label in labels]
    if (width := _width_of_marks(labels)) and width == (len(classes) or width):
        return [
            [str(i) for i, mark in enumerate(own or ()) if _MARKS[mark.lower()]] for own in labels
        ]
    for name in (name for own in labels if isinstance(own, list) for name in own):
        if re.fullmatch(r"0?\.\d+", name):
            raise ShoalError(f"A list of labels has the probability {name}.\nRound them to 0 or 1.")
    return [
        own if isinstance(own, list) else [*filter(None, _SEPARATORS.split(own or ""))]
        for own in labels
    ]


def _width_of_marks(labels: Sequence[Label]) -> int:
    given = [label for label in labels if label is not None]
    are_marks = all(
        isinstance(own, list) and {*map(str.lower, own)} <= _MARKS.keys() for own in given
    )
    widths = set(map(len, given)) if are_marks else set()
    return widths.pop() if len(widths) == 1 and widths != {1} else 0


def has_separators(classes: Sequence[str]) -> bool:
    return any(map(_SEPARATORS.search, classes))


def classes_in(labels: Sequence[Label], kind: LabelType, reading: Reading) -> list[str]:
    """In the order of their numbers, or else of their names."""
    if kind == "classes" and (width := _width_of_marks(labels)):
        return list(map(str, range(width)))
    counts = Counter(name for own in names_of(labels, kind) for name in own)
    are_numbers = None not in map(_number, counts)
    if len(counts) < 2 and kind == "class":
        raise ShoalError(
            f"The data has {plural(len(counts), 'class', 'classes')}, and so nothing to tell "
            "apart.\n"
            "Check data.label_field."
        )
    if counts.total() >= _FEW and 2 * len(counts) > counts.total():
        fix = "Try data.label_type=number." if are_numbers else "Check data.label_field."
        cause = f"{plural(counts.total(), 'label')} name {len(counts):,} different classes."
        reading.object_to(cause, fix, "each is a class")
    spellings: dict[str, str] = {}
    for name in counts:
        if (first := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            cause = f"The labels {first!r:.40} and {name!r:.40} differ only in their spelling."
            reading.object_to(cause, "Spell them alike.", "they are two classes")
    return sorted(counts, key=lambda name: _number(name) or 0) if are_numbers else sorted(counts)


def targets_of(labels: Sequence[Label], kind: LabelType, classes: list[str]) -> list[Any]:
    """A number, a class's place or a list of places for each record. None if it has no label."""
    names, places = (
        names_of(labels, kind, classes),
        {name: place for place, name in enumerate(classes)},
    )
    for name in (name for own in names for name in own):
        if kind == "number" and _number(name) is None:
            raise ShoalError(
                f"The label {name!r:.40} is no number.\nMend it, or try data.label_type=class."
            )
        if kind != "number" and name not in places:
            raise ShoalError(
                f"The label {name!r:.40} is none of the run's classes.\n"
                f"Rename it, as to {closest(name, classes) or classes[0]}, or remove its records."
            )
    if kind == "classes":
        return [[places[name] for name in own] for own in names]
    return [(_number if kind == "number" else places.get)(own[0]) if own else None for own in names]


def as_array(targets: Sequence[Any], kind: LabelType, classes: int) -> NDArray[Any]:
    if kind != "classes":
        return np.array(targets, np.int64 if kind == "class" else np.float32)
    marks = np.zeros((len(targets), classes), np.float32)
    for row, places in zip(marks, targets, strict=True):
        row[places] = 1
    return marks
