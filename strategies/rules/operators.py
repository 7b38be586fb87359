"""Finds an ATen operator's rule, and makes a call of it on pieces as that rule says."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.operands import map_call, operands
from shoal.strategies.rules.placements import PARTIAL, Piece, Rows
from shoal.strategies.rules.table import RULES, Rule, Split, pointwise

aten = torch.ops.aten
Run = Callable[[Piece, list[Any]], Sequence[Any]]
SLOT = torch.empty(0)  # marks a tensor's place among the arguments that are kept
_RESHAPES = frozenset({"view", "_unsafe_view", "squeeze"})
_ORDINARY = {torch.Tag.core, torch.Tag.pointwise}


class Operator(NamedTuple):
    name: str  # without the underscore of an in-place form
    rule: Rule | None
    is_in_place: bool  # on its first argument
    is_view: bool
    is_random: bool
    # Whether it may run later. torch picks some kernels by whether an operand needs a gradient,
    # which lazy tensors hide, so an operator that is not known runs at once, on real tensors.
    can_wait: bool


@functools.cache
def describe(op: Any) -> Operator:
    name, tags = op.overloadpacket.__name__, set(op.tags)
    is_in_place = name.endswith("_") and torch.Tag.inplace_view not in tags
    name = name.removesuffix("_") if is_in_place else name
    rule = RULES.get(name, pointwise if torch.Tag.pointwise in tags else None)
    is_plain = is_in_place or not compat.is_mutable(op)
    can_wait = (
        is_plain and bool(rule or op.is_view or tags & _ORDINARY) and "batch_norm" not in name
    )
    is_random = torch.Tag.nondeterministic_seeded in tags
    return Operator(name, rule, is_in_place, op.is_view, is_random, can_wait)


def frozen(item: Any) -> Any:
    """A key for arguments, which leaves out the tensors."""
    if isinstance(item, Tensor):
        return None
    item = (slice, item.start, item.stop, item.step) if type(item) is slice else item
    return tuple(map(frozen, item)) if isinstance(item, list | tuple) else (type(item), item)


def filler(args: Any, kwargs: Any) -> Callable[[Sequence[Any]], tuple[Any, Any]]:
    """Returns a function that puts other tensors in the places of those among the arguments."""
    count = len(operands(args, kwargs))
    template = map_call(lambda _: SLOT, args, kwargs)
    if all(item is SLOT for item in template[0][:count]) and len(args) >= count:
        rest, named = template[0][count:], template[1]
        return lambda tensors: ((*tensors, *rest), named)

    def fill(tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        return map_call(lambda _: next(given), *template)

    return fill


def _scaled(size: Any, piece: Piece) -> Any:
    if isinstance(size, list):
        return [_scaled(each, piece) for each in size]
    return size and size * len(piece.rows) // piece.samples


def runner(op: Any, args: Any, kwargs: Any, split: Split, shape: tuple[int, ...]) -> Run:
    """Makes the call on a piece of each operand. `shape` is the first output's, as a whole."""
    info, first = describe(op), split.outputs[0]

    def shape_in(piece: Piece) -> tuple[int, ...]:
        return first.shape(shape, piece.rows) if type(first) is Rows else shape

    if info.name in _RESHAPES and op is not aten.view.dtype:  # a piece may have other strides
        return lambda piece, given: [given[0].reshape(shape_in(piece))]
    if info.name == "expand":
        return lambda piece, given: [given[0].expand(shape_in(piece))]
    fill, names = filler(args, kwargs), compat.argument_names(op)
    varying = [(i, n) for i, n in enumerate(names[: len(args)]) if n in split.sizes + split.once]
    varying = [(i, name) for i, name in varying if not isinstance(args[i], Tensor)]
    rows = next((cut for cut in split.cuts if type(cut) is Rows), None)
    is_mean = split.is_mean and first is PARTIAL

    def run(piece: Piece, given: list[Any]) -> Any:
        args, kwargs = fill(given)
        for place, name in varying:
            own = (
                _scaled(args[place], piece) if name in split.sizes else args[place] * piece.is_first
            )
            args = *args[:place], own, *args[place + 1 :]
        result = op(*args, **kwargs)
        if is_mean and rows is not None:
            share = rows.size(piece.rows) / max(1, rows.size(range(piece.samples)))
            return [result * share if share else torch.zeros_like(result)]
        return [result] if isinstance(result, Tensor) else result

    return run


def on_meta(op: Any, args: Any, kwargs: Any, metas: Sequence[Tensor]) -> Any:
    """The operator's result, with `metas` in the places of its tensors."""
    if describe(op).name == "_grouped_mm" and [meta.dim() for meta in metas] == [2, 3, 1]:
        return metas[0].new_empty(len(metas[0]), metas[1].shape[2])  # torch's takes only bfloat16
    given, named = filler(args, kwargs)(metas)
    return op(*given, **named | ({"device": "meta"} if "device" in named else {}))
