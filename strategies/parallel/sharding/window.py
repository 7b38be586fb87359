"""A window: a stretch of one micro-batch's nodes, for which some units are gathered."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.parallel.sharding.partition import Weight
from shoal.strategies.spans import Recorder


@torch.enable_grad()
def _then(token: Tensor, hook: Callable[[], object]) -> Tensor:
    """The backward pass will call `hook` after the nodes that are made from now on."""

    def call(_: Tensor) -> None:
        hook()

    (token := token.clone()).register_hook(call)
    return token


class Window:
    """`wholes` has the parameters that the modules get. `used` has those that got a gradient."""

    def __init__(self, recorder: Recorder, is_dummy: bool, is_last: bool, units: list[Any]) -> None:
        self._recorder, self._is_dummy, self._is_last = recorder, is_dummy, is_last
        self.units = units
        self.wholes: dict[Weight, nn.Parameter] = {}
        self.used: list[Weight] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # in another layout, each with its source
        self._start: Any = None

    def open(self) -> None:
        with self._recorder.span("weight exchange"):
            for unit in self.units:
                unit(lambda: None)
        self._make_wholes()

    @torch.enable_grad()
    def open_with_grad(self, token: Tensor, on_backward: Callable[["Window"], None]) -> Tensor:
        tokens = [_then(token, lambda: self._recorder.add("gradient exchange", self._start))]
        with self._recorder.span("weight exchange"):
            for unit in self.units:
                unit(tokens.append, tokens[-1])
        self._make_wholes()
        return _then(_then(tokens[-1], self._give_gradients), partial(on_backward, self))

    def _make_wholes(self) -> None:
        for unit in self.units:
            for weight, gathered in zip(unit.weights, unit.gathered(), strict=True):
                values = gathered.as_strided(weight.shape, weight.strides)
                if not values.is_contiguous():
                    values = torch.empty_like(values).copy_(gathered)
                    self._copies.append((values, gathered))
                self.wholes[weight] = nn.Parameter(values, weight.shard.requires_grad)
                weight.put(weight.as_used(self.wholes[weight]))
        self._before = list(map(_state_of, self.wholes.values()))

    def changed(self) -> Iterator[Weight]:
        """A block that changes a weight is opened, so its trial has missed these."""
        for (weight, whole), before in zip(self.wholes.items(), self._before, strict=True):
            is_moved = isinstance(weight.places[0][0], nn.RNNBase)  # by `flatten_parameters`
            yield from [weight] * (_state_of(whole) != before and not is_moved)

    @torch.enable_grad()
    def again_in_backward(self, token: Tensor, ahead: list[Any], gathers: bool) -> Tensor:
        """Has the backward pass gather the weights here, and prefetch the units `ahead`."""

        def prepare(unit: Any) -> None:
            self._start = self._start or self._recorder.mark()
            unit.set_unshard_in_backward(gathers)
            unit.set_modules_to_backward_prefetch(ahead or [unit])  # or it would choose its own
            unit.set_requires_all_reduce(self._is_last)

        token = _then(token, self._reopen) if gathers else token
        for unit in self.units:
            token = unit(partial(_then, token, partial(prepare, unit)))
        return token

    def close(self, frees: bool) -> None:
        for weight in self.wholes:
            weight.put(weight.shard)
        for copy, _ in self._copies:
            copy.untyped_storage().resize_(0)
        for unit in self.units if frees else ():
            unit.reshard()

    def _reopen(self) -> None:
        """Activation checkpointing calls the modules again."""
        self._recorder.add("weight exchange", self._start)
        for copy, gathered in self._copies:
            copy.untyped_storage().resize_(copy.nbytes)
            copy.data.copy_(gathered)
        for weight, whole in self.wholes.items():
            weight.put(weight.as_used(whole))

    def _give_gradients(self) -> None:
        """Every rank reduces the same weights, with zeros for those that it has not used."""
        self._start = self._recorder.mark()
        self.close(frees=False)
        for unit in self.units:
            terms = {}  # of the weights that every rank of the tensor axis has whole
            for index, weight in enumerate(unit.weights):
                whole = self.wholes.pop(weight)
                grad, whole.grad = None if self._is_dummy else whole.grad, None
                self.used += [weight] * (grad is not None)
                if whole.requires_grad:
                    dense = whole.new_zeros(weight.shape) if grad is None else grad.to_dense()
                    if weight.axis and not weight.cut:
                        terms[index] = dense.flatten()
                    else:
                        unit.give_gradient(index, dense)
            if terms:
                total = unit.weights[0].axis.sum(torch.cat(list(terms.values())))
                for index, grad in zip(
                    terms, total.split(list(map(len, terms.values()))), strict=True
                ):
                    unit.give_gradient(index, grad.view(unit.weights[index].shape))


def _state_of(whole: Tensor) -> tuple[int, int]:
    return compat.version_counter(whole), compat.storage_id(whole)
