"""The numbers that `item` and `shape` give in a step, which keep their formulas in arithmetic."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

from shoal.strategies.step.formulas import Formula

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}


class Tracked:
    """A number whose formula a `FormulaTracker` has. Once that is gone, it is an ordinary one."""

    plain: type
    tracker: Callable[[], Any]

    def __reduce__(self) -> Any:
        return self.plain, (self.plain(self),)

    def __float__(self) -> float:
        number: float = vars(self.plain)["__float__"](self)  # Python allows no subclass here
        if tracker := self.tracker():
            tracker.numbers[id(number)] = number, tracker.formula_of(self)
        return number

    def __lt__(self, other: Any) -> Any:
        if (is_less := self.plain(self) < other) is True and (tracker := self.tracker()):
            tracker.note_floor(self, other)  # as in `max(count, 1)`
        return is_less


class _Int(Tracked, int):
    plain = int


class _Float(Tracked, float):
    plain = float


def _method(name: str, is_reflected: bool) -> Callable[[Tracked, Any], Any]:
    function = getattr(operator, name)

    def method(self: Tracked, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        if (tracker := self.tracker()) is None:
            return function(*map(untracked, operands))
        return tracker.on_numbers(_ARITHMETIC[name], function, *operands)

    return method


def _losing(name: str) -> Callable[..., Any]:
    """A method of `int` that gives a plain number, which may still be a size."""

    def method(self: Tracked, *other: Any) -> Any:
        if tracker := self.tracker():
            tracker.sizes.has_length = True
        return vars(int)[name](self, *other)

    return method


for _name in ("__int__", "__floordiv__"):
    setattr(_Int, _name, _losing(_name))
for _name in _ARITHMETIC:
    setattr(Tracked, f"__{_name}__", _method(_name, False))
    setattr(Tracked, f"__r{_name}__", _method(_name, True))


def untracked(value: Any) -> Any:
    return value.plain(value) if isinstance(value, Tracked) else value


def tracked(value: Any, formula: Formula, tracker: Any) -> Any:
    if type(value) not in (int, float):
        return value
    number = (_Int if type(value) is int else _Float)(value)
    number.tracker = weakref.ref(tracker)
    tracker.numbers[id(number)] = number, formula
    return number
