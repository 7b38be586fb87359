"""Operators that are recorded as others, for which there are rules.

Each function gets the recording's `Operators`, the operator, its operands' values and its
arguments. It returns the operator's result, or None to leave the operator to its own rule.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.nodes import Node, Spec, Value
from shoal.strategies.operands import operands
from shoal.strategies.rules.placements import Piece, Rows
from shoal.strategies.rules.table import Split

if TYPE_CHECKING:
    from shoal.strategies.graph.operators import Operators

aten = torch.ops.aten


def _mean_nll(
    ops: "Operators", op: Any, _: Any, input: Any, target: Any, weight: Any, *rest: Any
) -> Any:
    """The mean is over the targets that count, and those are counted first."""
    reduction, ignored = rest
    if reduction != 1:
        return None
    total, counts = op(input, target, weight, 2, ignored)[0], aten.ne.Scalar(target, ignored)
    if weight is not None:
        of_class = aten.index.Tensor(weight, [aten.mul.Tensor(target, counts)])
        counts = aten.mul.Tensor(of_class, counts)
    count = aten.sum.default(counts)
    return aten.div.Tensor(total, count), compat.cast(count, dtype=input.dtype)


def _any_or_all(ops: "Operators", op: Any, _: Any, input: Any) -> Any:
    if op is aten.any.default:
        return aten.gt.Scalar(aten.sum.default(aten.ne.Scalar(input, 0)), 0)
    return aten.eq.Scalar(aten.sum.default(aten.eq.Scalar(input, 0)), 0)


def _index(ops: "Operators", op: Any, values: list[Value], input: Any, indices: Any) -> Any:
    """Covers `x[mask]` with a mask from the batch, and `x[arange(len(x)), ...]`."""
    rows, samples = values[0].placement, ops.graph.samples
    if type(rows) is not Rows or rows.outer > 1 or rows.counts or rows.dim >= len(indices):
        return None
    if (index := indices[rows.dim]) is None:
        return None
    if index.dtype == torch.bool and len(indices) == 1 and values[1].is_data:
        [mask] = ops.force(values[1:])
        counts = tuple(mask.reshape(samples, -1).sum(1).tolist())
        spec = Spec.dense((sum(counts), *input.shape[mask.dim() :]), *values[0].spec[2:])
        given = [values[0], ops.graph.source(mask)]
        node = Node("index", lambda _, own: [own[0][own[1]]], given, ops.graph.layer)
        return Lazy(ops.emit(node, Split([rows, rows], [Rows(0, counts=counts)]), [spec], 0)[0])
    if rows.inner > 1 or not _numbers_samples(ops, index):
        return None
    args = input, indices
    _, (_, specs, detail) = ops.infer(op, args, {}, values)
    arguments = {"indices": indices, "paired": rows.dim}
    if (split := ops.split(op, arguments, values, specs)) is None:
        return None
    place = next(i for i, each in enumerate(operands(args)) if each is index)
    shape, device = [-1 if size > 1 else 1 for size in index.shape], index.device

    def numbers(piece: Piece, _: Any) -> Any:
        return [torch.arange(len(piece.rows), device=device).view(shape)]

    cut: Any = split.cuts[place]
    node = Node("arange", numbers, [], ops.graph.layer)
    values[place] = ops.emit(node, Split([], [cut]), [Spec.of(index)], 0)[0]
    return Lazy(ops.add(op, args, {}, values, split, specs, detail)[0])


def _masked_select(ops: "Operators", op: Any, _: Any, input: Any, mask: Any) -> Any:
    if torch.broadcast_shapes(input.shape, mask.shape) != input.shape:
        return None
    return aten.index.Tensor(input, [aten.expand.default(mask, input.shape)])


def _numbers_samples(ops: "Operators", index: Tensor) -> bool:
    longer = [pair for pair in zip(index.shape, index.stride(), strict=True) if pair[0] != 1]
    if type(index) is Lazy or longer != [(ops.graph.samples, 1)]:
        return False
    if index.is_cpu:
        return index.flatten().tolist() == list(range(ops.graph.samples))
    return compat.storage_id(index) in ops.aranges  # reading it would wait for the device


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.nll_loss_forward.default: _mean_nll,
    aten.nll_loss2d_forward.default: _mean_nll,
    aten.any.default: _any_or_all,
    aten.all.default: _any_or_all,
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
}
