"""Patches how BatchNorm layers compute batch statistics, and when they update the running ones.

Replacing the modules, as torch's converter does, drops whatever a subclass adds, such as a fused
activation. Here each layer keeps its class, and only its call of `F.batch_norm` is rerouted.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.compat import BatchNormBase
from shoal.strategies.errors import ShoalWarning, plural
from shoal.strategies.options import MIN_BATCH_NORM_SAMPLES
from shoal.strategies.parallel.batchnorm.moments import Moments, Running
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates

# Takes input, weight, bias, epsilon and any running statistics that are due for an update. Returns
# the output, and the statistics that it used, or None if it has made that update itself.
Kernel = Callable[[Tensor, Tensor, Tensor, float, Running | None], tuple[Tensor, Moments | None]]

_PLAIN_FORWARDS = (BatchNormBase.forward, nn.SyncBatchNorm.forward)


def batch_norms_in(*layers: nn.Module) -> list[BatchNormBase]:
    parts = dict.fromkeys(part for layer in layers for part in layer.modules())
    return [part for part in parts if isinstance(part, BatchNormBase)]


def local_kernel(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, _: Running | None
) -> tuple[Tensor, Moments]:
    """The `Kernel` without communication: torch's batch norm, returning its statistics too.

    Unlike `F.batch_norm`, it accepts a single value per channel, which a short batch can leave.
    """
    mean, var = weight.new_zeros(2, len(weight))
    # With a momentum of 1, the running statistics become the batch's.
    output = torch.batch_norm(
        x, weight, bias, mean, var, True, 1.0, eps, torch.backends.cudnn.enabled
    )
    values = x.numel() // x.shape[1]
    return output, Moments.of(mean, var if values > 1 else torch.zeros_like(var), values, True)


class _Intercept(TorchFunctionMode):
    """Reroutes calls of `F.batch_norm` within the block."""

    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self.batch_norm = batch_norm
        self.was_called = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_called |= func is F.batch_norm
        return (self.batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


class PatchedForward:
    """Replaces one BatchNorm layer's `forward`, so that it trains with `kernel`."""

    def __init__(
        self, layer: BatchNormBase, kernel: Kernel, pool: PendingUpdates | None = None
    ) -> None:
        self._layer = layer
        self._kernel = kernel
        self._pool = pool
        patched = vars(layer).get("forward")
        self.patched: Any = patched.patched if isinstance(patched, PatchedForward) else patched

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._layer.training:
            return self._train(*args, **kwargs)
        return self._own_forward()(*args, **kwargs)

    def _is_plain(self) -> bool:
        return self.patched is None and type(self._layer).forward in _PLAIN_FORWARDS

    def _own_forward(self) -> Any:
        kind = BatchNormBase if self._is_plain() else type(self._layer)
        return self.patched or kind.forward.__get__(self._layer)

    # Tracing it would tie a graph to the pool's contents, and fix whether this is a backward pass.
    @compat.disable_dynamo
    def _train(self, *args: Any, **kwargs: Any) -> Any:
        layer, is_plain = self._layer, self._is_plain()
        # Only activation checkpointing runs a layer during a backward pass.
        if self._pool is not None and not compat.in_backward_pass():
            self._pool.note_call(layer, counts_itself=not is_plain)
        if is_plain:
            return self._plain_forward(*args, **kwargs)
        with _Intercept(self._batch_norm) as intercept:
            output = self._own_forward()(*args, **kwargs)
        if not intercept.was_called:
            warnings.warn(
                f"{type(layer).__name__} does not call F.batch_norm, so it is not synchronised, "
                "and sees each chunk as a batch.",
                ShoalWarning,
                stacklevel=1,
            )
        return output

    def _plain_forward(self, input: Tensor) -> Tensor:
        """Does what torch's `forward` does, but without a GPU sync to read the batch counter."""
        layer = self._layer
        compat.check_input_dim(layer, input)
        running: tuple[Any, Any] = (None, None)
        momentum: Any = layer.momentum
        if layer.track_running_stats:
            running = (layer.running_mean, layer.running_var)
            if self._pool is None and (counter := layer.num_batches_tracked) is not None:
                counter.add_(1)
                momentum = 1 / counter.double() if momentum is None else momentum
        momentum = 0.0 if momentum is None else momentum
        return self._batch_norm(
            input, *running, layer.weight, layer.bias, True, momentum, layer.eps
        )

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: Any = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(
                input, running_mean, running_var, weight, bias, False, momentum, eps
            )
        dtype, channels = torch.promote_types(input.dtype, torch.float32), input.shape[1]
        weight = input.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype)
        bias = input.new_zeros(channels, dtype=dtype) if bias is None else bias.to(dtype)
        running = None
        if running_mean is not None and running_var is not None and not compat.in_backward_pass():
            running = Running(running_mean, running_var, momentum)
        due = running if self._pool is None else None
        output, moments = self._kernel(input, weight, bias, eps, due)
        if running is not None and moments is not None:
            if self._pool is None:
                moments.update([running[:2]], momentum)
            else:
                self._pool.add(self._layer, running[:2], momentum, moments)
        return output


@contextmanager
def patch_batch_norms(
    layers: Iterable[BatchNormBase],
    kernel: Kernel = local_kernel,
    pool: PendingUpdates | None = None,
) -> Iterator[None]:
    """Makes `layers` train with `kernel` within the block.

    With a `pool`, the updates of the running statistics wait there.
    """
    before = {layer: vars(layer).get("forward") for layer in layers}
    for layer in before:
        vars(layer)["forward"] = PatchedForward(layer, kernel, pool)
    try:
        yield
    finally:
        for layer, forward in before.items():
            del vars(layer)["forward"]
            if forward is not None:
                vars(layer)["forward"] = forward


def warn_of_split(seen: int, samples: int) -> None:
    """Warns if BatchNorm has `seen` of a batch's `samples` at a time, and not all of them."""
    if seen >= samples:
        return
    text = f"BatchNorm sees only {plural(seen, 'sample')} at a time, so the result is not that of "
    text += f"the whole batch of {samples}."
    if seen < MIN_BATCH_NORM_SAMPLES:
        text += f" Fewer than {MIN_BATCH_NORM_SAMPLES} can cost accuracy: try a larger batch or "
        text += "fewer chunks."
    warnings.warn(text, ShoalWarning, stacklevel=1)
