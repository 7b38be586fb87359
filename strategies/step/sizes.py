"""Recognises a micro-batch's size among the plain Python numbers of a step.

`x.shape[0]` is tracked exactly. But `len(x)` and `0.5 / n` give numbers that nothing can mark, and
a sum that is scaled by one of those is really a mean.
"""

import dis
import inspect
import itertools
import math
import operator
from collections.abc import Sequence

import torch

from shoal.strategies.step import formulas
from shoal.strategies.step.formulas import Formula


def _in_source(number: float) -> tuple[bool, bool]:
    """Whether the user's running function has this literal, and if it is this very operand."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("shoal.strategies.", "torch.")):
        frame = frame.f_back
    if frame is None or number not in frame.f_code.co_consts:
        return False, False
    before, index, operation = frame.f_code.co_code[frame.f_lasti - 2 : frame.f_lasti + 1]
    is_direct = (dis.opname[before], dis.opname[operation]) == ("LOAD_CONST", "BINARY_OP")
    return True, is_direct and frame.f_code.co_consts[index] == number


class Sizes:
    """What one pass has read of the sizes of its `samples`."""

    def __init__(self, samples: int) -> None:
        self.guesses: list[float] = []  # the numbers that may as well have been constants
        self.selected: set[int] = set()  # the lengths of what masks have selected
        self.was_read = self.was_just_read = False
        self.has_length = False  # whether the step may have a size as a plain integer
        self._samples = samples
        self._summed = {samples}
        self._sure: set[float] = set()
        self._literals: set[float] = set()
        self._is_written_out: dict[float, bool] = {}  # at each of its uses, as in `x / 2`

    def grows(self, size: int) -> bool:
        """Whether a first dimension of this size is taken to grow with the samples."""
        return not size % self._samples or size in self.selected

    def note_read(self, by_len: bool) -> None:
        self.was_read = self.was_just_read = True
        self.has_length |= by_len

    def note_sum(self, shape: Sequence[int]) -> None:
        self._summed.update(itertools.accumulate(shape, operator.mul))

    def note_operand(self, number: float) -> None:
        is_literal, is_direct = _in_source(number)
        self._is_written_out[number] = is_direct and self._is_written_out.get(number, True)
        if is_literal:
            self._literals.add(number)
        elif self.was_just_read:
            self._sure.add(number)

    def _count_in(self, kind: str, number: float) -> float | None:
        count = abs(number if kind == "div" or not number else 1 / number)
        if not count or not math.isclose(count, round(count / self._samples) * self._samples):
            return None
        may_be_size = self.has_length or (self.was_read and isinstance(number, float))
        if not may_be_size or self._is_written_out.get(number):
            return None
        is_whole, is_literal = round(count) in self._summed, number in self._literals
        if is_literal and not is_whole and self._samples > 1:
            return None
        if is_literal or not (number in self._sure or (is_whole and self.was_read)):
            self.guesses.append(number)
        return None if is_literal and isinstance(number, float) else count

    def _as_mean(self, formula: Formula) -> Formula:
        if formula.degree <= 0 or not formula.parts:
            return formula
        for i, part in enumerate(formula.parts if formula.kind in ("div", "mul") else ()):
            is_number = part.kind == "divisor" or (part.kind, formula.kind) == ("constant", "mul")
            if is_number and (count := self._count_in(formula.kind, part.value)):
                total = Formula("total", value=count)
                mean = formulas.operation("div", torch.div, formula.parts[1 - i], total)
                return mean if part.value > 0 else formulas.operation("neg", torch.neg, mean)
        return Formula(formula.kind, tuple(map(self._as_mean, formula.parts)), formula.value)

    def resolved(self, formula: Formula) -> Formula:
        """The formula as a mean, if each of its sums is scaled by what looks like a count."""
        return mean if (mean := self._as_mean(formula)).degree == 0 else formula
