"""Runs a model without its head, which then becomes a part of the loss.

The head passes its input on, so the model's `logits` are the hidden states. All that watches a
step sees ordinary tensors, and one operation that uses the head's weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.head.linear_cross_entropy import Options, linear_cross_entropy
from shoal.strategies.step import glue
from shoal.strategies.step.attributes import replaced_attributes
from shoal.strategies.step.batches import IGNORED, Microbatch
from shoal.strategies.step.layers_and_loss import LayersAndLoss
from shoal.strategies.step.metrics import MetricSum


class FusedHead:
    """A linear `layer` whose output is the `model`'s logits, and is used for nothing else.

    `predictions_in` finds those in the model's output. If the model `takes_labels`, as one of
    transformers' does, the fused loss replaces its `loss_function`.
    """

    def __init__(
        self,
        model: nn.Module,
        layer: nn.Linear,
        predictions_in: Callable[[Any], Tensor],
        label_smoothing: float = 0.0,
        takes_labels: bool = False,
    ) -> None:
        self.layer, self.predictions_in = layer, predictions_in
        self.label_smoothing, self.takes_labels = label_smoothing, takes_labels
        self.is_bypassed = False
        self.outputs: list[Tensor] | None = None  # the layer's, while someone collects them
        self._model = model
        self._holders = [part for part in model.modules() if layer in part.modules()]

    @compat.disable_dynamo
    def _pass_on(self, input: Tensor) -> Tensor:
        output = input.view_as(input)  # a tensor of its own, so that it counts as the block's
        if self.outputs is not None:
            self.outputs.append(output)
        return output

    def _is_possible(self) -> bool:
        """A hook must see the logits. transformers rounds float64 ones for its own loss."""
        is_rounded = self.takes_labels and self.layer.weight.dtype == torch.float64
        is_replaced = "forward" in vars(self.layer) or type(self.layer) is not nn.Linear
        return not (is_rounded or is_replaced or any(map(compat.has_output_hooks, self._holders)))

    def loss_function(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's own."""

    @contextmanager
    def bypassing(self) -> Iterator[None]:
        """Leaves the layer out within the block, if that is possible now."""
        changes: list[tuple[Any, str, Any]] = []
        if self._is_possible():
            changes += [(self.layer, "forward", self._pass_on), (self, "is_bypassed", True)]
            changes += [(self._model, "_loss_function", self.loss_function)] * self.takes_labels
        with replaced_attributes(changes):
            yield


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
    """For a module with a `fused_head`. In training, its loss is known in the backward pass."""

    def _forward(self, microbatch: Microbatch) -> tuple[Any, Any]:
        head: FusedHead = self.module.fused_head
        if not head.is_bypassed:
            return super()._forward(microbatch)
        with glue.outside_glue():
            target = microbatch.target
            target = F.pad(target[..., 1:], (0, 1), value=IGNORED) if head.takes_labels else target
            counted = _on_host(count := (target != IGNORED).sum())
        outputs: list[Tensor] = []
        head.outputs = outputs
        try:
            output = self._call_model(microbatch)
        finally:
            head.outputs = None
        hidden, weight, bias = head.predictions_in(output), head.layer.weight, head.layer.bias
        with glue.outside_glue():
            if len(outputs) != 1 or outputs[0] is not hidden or hidden.shape[:-1] != target.shape:
                raise ShoalError(
                    "The model's logits are not just its head's output for each target, as they "
                    "were in the first batch.\nTry task.fuse_head=false."
                )
            tensors = [hidden, weight, *([] if bias is None else [bias])]
            is_later = self.training and any(tensor.requires_grad for tensor in tensors)
        report = self.loss_to_come(microbatch) if is_later else None
        options = Options(head.label_smoothing, counted, report)
        total = linear_cross_entropy(hidden, weight, bias, target, options)
        return output, self.module.with_other_losses(output, MetricSum(total, count))
