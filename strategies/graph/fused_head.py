"""A rewrite of the graph: a language model's head and its cross-entropy become one node.

That node never holds all the logits. The head's own node stays in the graph, and runs only if
something else reads them. The loss is then the ordinary one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.nodes import Node, Spec, Value
from shoal.strategies.graph.operators import Operators
from shoal.strategies.model.linear_cross_entropy import Options
from shoal.strategies.parallel.split.vocabulary import fused_loss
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


def fuse(ops: Operators, total: Value, options: dict[str, Any]) -> Value:
    """Returns a value that equals `total`, a summed cross-entropy, and needs no logits."""
    loss = total.node
    assert loss is not None
    head, *path = _path_from_head(loss.inputs[0]) or []
    target, dtype = loss.inputs[1], head.outputs[0].spec.dtype
    compiled = head.compiled_loss
    ignored, smoothing = options.get("ignore_index", IGNORED), options.get("label_smoothing", 0.0)
    steps = [(each.name, each.run, each.outputs[0].shape_in) for each in path]

    def count(_: Piece, given: list[Tensor]) -> list[Any]:
        """It follows from the batch alone, so a stage starts it before its blocks."""
        return [_on_host((given[0] != ignored).sum())]

    def run(piece: Piece, given: list[Any]) -> list[Tensor]:
        hidden, labels, weight, *bias = given[: len(given) - len(counts)]
        for name, step, shape_in in steps:
            if name == "slice":
                [hidden] = step(piece, [hidden])
            elif name != "_to_copy":
                hidden = hidden.reshape(*shape_in(piece)[:-1], hidden.shape[-1])
        labels = labels if ignored == IGNORED else labels.masked_fill(labels == ignored, IGNORED)
        counted = given[-1] if counts else lambda: None
        settings = Options(dtype, smoothing, counted, node.on_loss, compiled)
        return [fused_loss(hidden, weight, (*bias, None)[0], labels, settings, total.spec.dtype)]

    counts: list[Value] = []
    if target.is_data:
        spec = Spec.dense((), torch.long, target.spec.device)
        counts = ops.emit(
            Node("count", count, [target], loss.layer), Split([None], [WHOLE]), [spec], 0
        )
    node = Node(
        "fused head", run, [head.inputs[0], target, *(head.head or ()), *counts], head.layer
    )
    node.unfused, node.casts = loss, head.casts
    split = Split([None] * len(node.inputs), [total.placement])
    return ops.emit(node, split, [total.spec], total.key, head.outputs[0].home)[0]


def has_whole_rows(hidden: Value) -> bool:
    rows = hidden.placement
    return rows is WHOLE or (type(rows) is Rows and rows.dim < len(hidden.spec.shape) - 1)
