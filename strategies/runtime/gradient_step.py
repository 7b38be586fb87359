"""Steps whose own code runs backward passes, uses the weights' gradients, or calls optimizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.inventory import take_gradients
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.runtime.accumulation import Accumulation, Hooks, accumulate, hooks_held
from shoal.strategies.runtime.step import Step


class GradientStep(Step):
    """Gives the step's code the gradients that one process would have.

    `around_backward` are called before each backward pass, and after it. Only a training step
    under automatic optimisation has an `accumulation`.
    """

    def __init__(
        self,
        *arguments: Any,
        around_backward: tuple[Callable[[], None], ...],
        accumulation: Accumulation | None = None,
    ) -> None:
        super().__init__(*arguments)
        (self._before, self._after), self.accumulation = around_backward, accumulation
        self.hooks: Hooks = []
        self._zeroed: set[int] = set()  # the ids of weights whose gradients the step has replaced

    def __enter__(self) -> Any:
        super().__enter__()
        if self.accumulation is not None or not self.is_immediate:
            self.hooks = self._stack.enter_context(hooks_held(self._engine.trained))
        self.agreement.has_hooks = bool(self.hooks)
        return self

    def use_gradient(self, tensor: Tensor, is_replaced: bool) -> None:
        if (own := self.accumulation) is None or id(tensor) not in self._engine.trained_ids:
            return
        self.agreement.uses_gradients = True
        if is_replaced:
            self._zeroed.add(id(tensor))
        if own.is_hidden and id(tensor) not in self._zeroed:
            raise ShoalError(
                f"The step reads {self.recorder.cause('the gradient of a weight')}, which Shoal "
                "has not kept, since no earlier step has read one.\nRead it in the first step too, "
                "or in on_before_optimizer_step."
            )

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        if self.is_immediate and not self.hooks:
            yield
            return
        self._agree("a backward pass")
        self._before()
        if self.accumulation is not None and self.accumulation.is_partial:
            self.accumulation.is_partial = False
            self.sum_gradients(has_others=True)
        earlier = take_gradients(self._engine.trained)
        yield
        self.sum_gradients(has_others=False)
        accumulate(earlier, self.hooks)
        self._after()


class ManualStep(GradientStep):
    """A step of manual optimisation."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.losses: list[Tensor] = []  # that `manual_backward` has been given
        # A result that is not kept needs a copy of the weights, once an optimizer changes those.
        sizes = (weight.numel() * weight.element_size() for weight in self._engine.parameters)
        self.keeps_up_to = max(self.keeps_up_to, sum(sizes))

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
