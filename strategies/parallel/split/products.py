"""Linear layers and attention on split tensors, which have most of a transformer's work."""

import math
import types
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.model.attention import by_heads
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import (
    HANDLERS,
    SplitTensor,
    cut_of,
    gathered,
    outermost_axis,
    part_of,
    summed,
)
from shoal.strategies.rules.placements import Rows

Multiply = Callable[[Tensor, Tensor, Any], Tensor]  # takes an input, a weight, and a bias or None


def product(multiply: Multiply, input: Any, weight: Any, bias: Any, is_transposed: bool) -> Tensor:
    """A linear layer, by columns, by rows or on some tokens. `multiply` gets ordinary tensors."""
    if (axis := outermost_axis(input, weight, bias)) is None:
        return multiply(input, weight, bias)
    on_parts = partial(product, multiply, is_transposed=is_transposed)
    of_input, of_weight, last = cut_of(input, axis), cut_of(weight, axis), input.dim() - 1
    if of_weight and of_weight.dim == is_transposed:
        bias = bias if bias is None else part_of(bias, axis, of_weight.at(0))
        columns = on_parts(gathered(input, axis), weight.part, bias)
        return SplitTensor(columns, axis, of_weight.at(last))
    bias = gathered(bias, axis)
    if (cut := of_weight or of_input) is None:
        return on_parts(input, weight, bias)
    if not of_weight and cut.dim < last:
        return SplitTensor(on_parts(input.part, weight, bias), axis, cut)
    parts = part_of(input, axis, cut.at(last)), part_of(weight, axis, cut.at(1 - is_transposed))
    total = summed(axis, on_parts(*parts, None))
    return total if bias is None else total + bias.to(total.dtype)


def _linear(axis: Axis, func: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
    is_usual = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    return product(func, input, weight, bias, False) if is_usual else None


def _addmm(axis: Axis, func: Any, bias: Tensor, input: Tensor, weight: Tensor, **more: Any) -> Any:
    def multiply(input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return input.mm(weight) if bias is None else torch.addmm(bias, input, weight)

    is_usual = not more and bias.shape == weight.shape[1:]
    return product(multiply, input, weight, bias, True) if is_usual else None


def _heads_cut(axis: Axis, query: Tensor, key: Tensor) -> Cut:
    """Which of the query's heads each rank attends with."""
    heads = query.shape[1]
    for part in (query, key):
        if (cut := cut_of(part, axis)) and cut.dim == 1:
            rows = cut.rows._replace(inner=cut.rows.inner * heads // part.shape[1])
            return Cut(rows, cut.bounds)
    return (Cut.even if heads % axis.size else Cut.chunked)(1, heads, axis.size)


def _with_own_heads(part: Tensor, heads: int, cut: Cut) -> tuple[Tensor, Cut]:
    """Repeats grouped keys or values until no group of queries spans two ranks."""
    group = heads // part.shape[1]
    if (kept := math.gcd(group, cut.rows.inner)) < group:
        part = part.repeat_interleave(group // kept, 1)
    return part, Cut(Rows(1, cut.rows.outer, cut.rows.inner // kept), cut.bounds)


def _parts_under(axis: Axis, wanted: list[tuple[Any, Cut]]) -> list[Tensor]:
    """Those that are cut along another dimension travel in one all-to-all."""
    moves = {
        i: (tensor.part, tensor.cut, cut)
        for i, (tensor, cut) in enumerate(wanted)
        if cut_of(tensor, axis)
        and tensor.cut.dim != cut.dim
        and type(tensor.part) is not SplitTensor
        and tensor.dtype == wanted[0][0].dtype
    }
    moved = dict(zip(moves, axis.move(list(moves.values())) if moves else (), strict=True))
    return [moved[i] if i in moved else part_of(x, axis, cut) for i, (x, cut) in enumerate(wanted)]


def _attention(
    axis: Axis, _: Any, attend: Any, parts: list[Tensor], mask: Any, is_random: bool
) -> Any:
    """Each rank attends with some heads, over all the tokens, as in DeepSpeed's Ulysses.

    So it takes any mask and any kernel, and causal work is the same on every rank.
    """
    query, heads = parts[0], parts[0].shape[1]
    if heads < axis.size or any(part.dim() != 4 or heads % part.shape[1] for part in parts):
        return None
    if (dtype := compat.autocast_dtype(query.device)) and query.dtype != torch.float64:
        parts = [part.to(dtype) for part in parts]
    cut = _heads_cut(axis, *parts[:2])
    own = _parts_under(axis, [_with_own_heads(part, heads, cut) for part in parts])
    if mask is not None and mask.dim() > 2 and mask.shape[-3] == heads:
        mask = part_of(mask, axis, cut.at(mask.dim() - 3))
    with axis.own_draws(query.device) if is_random else nullcontext():
        output = SplitTensor(by_heads(attend, own, gathered(mask, axis), is_random), axis, cut)
    before = cut_of(query, axis)
    if before is None or before.dim not in (0, 2):
        return output
    return SplitTensor(_parts_under(axis, [(output, before)])[0], axis, before)


def _scaled_dot_product(
    axis: Axis,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def attend(parts: list[Tensor], mask: Any) -> Any:
        return func(*parts, mask, dropout_p, *args, **kwargs)

    is_usual = query.dim() == 4 and type(attn_mask) in (type(None), Tensor, SplitTensor)
    parts = [query, key, value]
    return _attention(axis, None, attend, parts, attn_mask, bool(dropout_p)) if is_usual else None


# torch's attention layer is one function, whose own code must see the split tensors.
OPENED: dict[Any, Any] = {
    F.multi_head_attention_forward: types.FunctionType(
        F.multi_head_attention_forward.__code__,
        vars(F) | {"has_torch_function": lambda _: False},
        argdefs=F.multi_head_attention_forward.__defaults__,
    )
}
HANDLERS |= {
    F.linear: _linear,
    torch.addmm: _addmm,
    torch.ops.aten.addmm.default: _addmm,
    product: lambda _, func, *args: func(*args),
    F.scaled_dot_product_attention: _scaled_dot_product,
    by_heads: _attention,
    **dict.fromkeys(OPENED, lambda _, func, *args, **kwargs: OPENED[func](*args, **kwargs)),
}
