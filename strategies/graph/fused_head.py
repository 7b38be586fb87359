"""A rewrite of the graph: a language model's head and its cross-entropy become one node.

That node never holds all the logits. The head's own node stays in the graph, and runs only if
something else reads them. The loss is then the ordinary one.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.nodes import Node, Spec, Value
from shoal.strategies.graph.operators import Operators
from shoal.strategies.model import row_losses
from shoal.strategies.model.linear_cross_entropy import Options
from shoal.strategies.parallel.split.vocabulary import fused_loss, split_row_losses
from shoal.strategies.rules.placements import WHOLE, Piece, Rows
from shoal.strategies.rules.table import Split

_FEED_FORWARD = 4  # times the width: logits that are no wider take little of a model's memory
_RESHAPES = frozenset({"view", "_unsafe_view", "clone", "alias"})


def heads_in(model: nn.Module) -> Iterator[nn.Linear]:
    """The linear layers that the model or its parts name with `get_output_embeddings()`."""
    for part in model.modules():
        layer = getattr(type(part), "get_output_embeddings", lambda _: None)(part)
        if type(layer) is nn.Linear and layer.out_features > _FEED_FORWARD * layer.in_features:
            yield layer


def _path_from_head(logits: Value) -> list[Node] | None:
    """The head's node and those after it, if they only reshape, slice or widen its rows."""
    path: list[Node] = []
    while (node := logits.node) is not None and logits.real is None:
        path.insert(0, node)
        if node.head is not None:
            return path if len({each.grad_enabled for each in path}) == 1 else None
        before = node.inputs[0].spec if node.inputs else None
        if before is None or before.shape[-1:] != logits.spec.shape[-1:] or node.inputs[1:]:
            return None
        is_widened = torch.promote_types(before.dtype, logits.spec.dtype) == logits.spec.dtype
        is_cast = node.name == "_to_copy" and is_widened and before.device == logits.spec.device
        if not (node.name in _RESHAPES or node.name == "slice" or is_cast):
            return None
        logits = node.inputs[0]
    return None


def is_possible(logits: Any, target: Any) -> bool:
    if type(logits) is not Lazy or logits.dim() != 2 or target.is_floating_point():
        return False
    path = _path_from_head(logits.value) if target.shape == logits.shape[:1] else None
    return path is not None and path[0].grad_enabled == torch.is_grad_enabled()


def _on_host(count: Tensor) -> Callable[[], int | None]:
    """Starts to copy a number. Reading it waits only for what the device was given before."""
    if not count.is_cuda:
        return lambda: int(count) if count.is_cpu else None
    copy, copied = count.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(count.device))

    def read() -> int:
        copied.synchronize()
        return int(copy)

    return read


def _through(path: list[Node]) -> Callable[[Piece, Tensor], Tensor]:
    """Does to the head's input what these nodes do to its logits."""
    steps = [(each.name, each.run, each.outputs[0].shape_in) for each in path]

    def run(piece: Piece, hidden: Tensor) -> Tensor:
        for name, step, shape_in in steps:
            if name == "slice":
                [hidden] = step(piece, [hidden])
            elif name != "_to_copy":
                hidden = hidden.reshape(*shape_in(piece)[:-1], hidden.shape[-1])
        return hidden

    return run


def _count_of(ops: Operators, target: Value, ignored: int) -> list[Value]:
    """If it follows from the batch alone, a stage starts to count before its blocks."""

    def count(_: Piece, given: list[Tensor]) -> list[Any]:
        return [_on_host((given[0] != ignored).sum())]

    if not target.is_data:
        return []
    node, spec = (
        Node("count", count, [target], ops.graph.layer),
        Spec.dense((), torch.long, target.spec.device),
    )
    return ops.emit(node, Split([None], [WHOLE]), [spec], 0)


def _in_place_of(ops: Operators, loss: Value, node: Node, heads: list[Node]) -> Value:
    node.unfused, node.casts = loss.node, {k: v for head in heads for k, v in head.casts.items()}
    split = Split([None] * len(node.inputs), [loss.placement])
    return ops.emit(node, split, [loss.spec], loss.key, max(h.outputs[0].home for h in heads))[0]


def fuse(ops: Operators, total: Value, options: dict[str, Any]) -> Value:
    """Returns a value that equals `total`, a summed cross-entropy, and needs no logits."""
    loss = total.node
    assert loss is not None
    head, *path = _path_from_head(loss.inputs[0]) or []
    target, dtype = loss.inputs[1], head.outputs[0].spec.dtype
    compiled, through = head.compiled_loss, _through(path)
    ignored, smoothing = options.get("ignore_index", IGNORED), options.get("label_smoothing", 0.0)
    counts = _count_of(ops, target, ignored)

    def run(piece: Piece, given: list[Any]) -> list[Tensor]:
        hidden, labels, weight, *bias = given[: len(given) - len(counts)]
        labels = labels if ignored == IGNORED else labels.masked_fill(labels == ignored, IGNORED)
        counted = given[-1] if counts else lambda: None
        settings = Options(dtype, smoothing, counted, node.on_loss, compiled)
        hidden = through(piece, hidden)
        return [fused_loss(hidden, weight, (*bias, None)[0], labels, settings, total.spec.dtype)]

    inputs = [head.inputs[0], target, *(head.head or ()), *counts]
    return _in_place_of(ops, total, node := Node("fused head", run, inputs, head.layer), [head])


def fuse_rows(ops: Operators, losses: Value, function: row_losses.RowFunction) -> Value:
    """Likewise for `row_losses`. Its first logits are a head's, and the others may be."""
    assert losses.node is not None
    target, *logits = losses.node.inputs
    paths, counts = list(map(_path_from_head, logits)), _count_of(ops, target, IGNORED)
    operands = [
        [path[0].inputs[0], *(path[0].head or ())] if path else [own]
        for own, path in zip(logits, paths, strict=True)
    ]
    throughs = [_through((path or [])[1:]) for path in paths]
    are_fixed = [bool(path and not path[0].grad_enabled) for path in paths]
    dtypes = [
        (path[0].outputs[0] if path else own).spec.dtype
        for own, path in zip(logits, paths, strict=True)
    ]

    def run(piece: Piece, given: list[Any]) -> list[Tensor]:
        labels, rest, heads = given[1], iter([given[0], *given[2:]]), []
        for own, through, is_fixed in zip(operands, throughs, are_fixed, strict=True):
            hidden, *weights = (x.detach() if is_fixed else x for x in islice(rest, len(own)))
            heads.append(row_losses.Head(through(piece, hidden), *weights))
        return [
            split_row_losses(
                row_losses.Options(
                    function, dtypes, losses.spec.dtype, next(rest, lambda: None), node.on_loss
                ),
                labels,
                heads,
            )
        ]

    first, *others = (value for own in operands for value in own)
    node = Node("fused head", run, [first, target, *others, *counts], ops.graph.layer)
    return _in_place_of(ops, losses, node, [path[0] for path in paths if path])


def has_whole_rows(hidden: Value) -> bool:
    rows = hidden.placement
    return rows is WHOLE or (type(rows) is Rows and rows.dim < len(hidden.spec.shape) - 1)
