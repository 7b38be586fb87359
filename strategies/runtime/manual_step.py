"""A step of manual optimisation, which runs its backward passes and optimizers by itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.runtime.accumulation import Accumulation
from shoal.strategies.runtime.step import Step


class ManualStep(Step):
    """`around_backward` are called before each backward pass, and after it."""

    def __init__(self, *arguments: Any, around_backward: tuple[Callable[[], None], ...]) -> None:
        super().__init__(*arguments)
        self._before, self._after = around_backward
        self.losses: list[Tensor] = []  # that `manual_backward` has been given
        # A result that is not kept needs a copy of the weights, once an optimizer changes those.
        sizes = (weight.numel() * weight.element_size() for weight in self._engine.parameters)
        self.keeps_up_to = max(self.keeps_up_to, sum(sizes))

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Afterwards the weights have the gradients that they would have in one process."""
        if self.is_immediate:
            yield
            return
        self._agree("a backward pass")
        self._before()
        with Accumulation(1, is_first=False).batch(self._engine.parameters):
            yield
            self.sum_gradients(has_others=False)
        self._after()

    @contextmanager
    def updating(self, weights: list[Tensor]) -> Iterator[None]:
        """Wraps an optimizer's step, which is not recorded."""
        live = [*self._live(), *(node.outputs[0] for node in self._calls_with_effects())]
        with self.recorder.suspended(), self.recorder.writes.writing(weights, live):
            Absent.in_step = False
            try:
                yield
            finally:
                Absent.in_step = True
