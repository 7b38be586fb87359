"""Finds how a call of a torch function runs on one rank's parts of its operands.

The function runs once on tensors without values, which shows its ATen operators. If the table has a
rule for each, they make a *program*, and every call with such operands runs that. A program calls
torch on ordinary tensors, so autograd needs no rules, and the backward pass costs no Python.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.containers import leaves_of, map_tensors, tensors_in
from shoal.strategies.operands import call_with, operands
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.rules.operators import SLOT, Run, describe, on_meta, runner
from shoal.strategies.rules.placements import PARTIAL, WHOLE, Placement, Rows
from shoal.strategies.rules.table import Call, Split, pointwise


class Layout(NamedTuple):
    """All that a program depends on of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    cut: Cut | None


class _Step(NamedTuple):
    run: Run
    inputs: list[tuple[int, Rows | None]]  # a slot, and the part to take if its tensor is whole
    outputs: Sequence[Placement]
    draws_on: torch.device | None


class _NoRule(Exception):
    pass


class _Traced(Tensor):
    program: "Program"
    slot: int
    __torch_function__ = compat.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        traced = next(each for each in operands(args, kwargs) if isinstance(each, cls))
        return traced.program.add(op, args, kwargs or {})


class Program:
    """Its slots have the operands, and then each step's outputs. `layouts` describes them."""

    def __init__(self, func: Any, args: Any, kwargs: Any, layouts: Sequence[Layout]) -> None:
        self.layouts: list[Layout] = []
        self._steps: list[_Step] = []
        self._cut = next(layout.cut for layout in layouts if layout.cut)
        if any(own.cut and own.cut.bounds != self._cut.bounds for own in layouts):
            raise _NoRule
        with compat.without_modes(), compat.recording_operators():
            result = call_with(func, args, kwargs, list(map(self._new_slot, layouts)))
        if not all(leaf is None or type(leaf) is _Traced for leaf in leaves_of(result)):
            raise _NoRule
        self.results: list[int] = [each.slot for each in tensors_in(result)]  # type: ignore[attr-defined]
        self._template = (
            None if isinstance(result, Tensor) else [map_tensors(lambda _: SLOT, result)]
        )

    def _new_slot(self, layout: Layout) -> Any:
        traced = compat.wrapper_of(_Traced, *layout[:4])
        traced.program, traced.slot = self, len(self.layouts)
        self.layouts.append(layout)
        return traced

    def _slot_of(self, tensor: Tensor) -> int:
        if type(tensor) is _Traced:
            return tensor.slot
        if tensor.dim():  # the function has made it, perhaps at random
            raise _NoRule
        self._steps.append(_Step(lambda *_: [tensor.clone()], [], [WHOLE], None))
        return int(self._new_slot(Layout((), (), tensor.dtype, tensor.device, None)).slot)

    def _split(self, op: Any, args: Any, kwargs: Any, given: list[Layout], shapes: Any) -> Split:
        info, is_new = describe(op), describe(op).name.startswith("new_")
        rule = pointwise if info.name.endswith("_like") else info.rule
        if not (info.can_wait or is_new or rule is not info.rule):
            raise _NoRule
        if is_new or not any(layout.cut for layout in given):
            return Split([None] * len(given), [WHOLE] * len(shapes))
        placements = [layout.cut.rows if layout.cut else WHOLE for layout in given]
        arguments, units = compat.arguments_of(op, args, kwargs), self._cut.bounds[-1]
        call = Call(arguments, [own.shape for own in given], placements, shapes, units)
        split = rule and rule(call)
        if not split or (info.is_in_place and split.outputs[0] != placements[0]):
            raise _NoRule
        return split

    def add(self, op: Any, args: Any, kwargs: Any) -> Any:
        info, slots = describe(op), list(map(self._slot_of, operands(args, kwargs)))
        given = [self.layouts[slot] for slot in slots]
        metas = [torch.empty_strided(*own[:2], dtype=own.dtype, device="meta") for own in given]
        result = on_meta(op, args, kwargs, metas)
        shapes = [tuple(each.shape) for each in tensors_in(result)]
        split = self._split(op, args, kwargs, given, shapes)
        devices = (own.device for own in given if own.device.type != "cpu")
        device = next(devices, given[0].device)
        device = device if (named := kwargs.get("device") or device).type == device.type else named
        inputs = [
            (slot, rows if type(rows) is Rows and not own.cut else None)
            for slot, own, rows in zip(slots, given, split.cuts, strict=True)
        ]
        draws_on = device if info.is_random and any(split.cuts) else None
        run = runner(op, args, kwargs, split, shapes[0])
        self._steps.append(_Step(run, inputs, split.outputs, draws_on))
        cuts = (Cut(own, self._cut.bounds) if type(own) is Rows else None for own in split.outputs)
        traced = map_tensors(
            lambda x: self._new_slot(
                Layout(tuple(x.shape), x.stride(), x.dtype, device, next(cuts))
            ),
            result,
        )
        return args[0] if info.is_in_place else traced

    def run(self, axis: Axis, parts: list[Tensor], total: Callable[[Tensor], Tensor]) -> list[Any]:
        """Returns the slots. `total` sums a term over the axis."""
        slots, piece = list(parts), self._cut.piece(axis.index)
        for run, inputs, outputs, draws_on in self._steps:
            given = [rows.take(slots[i], piece.rows) if rows else slots[i] for i, rows in inputs]
            if draws_on is None:
                results = run(piece, given)
            else:
                with axis.own_draws(draws_on):
                    results = run(piece, given)
            pairs = zip(results, outputs, strict=True)
            slots += [total(result) if own is PARTIAL else result for result, own in pairs]
        return slots

    def result_of(self, tensors: list[Tensor]) -> Any:
        """What the function returns, with these tensors for its `results`."""
        if self._template is None:
            return tensors[0]
        given = iter(tensors)
        return map_tensors(lambda _: next(given), self._template[0])


def program_for(func: Any, args: Any, kwargs: Any, layouts: Sequence[Layout]) -> Program | None:
    """None if an operator has no rule, or needs values. A true fault shows on whole tensors."""
    try:
        return Program(func, args, kwargs, layouts)
    except Exception:
        return None
