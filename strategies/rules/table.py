"""The table of rules: how each ATen operator runs on pieces of its operands.

Most rules only label the dimensions of the operands and the outputs, as `einsum` does. `mm` is
"ik,kj->ij". If the samples are along `i`, the output has them along `i`. If they are along `k`,
which no output has, the output is `PARTIAL`. A dimension labelled None must stay whole.

A rule returns None if it does not apply. The operands are then joined, which costs time and
memory, and never changes the result.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shoal.strategies.rules.placements import PARTIAL, WHOLE, Placement, Rows

Shape = tuple[int, ...]
Labels = Sequence[Hashable]


@dataclass
class Call:
    """What a rule sees: the arguments by name, and the tensors among them in their order."""

    arguments: dict[str, Any]
    shapes: list[Shape]
    placements: list[Placement]
    outputs: list[Shape]
    samples: int

    def dims(self, *names: str) -> set[int]:
        """The dimensions of the first operand that these arguments name. None names them all."""
        count = max(1, len(self.shapes[0]), len(self.outputs[0]))
        given = [self.arguments[name] for name in names if name in self.arguments]
        listed = [d for each in given for d in (each if isinstance(each, list) else [each])]
        return {d % count for d in listed} if listed and None not in listed else set(range(count))


class Split(NamedTuple):
    """What a rule says. `cuts` has the placement that each operand is given, or None."""

    cuts: Sequence[Placement | None]
    outputs: Sequence[Placement]
    is_mean: bool = False  # over the rows, so a piece's result is weighed by its share of them
    sizes: tuple[str, ...] = ()  # the arguments that grow with the number of samples
    once: tuple[str, ...] = ()  # the numbers that only the first piece adds


Rule = Callable[[Call], Split | None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Enters a function in the table, for these operators and their in-place forms."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def by_labels(
    call: Call, operands: Sequence[Labels], outputs: Sequence[Labels], **more: Any
) -> Split | None:
    found = {
        (labels[rows.dim], shape[rows.dim], rows.at(0))
        for labels, shape, rows in zip(operands, call.shapes, call.placements, strict=True)
        if isinstance(rows, Rows)
    }
    if len(found) != 1:  # the samples meet, as in a table of similarities
        return None
    [(label, size, rows)] = found
    pairs = zip([*operands, *outputs], [*call.shapes, *call.outputs], strict=True)
    if label is None or any(
        label in own and shape[own.index(label)] != size for own, shape in pairs
    ):
        return None
    return Split(
        [rows.at(own.index(label)) if label in own else None for own in operands],
        [rows.at(own.index(label)) if label in own else PARTIAL for own in outputs],
        **more,
    )


def broadcast(shape: Shape, to: Shape) -> Labels:
    """Labels a dimension with its place from the right, unless it is repeated to fit `to`."""
    return [d if shape[d] == to[d] else None for d in range(-len(shape), 0)]


def _except(count: int, dims: set[int]) -> Labels:
    return [None if d in dims else d for d in range(count)]


def _result(call: Call, shape: Shape, dims: set[int]) -> Labels:
    """Labels an output that has lost `dims` of the first operand, gained them, or kept them."""
    count = len(call.shapes[0])
    if len(shape) < count:
        return [d for d in range(count) if d not in dims]
    if len(shape) > count:
        return [None if d in dims else d - (d > min(dims)) for d in range(len(shape))]
    return _except(count, dims)


@rule("_to_copy clone detach alias copy fill zero masked_fill where floor_divide polar complex")
@rule("log_sigmoid_forward hardswish hardsigmoid hardtanh leaky_relu elu softplus mish gelu")
@rule("threshold _prelu_kernel native_dropout bernoulli lift_fresh rsub")
def pointwise(call: Call) -> Split | None:
    """Also the rule of every operator that torch tags as pointwise."""
    to = call.outputs[0]
    if any(shape != to for shape in call.outputs):  # a kernel's scratch buffer
        return None
    labels = [broadcast(shape, to) for shape in call.shapes]
    return by_labels(call, labels, [broadcast(to, to)] * len(call.outputs))


@rule("_softmax _safe_softmax _log_softmax cumsum cumprod logcumsumexp flip roll sort topk glu")
@rule("argmax argmin amax amin max min median mode kthvalue prod any all logsumexp var std")
@rule("var_mean std_mean linalg_vector_norm norm gather scatter scatter_add scatter_reduce")
@rule("select unbind unsqueeze stack _fft_r2c _fft_c2r _fft_c2c")
def along_dims(call: Call) -> Split | None:
    """For an operator that works along the dimensions in its argument `dim` or `dims`."""
    if not {"dim", "dims"} & call.arguments.keys() and len(call.shapes) > 1:
        return pointwise(call)  # `max` of two tensors
    dims, count = call.dims("dim", "dims"), len(call.shapes[0])
    grows = len(call.outputs[0]) > count
    labels = [_except(len(shape), set() if grows else dims) for shape in call.shapes]
    split = by_labels(call, labels, [_result(call, shape, dims) for shape in call.outputs])
    return split if all(len(shape) == count for shape in call.shapes) else None


@rule("index_select")
def index_select(call: Call) -> Split | None:
    [dim], count = call.dims("dim"), len(call.shapes[0])
    output: Labels = ["index" if d == dim else d for d in range(count)]
    operands: list[Labels] = [_except(count, {dim}), ["index"] * len(call.shapes[1])]
    return by_labels(call, operands, [output])


@rule("squeeze")
def squeeze(call: Call) -> Split | None:
    return view(call) if call.shapes[0][call.placements[0].dim] > 1 else None  # type: ignore[union-attr]


def _sum(call: Call, is_mean: bool) -> Split | None:
    dims, [shape], [output] = call.dims("dim"), call.shapes, call.outputs
    return by_labels(call, [range(len(shape))], [_result(call, output, dims)], is_mean=is_mean)


rule("sum nansum")(lambda call: _sum(call, is_mean=False))
rule("mean")(lambda call: _sum(call, is_mean=True))


@rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def pointwise_loss(call: Call) -> Split | None:
    if not (reduction := call.arguments["reduction"]):  # none, mean or sum
        return pointwise(call)
    to = tuple(torch.broadcast_shapes(*call.shapes))
    return by_labels(call, [broadcast(s, to) for s in call.shapes], [[]], is_mean=reduction == 1)


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(call: Call) -> Split | None:
    """A mean is first rewritten as a sum over the count of the targets."""
    if call.arguments["reduction"] == 1 or not (target := list(range(len(call.shapes[1])))):
        return None
    operands: list[Labels] = [[0, None, *target[1:]], target, [None]]
    return by_labels(call, operands[: len(call.shapes)], [target if call.outputs[0] else [], []])


@rule("permute transpose t")
def permute(call: Call) -> Split | None:
    order, given = list(range(len(call.shapes[0]))), call.arguments
    if "dim0" in given:
        order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
    else:
        order = [order[d] for d in given["dims"]] if "dims" in given else order[::-1]
    return by_labels(call, [sorted(order)], [order])


@rule("view _unsafe_view")
def view(call: Call) -> Split | None:
    """The samples stay at the same place in the order of the elements."""
    [shape], [output], rows = call.shapes, call.outputs, call.placements[0]
    if not isinstance(rows, Rows) or "dtype" in call.arguments or 0 in shape:
        return None
    before = math.prod(shape[: rows.dim]) * rows.outer
    for dim, size in enumerate(output):
        outer, rest = divmod(before, math.prod(output[:dim]))
        if rows.counts is not None and (outer, rest, size) == (1, 0, shape[rows.dim]):
            return Split([rows], [rows.at(dim)], sizes=("size",))
        if rows.counts is None and not rest and size % (outer * call.samples) == 0:
            found = Rows(dim, outer, size // (outer * call.samples))
            return Split([rows], [found], sizes=("size",))
    return None


@rule("expand")
def expand(call: Call) -> Split | None:
    split = pointwise(call)
    return split and split._replace(sizes=("size",))


@rule("repeat")
def repeat(call: Call) -> Split | None:
    [shape], [output], rows = call.shapes, call.outputs, call.placements[0]
    assert isinstance(rows, Rows)
    times = call.arguments["repeats"][dim := rows.dim + len(output) - len(shape)]
    if rows.counts is not None and times != 1:
        return None
    return Split([rows], [rows._replace(dim=dim, outer=rows.outer * times)])


@rule("cat")
def cat(call: Call) -> Split | None:
    """Along the samples, each piece has its own rows of every operand."""
    [dim], samples = call.dims("dim"), call.samples
    rows = next(each for each in call.placements if isinstance(each, Rows))
    if rows.dim != dim:
        labels = [_except(len(shape), {dim}) if shape != (0,) else [None] for shape in call.shapes]
        return by_labels(call, labels, [_except(len(call.outputs[0]), {dim})])
    unit = samples * rows.inner
    if any(len(shape) <= dim or not shape[dim] or shape[dim] % unit for shape in call.shapes):
        return None
    cuts = [Rows(dim, shape[dim] // unit, rows.inner) for shape in call.shapes]
    if any(own not in (cut, WHOLE) for own, cut in zip(call.placements, cuts, strict=True)):
        return None
    return Split(cuts, [Rows(dim, sum(cut.outer for cut in cuts), rows.inner)])


@rule("slice split split_with_sizes")
def take_apart(call: Call) -> Split | None:
    """Along the samples, it can undo `cat`, and take every n-th row of each."""
    [dim], [shape], rows = call.dims("dim"), call.shapes, call.placements[0]
    assert isinstance(rows, Rows)
    if rows.dim != dim or (call.outputs == [shape] and "start" in call.arguments):
        return Split([rows], [rows] * len(call.outputs))
    step, start = call.arguments.get("step", 1), call.arguments.get("start") or 0
    if (
        0 <= start < step > 1
        and not rows.inner % step
        and call.outputs[0][dim] * step == shape[dim]
    ):
        return Split([rows], [rows._replace(inner=rows.inner // step)])
    names = tuple({"start", "end", "split_size", "split_sizes"} & call.arguments.keys())
    given = [n for name in names for n in torch.tensor(call.arguments[name] or 0).view(-1).tolist()]
    unit = call.samples * rows.inner
    if rows.counts or step != 1 or any(n % unit and n < shape[dim] for n in given):
        return None
    outputs = [rows._replace(outer=output[dim] // unit) for output in call.outputs]
    return Split([rows], outputs, sizes=names) if all(own.outer for own in outputs) else None


@rule("index")
def index(call: Call) -> Split | None:
    """`paired` names a dimension whose index is each sample's own number."""
    shape, *indices = call.shapes
    dims = [d for d, each in enumerate(call.arguments["indices"]) if each is not None]
    if any(each is not None and each.dtype == torch.bool for each in call.arguments["indices"]):
        return None
    to, rest = tuple(torch.broadcast_shapes(*indices)), _except(len(shape), set(dims))
    kept, are_adjacent = [d for d in rest if d is not None], dims[-1] - dims[0] < len(dims)
    at, labels = dims[0] * are_adjacent, [broadcast(each, to) for each in indices]
    if (paired := call.arguments.get("paired")) is not None:
        own = labels[dims.index(paired)][indices[dims.index(paired)].index(call.samples)]
        rest = [own if d == paired else label for d, label in enumerate(rest)]
    return by_labels(call, [rest, *labels], [[*kept[:at], *broadcast(to, to), *kept[at:]]])


def _einsum(equation: str) -> Rule:
    """For a product of two operands, to which a first one may be added."""
    *factors, output = equation.replace("->", ",").split(",")

    def product(call: Call) -> Split | None:
        added = [
            [output[d] if isinstance(d, int) else None for d in broadcast(shape, call.outputs[0])]
            for shape in call.shapes[:-2]
        ]
        split = by_labels(call, [*added, *map(list, factors)], [list(output)])
        return None if added and split and split.outputs == [PARTIAL] else split

    return product


rule("mm addmm")(_einsum("ik,kj->ij"))
rule("bmm baddbmm")(_einsum("bik,bkj->bij"))
rule("mv addmv")(_einsum("ik,k->i"))
rule("dot")(_einsum("k,k->"))


@rule("_grouped_mm")
def grouped_product(call: Call) -> Split | None:
    """Each group of rows has a matrix of its own, as the tokens of each expert do."""
    if list(map(len, call.shapes)) != [2, 3, 1]:
        return None
    return by_labels(call, [[None, "k"], [None, "k", "j"], [None]], [[None, "j"]])


@rule("view_as_real view_as_complex")
def as_other_numbers(call: Call) -> Split | None:
    return _leading(call, min(_rank(call), len(call.outputs[0])))


@rule("embedding")
def embedding(call: Call) -> Split | None:
    if call.arguments["scale_grad_by_freq"]:
        return None
    ids = list(range(len(call.shapes[1])))
    return by_labels(call, [[None, None], ids], [[*ids, None]])


def _leading(call: Call, count: int) -> Split | None:
    """For an operator that treats the first `count` dimensions of its first operand as a batch."""

    def labels(shape: Shape, batch: int) -> Labels:
        return [d if d < batch else None for d in range(len(shape))]

    first, *others = call.shapes
    operands = [labels(first, count), *(labels(shape, 0) for shape in others)]
    split = by_labels(call, operands, [labels(shape, count) for shape in call.outputs])
    return split if split and PARTIAL not in split.outputs else None


def _rank(call: Call) -> int:
    return len(call.shapes[0])


@rule("convolution upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d")
@rule("upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d reflection_pad1d")
def batch_first(call: Call) -> Split | None:
    return _leading(call, 1)


@rule("max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d tril triu")
@rule("reflection_pad2d replication_pad2d")
def on_last_two(call: Call) -> Split | None:
    return _leading(call, _rank(call) - 2)


@rule("max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d pixel_shuffle pixel_unshuffle")
@rule("im2col")
def on_last_three(call: Call) -> Split | None:
    return _leading(call, _rank(call) - 3)


@rule("native_layer_norm _fused_rms_norm")
def layer_norm(call: Call) -> Split | None:
    return _leading(call, _rank(call) - len(call.arguments["normalized_shape"]))


@rule("native_group_norm")
def group_norm(call: Call) -> Split | None:
    split = _leading(call, 1)
    return split and split._replace(sizes=("N",))


@rule("constant_pad_nd")
def pad(call: Call) -> Split | None:
    padded = {_rank(call) - 1 - i // 2 for i, width in enumerate(call.arguments["pad"]) if width}
    return by_labels(call, *[[_except(_rank(call), padded)]] * 2)


@rule("unfold")
def unfold(call: Call) -> Split | None:
    labels = _except(_rank(call), {call.arguments["dimension"] % _rank(call)})
    return by_labels(call, [labels], [[*labels, None]])


# Operators on `PARTIAL` operands. Those that are linear can run on each term of the sum.

_SUMS = frozenset({"add", "sub", "rsub", "stack", "cat"})
_LINEAR = frozenset(
    {"neg", "sum", "mean", "clone", "detach", "alias", "view", "_unsafe_view", "expand", "squeeze"}
    | {"unsqueeze", "select", "slice", "t", "transpose", "permute", "_to_copy"}
)


def linear(name: str, call: Call, dtype: torch.dtype) -> Split | None:
    """`dtype` is the output's."""
    partial, given = [each is PARTIAL for each in call.placements], call.arguments
    if name in _SUMS:
        return Split([PARTIAL] * len(partial), [PARTIAL], once=("other",))
    is_scaled = name == "mul" or (name == "div" and partial[0] and not given.get("rounding_mode"))
    is_exact = not given.get("dtype") or (name != "view" and dtype.is_floating_point)
    if (is_scaled and sum(partial) == 1) or (name in _LINEAR and is_exact):
        return Split([None] * len(partial), [PARTIAL])
    return None
