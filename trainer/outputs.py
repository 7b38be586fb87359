"""Finds the predictions, and any losses, in what a model returns: a tensor, a tuple or a dict."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from shoal.strategies.containers import fields_of
from shoal.strategies.errors import ShoalError
from shoal.strategies.profiling.trace import output_of

Method = TypeVar("Method", bound=Callable[..., Any])

_PREDICTION_KEYS = ("logits", "out", "output", "predictions", "prediction", "preds", "pred")


def _parts(output: Any) -> dict[str, Tensor]:
    """The tensors directly in the output, by their keys, field names or places."""
    if isinstance(output, Tensor):
        return {"output": output}
    items = fields_of(output)
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", [f"output[{i}]" for i in range(len(output))])
        items = dict(zip(names, output, strict=True))
    return {str(name): item for name, item in (items or {}).items() if isinstance(item, Tensor)}


def predictions_in(output: Any) -> Tensor:
    """The output itself, its `logits` or the like, or the first tensor of a tuple."""
    if isinstance(output, Tensor):
        return output
    parts = {name: tensor for name, tensor in _parts(output).items() if tensor.dim()}
    key = next((key for key in _PREDICTION_KEYS if key in parts), None)
    if key is None and not (len(parts) == 1 or (parts and isinstance(output, tuple | list))):
        raise ShoalError(
            f"The model gives a {type(output).__name__} with the tensors {list(parts)}, and the "
            "task cannot tell which are the predictions.\nName them logits, or write a task whose "
            "loss(output, target) picks them."
        )
    return parts[key or next(iter(parts))]


def embedding_of(model: nn.Module, **texts: Tensor) -> Tensor:
    """A vector for each text, from the model's method `embed`, or else its `forward`."""
    embed = getattr(model, "embed", None)
    return predictions_in((embed if inspect.isroutine(embed) else model)(**texts))


def gives_the_same_logits(
    model: nn.Module, run: Callable[[], Any], input: dict[str, Tensor], count: int
) -> bool:
    """Compares the last `count` positions of `run` and a call, with a block's weights at a time."""

    def last(call: Callable[[], Any]) -> Tensor:
        return output_of(model, lambda: predictions_in(call()))[:, -count:].float()

    modes = {part: part.training for part in model.modules()}
    try:
        model.eval()
        ours, theirs = last(run), last(lambda: model(**input))
        return bool((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max())
    except Exception:  # it does not take those arguments
        return False
    finally:
        for part, mode in modes.items():
            part.training = mode


def has_predictions(output: Any) -> bool:
    return any(tensor.dim() for tensor in _parts(output).values())


def losses_in(output: Any) -> dict[str, Tensor]:
    """What in the output is a loss or is meant for one: scalars, and auxiliary logits."""
    return {
        name: tensor
        for name, tensor in _parts(output).items()
        if tensor.is_floating_point() and (not tensor.dim() or "aux" in name or "loss" in name)
    }


def reads_predictions(method: Method) -> Method:
    """Lets a task's method, which takes a tensor of predictions, take any model's output."""

    @functools.wraps(method)
    def wrapper(self: Any, output: Any, target: Any) -> Any:
        return method(self, predictions_in(output), target)

    vars(wrapper)["reads_predictions"] = True
    return cast(Method, wrapper)
