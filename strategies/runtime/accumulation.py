"""The gradients of one optimizer step, over its accumulated batches and over the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.model.inventory import Taken, add_gradients, scale_gradients, take_gradients
from shoal.strategies.parallel.replicas.grad_sync import GradSync

# Weights, each with its hooks on a new gradient, and those that follow its accumulation.
Hooks = list[tuple[Any, dict[int, Any], dict[int, Any]]]


@contextmanager
def hooks_held(parameters: Sequence[nn.Parameter]) -> Iterator[Hooks]:
    """Takes the weights' hooks from autograd, which would call them for each micro-batch."""
    hooked = [(p, tables) for p in parameters if any(tables := compat.grad_hook_tables(p))]
    hooks: Hooks = [(p, dict(before or {}), dict(after or {})) for p, (before, after) in hooked]
    for table in (table for _, tables in hooked for table in tables if table):
        table.clear()
    try:
        yield hooks
    finally:
        for (_, tables), (_, *saved) in zip(hooked, hooks, strict=True):
            for table, own in zip(tables, saved, strict=True):
                table is None or table.update(own)


@torch.no_grad()
def accumulate(earlier: Taken, hooks: Hooks) -> None:
    """Adds `earlier` gradients to those of a whole backward pass, with hooks as autograd does."""
    hooks = [each for each in hooks if each[0].grad is not None]
    for parameter, before, _ in hooks:
        for hook in before.values():
            if (changed := hook(parameter.grad)) is not None:
                parameter.grad = changed
    add_gradients(earlier)
    for parameter, _, after in hooks:
        for hook in after.values():
            hook(parameter)


class Accumulation:
    """A mean loss counts the same in each of the `batches`, as in stock Lightning.

    A loss with a count of targets makes them weigh as one large batch. For each batch, call
    `begin`, `set_aside` once the step is recorded, `hold_back` once it has run, and `release`.
    """

    def __init__(self, batches: int) -> None:
        self.batches, self.is_first = batches, True
        self.is_partial = False  # whether the gradients so far are yet to be summed over the ranks
        self.is_hidden = False  # whether a step would find other gradients than in one process
        self._targets: Tensor | None = None
        self._parameters: Sequence[nn.Parameter] = ()
        self._earlier: Taken = []
        self._new: Taken = []
        self.hooks: Hooks = []
        self.has_hooks = False  # on any rank, in the last batch

    def begin(self, parameters: Sequence[nn.Parameter], are_used: bool) -> None:
        """Lightning keeps the last update's gradients through the next step. Here they go first,
        which saves their memory, unless they `are_used`."""
        self._parameters = parameters
        self.is_hidden = not are_used and any(p.grad is not None for p in parameters)
        if self.is_first and self.is_hidden:
            take_gradients(parameters)

    def set_aside(self, are_seen: bool, sync: GradSync | None) -> None:
        """New gradients go into the earlier ones' memory, unless a hook must tell them apart."""
        if self.is_first:
            stale = take_gradients(self._parameters)
            self._earlier = stale if are_seen else []
        elif (are_seen or self.has_hooks) and not self.is_partial:
            self._earlier = take_gradients(self._parameters)
        elif not self.is_partial:
            self.is_partial = True
            if sync is not None:
                sync.keep_one_copy()

    def hold_back(self, has_new: bool) -> None:
        """Leaves the weights what was set aside, for Lightning to zero if that is due."""
        self._new = take_gradients(self._parameters) if has_new else []
        add_gradients(self._earlier)
        self._earlier, self.is_first = [], False

    def release(self) -> None:
        earlier = take_gradients(self._parameters)
        add_gradients(self._new)
        self._new = []
        accumulate(earlier, self.hooks)

    def weight_of_target(self, count: Tensor) -> Tensor:
        """What each of this batch's `count` targets weighs. Scales the earlier gradients to fit."""
        before, count = self._targets, count.detach().to(torch.float64)
        total = self._targets = count if before is None else before + count
        weight = 1 / torch.where(total == 0, 1, total)
        if before is not None:
            held = [p.grad for p in self._parameters if p.grad is not None]
            scale_gradients([*held, *(grad for _, grad in self._earlier)], before * weight)
        return weight
