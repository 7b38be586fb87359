"""Turns the gradients of summed losses into those of the mean, over accumulated batches."""

from collections.abc import Callable

from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.model.inventory import gradients_of, take_gradients


class Accumulation:
    """The gradients of one optimizer step, which `module`'s parameters hold.

    A (sum, count) loss is divided once, by the count of all the batches. A mean loss counts the
    same for each batch, as in stock Lightning. Its count is known only after the backward passes,
    so the earlier batches' gradients are set aside meanwhile.

    `reduce` sums the gradients over the ranks and divides them by `divisor`. If `is_watched`, a
    hook reads them after every batch, so each batch is reduced and divided at once.
    """

    def __init__(
        self,
        module: nn.Module,
        batches: int,
        reduce: Callable[[], None],
        divisor: int,
        is_watched: bool,
    ) -> None:
        self._module, self._batches = module, batches
        self._reduce, self._divisor, self.is_watched = reduce, divisor, is_watched
        self._count = 0.0
        self._sets_aside, self._has_set_aside = is_watched, False
        self._earlier: list[tuple[nn.Parameter, Tensor]] = []
        take_gradients(module)

    def reduces_after_backward(self, is_accumulating: bool) -> bool:
        """Whether the gradients are reduced just as this batch's backward passes leave them."""
        return self.is_watched or not (is_accumulating or self._has_set_aside)

    def begin_batch(self) -> None:
        if self._sets_aside:
            # A reduced gradient may be a view of a buffer that the next reduction overwrites.
            taken = take_gradients(self._module)
            self._earlier = [(p, grad.clone() if self.is_watched else grad) for p, grad in taken]
            self._has_set_aside = True

    def end_batch(self, count: float, is_mean: bool, is_last: bool) -> None:
        before, self._count = self._count, self._count + count
        self._sets_aside |= is_mean
        # DDP may have reduced them already. Reducing first either way gives the same rounding.
        if reduces_first := self.reduces_after_backward(not is_last):
            self._reduce()
        if self._sets_aside:
            self._divide(count * self._batches if is_mean else self._count)
            if before and not is_mean and self._earlier:
                compat.foreach_div_([grad for _, grad in self._earlier], self._count / before)
            for parameter, grad in self._earlier:
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)
            self._earlier = []
        if is_last and not reduces_first:
            self._reduce()
        if is_last and not self._sets_aside:
            self._divide(self._count)

    def _divide(self, count: float) -> None:
        grads = [grad for _, grad in gradients_of(self._module)]
        if grads and count not in (0, self._divisor):
            compat.foreach_div_(grads, count / self._divisor)
