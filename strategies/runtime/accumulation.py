"""The gradients of one optimizer step, over its accumulated batches and over the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.model.inventory import add_gradients, scale_gradients, take_gradients


class Accumulation:
    """A mean loss counts the same in each of the `batches`, as in stock Lightning.

    A loss with a count of targets makes them weigh as one large batch.
    """

    def __init__(self, batches: int, is_first: bool = True) -> None:
        self.batches = batches
        self._targets: Tensor | None = None
        self._parameters: Sequence[nn.Parameter] = ()
        self._earlier: list[tuple[nn.Parameter, Tensor]] = []
        self.is_first, self.is_reduced = is_first, not is_first

    @contextmanager
    def batch(self, parameters: Sequence[nn.Parameter]) -> Iterator[bool]:
        """Yields whether a weight has hooks. Those need each batch's gradients by themselves.

        They are called once, after the block, and not for each micro-batch. Set `is_reduced` within
        the block if the ranks have summed this batch's gradients.
        """
        hooked = [(p, tables) for p in parameters if any(tables := compat.grad_hook_tables(p))]
        hooks = [(p, [dict(table or {}) for table in tables]) for p, tables in hooked]
        self._parameters = parameters
        if self.is_first:
            take_gradients(parameters)
        self._earlier = take_gradients(parameters) if self.is_reduced else []
        for table in (table for _, tables in hooked for table in tables if table):
            table.clear()
        try:
            yield bool(hooked)
        finally:
            for (_, tables), (_, saved) in zip(hooked, hooks, strict=True):
                for table, own in zip(tables, saved, strict=True):
                    table is None or table.update(own)
        self._call_hooks([(p, *saved) for p, saved in hooks if p.grad is not None])
        self.is_first = False

    @torch.no_grad()
    def _call_hooks(self, hooks: list[tuple[Any, Any, Any]]) -> None:
        for parameter, before, _ in hooks:
            for hook in before.values():
                if (changed := hook(parameter.grad)) is not None:
                    parameter.grad = changed
        add_gradients(self._earlier)
        self._earlier = []
        for parameter, _, after in hooks:
            for hook in after.values():
                hook(parameter)

    def weight_of_target(self, count: Tensor) -> Tensor:
        """What each of this batch's `count` targets weighs. Scales the earlier gradients to fit."""
        before, count = self._targets, count.detach().to(torch.float64)
        total = self._targets = count if before is None else before + count
        weight = 1 / torch.where(total == 0, 1, total)
        if before is not None:
            held = [p.grad for p in self._parameters if p.grad is not None]
            scale_gradients([*held, *(grad for _, grad in self._earlier)], before * weight)
        return weight
