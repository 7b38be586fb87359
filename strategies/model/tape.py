"""A tape: some calls on tensors, recorded so that they can be made again on other tensors."""

import copy
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.data.batches import tensors_in

_NEVER_TAPED = glue.READS_TYPE | glue.READS_SHAPE | {"grad", "backward"}


@dataclass(frozen=True)
class _Slot:
    index: int


def _as_it_is(value: Any) -> Any:
    """Copies a key-value cache of transformers, which a call adds to, but not its tensors."""
    if type(value) is list:
        return list(map(_as_it_is, value))
    if type(value) is dict:
        return {key: _as_it_is(item) for key, item in value.items()}
    if not hasattr(type(value), "get_seq_length"):
        return value
    vars(cache := copy.copy(value)).update(_as_it_is(vars(value)))
    return cache


@dataclass
class Call:
    function: Callable[..., Any]
    leaves: list[Any]  # of `(args, kwargs)`, with a `_Slot` for each tensor
    structure: Any
    results: list[int]  # the slots of the result's tensors
    grad_enabled: bool
    autocast: torch.dtype | None


class Tape:
    """Numbers each tensor that its calls take or give, and holds none of them.

    `on_input` is called with the number of each tensor that came from elsewhere, and that tensor,
    before the call that first takes it.
    """

    def __init__(self, device: torch.device, on_input: Callable[[int, Tensor], None]) -> None:
        self.calls: list[Call] = []
        self.slots: glue.TensorMap[int] = glue.TensorMap()
        self._device = device.type
        self._on_input = on_input
        self._inputs: set[int] = set()
        self._count = 0

    def _slot_of(self, tensor: Tensor, is_input: bool) -> int:
        if (slot := self.slots.get(tensor)) is None:
            slot = self.slots[tensor] = self._count
            self._count += 1
            if is_input:
                self._inputs.add(slot)
                self._on_input(slot, tensor)
        return slot

    def _has_made(self, tensor: Tensor) -> bool:
        return (slot := self.slots.get(tensor)) is not None and slot not in self._inputs

    def _autocast(self) -> torch.dtype | None:
        enabled = torch.is_autocast_enabled(self._device)
        return torch.get_autocast_dtype(self._device) if enabled else None

    def begin(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        leaves, structure = compat.tree_flatten((args, kwargs))
        leaves = [
            _Slot(self._slot_of(x, True)) if isinstance(x, Tensor) else _as_it_is(x) for x in leaves
        ]
        self.calls.append(
            Call(function, leaves, structure, [], torch.is_grad_enabled(), self._autocast())
        )

    def end(self, result: Any) -> None:
        self.calls[-1].results = [self._slot_of(tensor, False) for tensor in tensors_in(result)]

    def close(self) -> None:
        """Forgets the recorded tensors, which `torch.utils.swap_tensors` would otherwise refuse."""
        self.slots, self._on_input = glue.TensorMap(), lambda slot, tensor: None

    def continues_with(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether a glue operation builds on the tape's results, and could be repeated safely."""
        if name in _NEVER_TAPED or glue.is_random(name):
            return False
        if written := glue.written_by(name, args, kwargs):
            return all(map(self._has_made, written))
        made = (tensor for tensor in glue.operands(args, kwargs) if self._has_made(tensor))
        with glue.outside_glue(TorchFunctionMode):
            return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in made)

    def add_op(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Records an operation that `continues_with` allowed, unless no gradient goes through."""
        differentiable = (t for t in glue.operands([result]) if t.grad_fn is not None)
        with glue.outside_glue(TorchFunctionMode):
            if glue.written_by(name, args, kwargs) or next(differentiable, None) is not None:
                self.begin(func, args, kwargs)
                self.end(result)

    def play(
        self,
        inputs: Mapping[int, Tensor],
        first: Callable[..., Any] | None = None,
        wanted: Container[int] = (),
    ) -> dict[int, Tensor]:
        """Makes the calls again, the first with the function `first`. Returns the slots' tensors.

        Those that a later call has consumed are dropped as it goes, unless they are `wanted`.
        """
        values = dict(inputs)
        last_use = {
            leaf.index: number
            for number, call in enumerate(self.calls)
            for leaf in call.leaves
            if isinstance(leaf, _Slot) and leaf.index not in wanted
        }
        for number, call in enumerate(self.calls):
            leaves = [
                values[x.index] if isinstance(x, _Slot) else _as_it_is(x) for x in call.leaves
            ]
            args, kwargs = compat.tree_unflatten(leaves, call.structure)
            with self._state_of(call):
                result = (first if first and not number else call.function)(*args, **kwargs)
            values.update(zip(call.results, tensors_in(result), strict=False))
            del leaves, args, kwargs, result
            values = {slot: value for slot, value in values.items() if last_use.get(slot) != number}
        return values

    @contextmanager
    def _state_of(self, call: Call) -> Iterator[None]:
        enabled = call.autocast is not None
        is_set = call.autocast == self._autocast()
        autocast = nullcontext() if is_set else torch.autocast(self._device, call.autocast, enabled)
        with torch.set_grad_enabled(call.grad_enabled), autocast:
            yield
