"""A language model's two ends on split tensors: the embedding, and the loss of its logits."""

import inspect
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.data.batches import IGNORED
from shoal.strategies.model import row_losses
from shoal.strategies.model.linear_cross_entropy import Classes, Options, linear_cross_entropy
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import (
    HANDLERS,
    SplitTensor,
    cut_of,
    gathered,
    on_part,
    part_of,
    summed,
    whole,
)

aten = torch.ops.aten
_EMBEDDING = inspect.signature(F.embedding)


def _own_run(tensor: Any, axis: Axis, dim: int) -> range | None:
    """This rank's indices along that dimension, if it is cut there into single runs."""
    cut = cut_of(tensor, axis)
    return cut.runs(axis.index)[0] if cut and (cut.dim, cut.rows.outer) == (dim, 1) else None


def _is_elsewhere(index: Tensor, own: range, size: int) -> Tensor:
    """An index that no rank has is left for torch to refuse."""
    return ((index >= 0) & (index < own.start)) | ((index >= own.stop) & (index < size))


def _look_up(axis: Axis, func: Any, weight: Any, ids: Tensor, padding: int = -1, *more: Any) -> Any:
    if (own := _own_run(weight, axis, 0)) is None or any(more):
        return None
    elsewhere = _is_elsewhere(ids := gathered(ids, axis), own, len(weight))
    padding = padding - own.start if padding in own else -1
    rows = func(weight.part, (ids - own.start).masked_fill(elsewhere, 0), padding)
    return summed(axis, rows.masked_fill(elsewhere[..., None], 0))


def _embedding(axis: Axis, _: Any, *args: Any, **kwargs: Any) -> Any:
    (bound := _EMBEDDING.bind(*args, **kwargs)).apply_defaults()
    ids, weight, padding, max_norm, _, *more = bound.arguments.values()
    padding = -1 if padding is None else padding % len(weight)
    return _look_up(axis, aten.embedding.default, weight, ids, padding, max_norm, *more)


def _across(axis: Axis, values: Tensor, dim: int) -> Tensor:
    """Every rank's values, side by side along a dimension that has the length 1."""
    return on_part(lambda own: axis.gather(own, Cut.even(dim, axis.size, axis.size)), values)


def _log_softmax(axis: Axis, _: Any, logits: Any, dim: int, to_float: bool = False) -> Any:
    if (cut := cut_of(logits, axis)) is None or cut.dim != dim % logits.dim():
        return None
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest = _across(axis, wide.part.detach().amax(dim, True), cut.dim).amax(dim, True)
    shifted = wide - largest
    logs = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return logs if to_float else logs.to(logits.dtype)


def _nll_loss(
    axis: Axis, func: Any, logs: Any, target: Tensor, weight: Any, reduction: int, ignored: int
) -> Any:
    """A mean has been recorded as a sum over a count."""
    if (own := _own_run(logs, axis, 1)) is None or reduction == 1:
        return None
    is_skipped = _is_elsewhere(target, own, logs.shape[1]) | (target == ignored)
    target = (target - own.start).masked_fill(is_skipped, IGNORED)
    weight = None if weight is None else weight[own.start : own.stop]
    return tuple(summed(axis, x) for x in func(logs.part, target, weight, reduction, IGNORED))


def summed_loss(axis: Axis, func: Any, logits: Any, target: Tensor, **options: Any) -> Any:
    """The handler of a function that sums the cross-entropy of logits (N, classes)."""
    cut, is_summed = cut_of(logits, axis), options.get("reduction", "sum") == "sum"
    if cut is None or logits.dim() != 2 or target.dim() != 1 or not is_summed:
        return None
    if cut.dim == 0:
        return summed(axis, func(logits.part, part_of(target, axis, cut), **options))
    if options.get("label_smoothing") or options.get("weight") is not None:
        return None
    is_widened = func is not F.cross_entropy or torch.is_autocast_enabled(logits.device.type)
    logs = _log_softmax(axis, None, logits, 1, is_widened)
    ignored = options.get("ignore_index", IGNORED)
    return aten.nll_loss_forward.default(logs, target, None, 2, ignored)[0]


def _slice(axis: Axis, _: Any, input: Any, dim: int = 0, *span: Any) -> Any:
    """Leaves out the first or last tokens, as `logits[:, :-1]` does, and sends nothing."""
    if (own := _own_run(input, axis, dim % input.dim())) is None or input.cut.rows.inner > 1:
        return None
    kept = range(input.shape[dim])[slice(*(*span, None, None)[:3])]
    bounds = tuple(min(max(bound - kept.start, 0), len(kept)) for bound in input.cut.bounds)
    if kept.step > 1 or len(set(bounds)) < len(bounds):
        return None
    cut = Cut(input.cut.rows, bounds)
    part = input.part.narrow(dim, max(kept.start - own.start, 0), len(cut.units(axis.index)))
    return SplitTensor(part, axis, cut)


def fused_loss(
    hidden: Any, weight: Any, bias: Any, target: Tensor, options: Options, dtype: torch.dtype
) -> Tensor:
    """`linear_cross_entropy`, where a rank may have some of the classes and some of the rows."""
    axes, target = [], whole(target)
    if type(weight) is SplitTensor and (own := _own_run(weight, weight.axis, 0)):
        axes.append(axis := weight.axis)

        def across(values: Tensor) -> Tensor:
            return _across(axis, values, 1)

        classes = Classes(own, len(weight), len(weight.cut.runs(0)[0]), across)
        bias = bias if bias is None else part_of(bias, axis, weight.cut)
        weight, options = weight.part, replace(options, classes=classes, compiled=None)
    if type(hidden) is SplitTensor and hidden.axis.depth == 0:
        hidden = gathered(hidden, hidden.axis)
    if type(hidden) is SplitTensor and hidden.cut.dim < hidden.dim() - 1:
        axes.append(hidden.axis)
        hidden, target = hidden.part, hidden.cut.take(target, hidden.axis.index)
        counted = int((target != IGNORED).sum()) if target.is_cpu else None
        options = replace(options, counted=lambda: counted)
    if axes:
        options = replace(options, total=lambda x: reduce(lambda y, own: own.sum(y), axes, x))
    bias = bias if bias is None else whole(bias)
    return linear_cross_entropy(whole(hidden), whole(weight), bias, target, options, dtype)


def split_row_losses(
    options: row_losses.Options, target: Tensor, heads: list[row_losses.Head]
) -> Tensor:
    """`fused_row_losses`, where a rank may have some of the rows. Split classes are gathered."""
    hidden, target = heads[0].hidden, whole(target)
    if type(hidden) is SplitTensor and hidden.axis.depth == 0:
        hidden = gathered(hidden, hidden.axis)
    if type(hidden) is not SplitTensor or hidden.cut.dim:
        parts = [row_losses.Head(*(x if x is None else whole(x) for x in head)) for head in heads]
        return row_losses.fused_row_losses(options, target, parts)
    axis, cut = hidden.axis, hidden.cut
    parts = [
        row_losses.Head(
            whole(part_of(x, axis, cut)), *(w if w is None else whole(w) for w in weights)
        )
        for x, *weights in heads
    ]
    target = cut.take(target, axis.index)
    counted = int((target != IGNORED).sum()) if target.is_cpu else None
    own = row_losses.fused_row_losses(replace(options, counted=lambda: counted), target, parts)
    return SplitTensor(own, axis, cut)


HANDLERS |= {
    F.embedding: _embedding,
    aten.embedding.default: _look_up,
    compat.private(aten, "_log_softmax").default: _log_softmax,
    aten.nll_loss_forward.default: _nll_loss,
    F.cross_entropy: summed_loss,
    aten.slice.Tensor: _slice,
    row_losses.row_losses: lambda _, __, *args: row_losses.plain_row_losses(*args),
}
