"""Rules for Python functions that are better recorded as one node than as their operators.

Each returns the function's result, or None to leave it to the operators' rules.
"""

import inspect
import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.strategies.compat import autocast_dtype
from shoal.strategies.data.batches import IGNORED
from shoal.strategies.graph import fused_head
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.nodes import Node, Spec, Value, evaluate, nodes_for
from shoal.strategies.graph.operators import Operators
from shoal.strategies.model.attention import cut_like
from shoal.strategies.model.row_losses import row_losses
from shoal.strategies.operands import operands
from shoal.strategies.parallel.split.tensor import HANDLERS
from shoal.strategies.parallel.split.vocabulary import summed_loss
from shoal.strategies.rules.operators import filler
from shoal.strategies.rules.placements import JOINED, PARTIAL, WHOLE, Piece, Rows
from shoal.strategies.rules.table import Split

Function = TypeVar("Function", bound=Callable[..., Any])
FUNCTIONS: dict[Any, Callable[[Operators, Any, Any, Any], Any]] = {}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


def _as_one_node(
    ops: Operators, func: Any, args: Any, kwargs: Any, split: Split, spec: Spec, is_random: bool
) -> Lazy:
    fill, device = filler(args, kwargs), spec.device
    dtype = autocast_dtype(device)

    def run(_: Piece, given: list[Tensor]) -> list[Tensor]:
        args, kwargs = fill(given)
        with torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
            return [func(*args, **kwargs)]

    node = Node(
        func.__name__, run, list(map(ops.value_of, operands(args, kwargs))), ops.graph.layer
    )
    node.is_random = is_random
    return Lazy(ops.emit(node, split, [spec], len(func.__name__))[0])


def _dropout(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    """Its operators would draw a mask of the whole batch's size, and keep that."""
    value = ops.value_of(args[0])
    if not (kwargs.get("training") and kwargs.get("p")) or type(value.placement) is not Rows:
        return None
    spec, split = Spec.dense(value.spec.shape, *value.spec[2:]), Split([None], [value.placement])
    result = _as_one_node(ops, func, args, kwargs | {"inplace": False}, split, spec, True)
    return args[0].copy_(result) if kwargs.get("inplace") else result


def _attention(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    """torch picks its kernel by the real tensors."""
    values = list(map(ops.value_of, operands(args, kwargs)))
    places = {value.placement for value in values} - {WHOLE}
    query, rows = values[0].spec, next(iter(places), None)
    if (
        len(args) < 3
        or len(places) != 1
        or type(rows) is not Rows
        or rows.dim
        or not query.shape[2:]
    ):
        return None
    cuts = [rows if v.spec.shape[:-2][:1] == query.shape[:1] else None for v in values]
    if any(
        len(v.spec.shape) != len(query.shape) for v, cut in zip(values, cuts, strict=True) if cut
    ):
        return None
    dtype = query.dtype if query.dtype == torch.float64 else autocast_dtype(query.device)
    shape = *query.shape[:-1], values[2].spec.shape[-1]
    spec = Spec.dense(shape, dtype or query.dtype, query.device)
    is_random = bool(args[4] if args[4:] else kwargs.get("dropout_p"))
    return _as_one_node(ops, func, args, kwargs, Split(cuts, [rows]), spec, is_random)


def _cross_entropy(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    (bound := _CROSS_ENTROPY.bind(*args, **kwargs)).apply_defaults()
    input, target, *others, ignored, legacy, reduction, smoothing = bound.arguments.values()
    if any(each is not None for each in others):
        return None
    if legacy is not None or not fused_head.is_possible(input, target):
        return None
    if reduction == "none":
        is_wide = input.element_size() >= 4 or autocast_dtype(input.device) is not None
        each = partial(_cross_entropies, smoothing)
        is_usual = is_wide and ignored == IGNORED
        return _row_losses(ops, row_losses, (each, target, input), {}) if is_usual else None
    options = {"ignore_index": ignored, "label_smoothing": smoothing, "reduction": "sum"}
    total = _summed_loss(ops, func, (input, target), options)
    return total if total is None or reduction == "sum" else total / (target != ignored).sum()


def _summed_loss(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    logits, target = map(ops.value_of, args)
    rows = logits.placement
    if rows is not WHOLE and (type(rows) is not Rows or rows.dim):
        return None
    if target.placement not in (rows, WHOLE):
        return None
    dtype = torch.promote_types(logits.spec.dtype, torch.float32)
    if func is F.cross_entropy and autocast_dtype(logits.spec.device) is None:
        dtype = logits.spec.dtype
    split = Split([None, None], [WHOLE]) if rows is WHOLE else Split([rows, rows], [PARTIAL])
    spec = Spec.dense((), dtype, logits.spec.device)
    total = _as_one_node(ops, func, args, kwargs, split, spec, False)
    return (
        Lazy(fused_head.fuse(ops, total.value, kwargs)) if fused_head.is_possible(*args) else total
    )


def _cross_entropies(smoothing: float, target: Tensor, logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)


def _row_losses(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    function, target, first, *_ = args
    values, rows = list(map(ops.value_of, args[1:])), ops.value_of(first).placement
    is_cut = type(rows) is Rows and not rows.dim
    if not (is_cut or rows is WHOLE) or any(v.placement not in (rows, WHOLE) for v in values):
        return None
    dtype = reduce(torch.promote_types, (v.spec.dtype for v in values[1:]), torch.float32)
    split = Split([rows if is_cut else None] * len(values), [rows])
    spec = Spec.dense(values[0].spec.shape, dtype, values[1].spec.device)
    losses = _as_one_node(ops, func, args, kwargs, split, spec, False)
    is_fused = fused_head.is_possible(first, target)
    return Lazy(fused_head.fuse_rows(ops, losses.value, function)) if is_fused else losses


def sums_cross_entropy(function: Function) -> Function:
    """Marks a function of logits (N, classes) and labels (N) that gives their summed loss."""
    FUNCTIONS[function], HANDLERS[function] = _summed_loss, summed_loss
    return function


def _set_to_number(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    """`x[mask] = 0` and `x[:, 3] = 0` become `masked_fill_`, which writes through no view."""
    x, index, number = args
    if not isinstance(number, int | float):
        return None
    if isinstance(index, Tensor) and index.dtype == torch.bool:
        fits = index.shape == x.shape[: index.dim()]
        return (
            x.masked_fill_(index[..., *[None] * (x.dim() - index.dim())], number) if fits else None
        )
    if type(index) is not tuple or not all(type(each) in (int, slice) for each in index):
        return None
    pairs = itertools.zip_longest(x.shape, index, fillvalue=slice(None))
    mask = x.new_zeros([1 if own == slice(None) else size for size, own in pairs], dtype=torch.bool)
    mask[index] = True
    return x.masked_fill_(mask, number)


def _cut_like(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    rows = ops.value_of(args[1]).placement
    is_cut = type(rows) is Rows and not rows.dim
    return Lazy(ops.graph.source(args[0], rows)) if is_cut else args[0]


def _gradient(ops: Operators, func: Any, args: Any, kwargs: Any) -> Any:
    """`torch.autograd.grad`, as in a gradient penalty. Each piece differentiates its samples."""
    outputs, inputs = ([ops.value_of(tensor) for tensor in own] for own in args[:2])
    given = kwargs.get("grad_outputs")
    given = [given] if isinstance(given, Tensor) else given or [None] * len(outputs)
    weights = [None if own is None else ops.value_of(own) for own in given]
    between = nodes_for(outputs, lambda value: value.real is not None or value in inputs)
    sources = dict.fromkeys(v for node in between for v in node.inputs if v.node not in between)
    # A real input may have been cut, and a forced tensor may depend on an input.
    stands_for = {v: i for v in sources for i in inputs if v is i or (v.real is i.real is not None)}
    is_forced = any(v.real is not None and v.real.grad_fn and v not in stands_for for v in sources)
    stages = {value.home for node in between for value in node.outputs if value.is_anchored}
    if is_forced or kwargs.get("is_grads_batched") or len(stages) > 1:
        return None
    if sorted(map(id, stands_for.values())) != sorted(map(id, inputs)):
        return None
    is_whole = all(value.placement is WHOLE for value in outputs)  # as in a batch of one sample
    if any(v.placement in (JOINED, WHOLE) and not is_whole for v in outputs) or any(
        v is not None
        and v.placement not in (WHOLE, out.placement if type(out.placement) is Rows else WHOLE)
        for v, out in zip(weights, outputs, strict=True)
    ):
        return None
    varied = sorted(stands_for, key=lambda value: inputs.index(stands_for[value]))
    if any(v.placement is not WHOLE and type(v.placement) is not Rows for v in varied):
        return None
    keeps = bool(kwargs.get("create_graph"))

    def run(piece: Piece, tensors: list[Tensor]) -> Any:
        env, seeds = dict(zip(sources, tensors, strict=False)), iter(tensors[len(sources) :])
        for value in varied:
            env[value] = (
                env[value] if env[value].requires_grad else env[value].detach().requires_grad_()
            )
        with torch.enable_grad():
            results = evaluate(outputs, piece, env.get)
        roots, wanted = [results[value] for value in outputs], [env[value] for value in varied]
        grads = [None if own is None else next(seeds) for own in weights]
        return torch.autograd.grad(roots, wanted, grads, create_graph=keeps, materialize_grads=True)

    seeds = [(v, out.placement) for v, out in zip(weights, outputs, strict=True) if v is not None]
    node = Node("grad", run, [*sources, *(value for value, _ in seeds)], ops.graph.layer)
    node.grad_enabled, node.inner = keeps, between
    cuts = [None] * len(sources) + [rows if type(rows) is Rows else None for _, rows in seeds]
    summed = WHOLE if is_whole else PARTIAL
    split = Split(cuts, [summed if v.placement is WHOLE else v.placement for v in varied])
    specs = [Spec.dense(value.spec.shape, *value.spec[2:]) for value in varied]
    values: list[Value] = ops.emit(node, split, specs, outputs[0].key, max(stages, default=0))
    return tuple(map(Lazy, values))


FUNCTIONS |= {
    cut_like: _cut_like,
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
    F.cross_entropy: _cross_entropy,
    row_losses: _row_losses,
    torch.autograd.grad: _gradient,
    Tensor.__setitem__: _set_to_number,
}
