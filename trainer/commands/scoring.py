"""The rows of `shoal predict` for a model that gives labels, scores or vectors."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from shoal.strategies.compat import tree_map
from shoal.strategies.containers import tensors_in
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.module_contract import call_model
from shoal.trainer.outputs import predictions_in
from shoal.trainer.protocol.checkpoint import CheckpointMetadata

_SORTED_TOGETHER = 1 << 18  # values of inputs

Input = tuple[str, Any]  # a name, and a tensor or a dict or tuple of them


def _shapes(input: Input) -> list[Any]:
    return [tensor.shape for tensor in tensors_in(input[1])]


@torch.inference_mode()
def _call(model: Any, batch: list[Input]) -> Tensor:
    def placed(x: Tensor) -> Tensor:
        return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)

    weight = next(model.parameters())
    try:
        x = tree_map(placed, default_collate([input for _, input in batch]))
        if isinstance(x, dict) and len(x) == 1:  # as in training
            [x] = x.values()
        if inspect.isroutine(getattr(model, "embed", None)) and isinstance(x, dict):
            output = model.embed(**x)
        else:
            output = call_model(model, tuple(x) if isinstance(x, list) else x)
    except (TypeError, NotImplementedError, AttributeError) as error:
        raise ShoalError(
            f"{type(model).__name__} cannot be called on the input {batch[0][0]:.100}: {error}\n"
            "Give it a forward method that takes what for_predicting yields, or name a part."
        ) from error
    return predictions_in(output).reshape(len(batch), -1).double().cpu()


def _outputs(model: Any, inputs: Iterator[Input], size: int) -> Iterator[tuple[str, Tensor]]:
    """In the inputs' order. A batch has nearby inputs of the same shapes, so none needs padding."""
    for first in inputs:
        values = max(1, sum(tensor.numel() for tensor in tensors_in(first[1])))
        some = [
            first,
            *itertools.islice(inputs, max(size, min(_SORTED_TOGETHER // values, 4096)) - 1),
        ]
        shapes = list(map(_shapes, some))
        found, order = dict[int, Tensor](), sorted(range(len(some)), key=shapes.__getitem__)
        for _, alike in itertools.groupby(order, shapes.__getitem__):
            while places := list(itertools.islice(alike, size)):
                found |= dict(zip(places, _call(model, [some[i] for i in places]), strict=True))
        yield from ((name, found[i]) for i, (name, _) in enumerate(some))


def _labelled(logits: Tensor, classes: list[str], are_several: bool) -> list[Any]:
    """Several labels are those that are likelier than not, the likeliest first."""
    chances = logits.sigmoid() if are_several else logits.softmax(0)
    best = chances.argsort(descending=True, stable=True)[
        : int((logits > 0).sum()) if are_several else 1
    ]
    names = (classes[i] if classes[i:] else str(i) for i in best.tolist())
    return ["; ".join(names), "; ".join(f"{chance:.6g}" for chance in chances[best])]


def rows(
    model: Any, inputs: Iterator[Input], run: CheckpointMetadata, size: int
) -> Iterator[list[Any]]:
    """Yields the header and the rows. Without classes, a row has all of the model's outputs."""
    header, label_type = None, run.label_type
    for name, output in _outputs(model, inputs, size):
        if header is None:
            values = (
                ["score"]
                if label_type == "number" and len(output) == 1
                else [f"output_{i}" for i in range(len(output))]
            )
            yield (header := ["input", *(["label", "probability"] if run.classes else values)])
        if not run.classes and len(header) != 1 + len(output):
            raise ShoalError(
                f"The output for {name} has another size than those before it.\n"
                "Pad the inputs to one length in for_predicting."
            )
        yield [
            name,
            *(
                _labelled(output, run.classes, label_type == "classes")
                if run.classes
                else output.tolist()
            ),
        ]
