"""Runs a model without its head, which then becomes a part of the loss.

The head gives `LazyLogits`. All that watches a step sees a block's usual result, and then one
operation that uses the head's weight. If the model reads its logits after all, they are computed,
and the loss is the ordinary one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.data.batches import IGNORED, Microbatch
from shoal.strategies.head.lazy_logits import LazyLogits, fused_loss, lazy_linear
from shoal.strategies.lightning.layers_and_loss import LayersAndLoss
from shoal.strategies.lightning.metric_sums import MetricSum
from shoal.strategies.model.linear_cross_entropy import Options


class FusedHead:
    """A linear `layer` whose output is, as a rule, the `model`'s logits and used for nothing else.

    `predictions_in` finds those in the model's output. If the model `takes_labels`, as one of
    transformers' does, the fused loss replaces its `loss_function`.
    """

    def __init__(
        self,
        model: Any,
        layer: nn.Linear,
        predictions_in: Callable[[Any], Tensor],
        takes_labels: bool = False,
    ) -> None:
        self.layer, self.predictions_in, self.takes_labels = layer, predictions_in, takes_labels
        self.is_training = False
        self.bypass: object | None = None  # a new one for each time that the layer is left out
        self.scored: LazyLogits | None = None  # what the model has given to its `loss_function`
        self._model = model
        self._own_loss = model.loss_function if takes_labels else None
        self._holders = [part for part in model.modules() if layer in part.modules()]

    @compat.disable_dynamo
    def lazily(self, input: Tensor) -> Tensor:
        """Stands in for the layer's `forward`. In training, the gradient has to reach its input."""
        if self.is_training and not (torch.is_grad_enabled() and input.requires_grad):
            return nn.Linear.forward(self.layer, input)
        own = self.bypass
        return lazy_linear(input, self.layer.weight, self.layer.bias, lambda: self.bypass is own)

    def loss_function(self, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's own."""
        if not is_unread(logits):
            return self._own_loss and self._own_loss(logits, *args, **kwargs)
        self.scored = logits
        return None

    def _is_possible(self) -> bool:
        """A hook may keep the logits. transformers rounds float64 ones for its own loss."""
        if self.takes_labels and (
            self.layer.weight.dtype == torch.float64 or not _runs_only_transformers(self._model)
        ):
            return False
        is_replaced = "forward" in vars(self.layer) or type(self.layer) is not nn.Linear
        return not (is_replaced or any(map(compat.has_output_hooks, self._holders)))

    @contextmanager
    def bypassing(self) -> Iterator[None]:
        """Leaves the layer out within the block, if that is possible now."""
        changes: list[tuple[Any, str, Any]] = []
        if self._is_possible():
            changes += [(self.layer, "forward", self.lazily), (self, "bypass", object())]
            changes += [(self._model, "_loss_function", self.loss_function)] * self.takes_labels
        with replaced_attributes(changes):
            yield


def _runs_only_transformers(model: nn.Module) -> bool:
    """Whether no other code stands round the model's loss.

    Such code could, in any step, change the labels or use the loss, which is not known yet.
    A decorator takes the `__module__` of the function that it wraps, but has its own globals.
    """
    forward = model.forward
    homes = getattr(forward, "__module__", ""), getattr(forward, "__globals__", {}).get("__name__")
    is_theirs = all(str(home).startswith("transformers.") for home in homes)
    return is_theirs and not compat.forward_pre_hooks(model)


def is_unread(logits: Any) -> TypeGuard[LazyLogits]:
    return isinstance(logits, LazyLogits) and logits.call.values is None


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


class LayersAndFusedLoss(LayersAndLoss):
    """For a module with a `fused_head`, a `task` and `with_other_losses`.

    In training, its loss is known only in the backward pass.
    """

    def _forward(self, microbatch: Microbatch) -> tuple[Any, Any]:
        head: FusedHead = self.module.fused_head
        if head.bypass is None:
            return super()._forward(microbatch)
        with glue.outside_glue():
            target = microbatch.target
            target = F.pad(target[..., 1:], (0, 1), value=IGNORED) if head.takes_labels else target
            counted = _on_host(count := (target != IGNORED).sum())
        head.is_training, head.scored = self.training, None
        output = self._call_model(microbatch)
        with glue.outside_glue():
            logits, head.scored = head.scored, None
            if not head.takes_labels and is_unread(found := head.predictions_in(output)):
                logits = found if found.shape[:-1] == target.shape else None
        if logits is None:
            return output, self.module.loss(output, microbatch.target)
        smoothing = 0.0 if head.takes_labels else self.module.task.label_smoothing
        report = self.loss_to_come(microbatch) if self.training else None
        options = Options(logits.call.dtype, smoothing, counted, report)
        total = fused_loss(logits, logits.call.weight, target, options)
        return output, self.module.with_other_losses(output, MetricSum(total, count))
