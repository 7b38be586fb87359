"""Measures the memory that one layer needs for one micro-batch, in each way that it may run."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.strategies.containers import tensors_in
from shoal.strategies.profiling.layer_timing import TracedLayer
from shoal.strategies.profiling.memory_tracker import MemoryTracker, storages
from shoal.strategies.runtime.embedding_grads import PendingEmbeddingGrads
from shoal.strategies.runtime.weight_grads import (
    DeferredGrad,
    WeightGrads,
    accumulate_weight_grad,
    accumulate_weight_grads,
)


class Footprint(NamedTuple):
    """A layer's memory, in bytes.

    Peaks exclude what exists before the forward pass: the weights and the input.
    """

    new_output: float  # the output, without tensors that are only passed through
    inner: float  # saved for the backward pass, apart from input and output
    saved_output: float  # the part of `new_output` that is saved for the backward pass
    saved_input: float  # the part of the input that is saved, or passed through
    pinned: float  # what its inputs' gradients keep alive beyond their size, being views
    queued: float  # kept for the weight gradients, if those are deferred
    unpipelined_inner: float  # `inner` outside a pipeline, with autocast's copies of the weights
    forward_peak: float
    unpipelined_peak: float  # of the backward pass, outside a pipeline
    full_peak: float  # of the backward pass in a pipeline, weight gradients included
    split_peak: float  # the same, with the weight gradients deferred
    weights_peak: float  # of computing the deferred ones, which takes copies under autocast
    selected: float = 0.0  # `inner` under selective checkpointing


class _Sink(torch.autograd.Function):
    """Replaces the later layers: it produces gradients, and keeps neither them nor its inputs."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.metas = [(torch.empty_like(output, device="meta"), output.device) for output in outputs]
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ones_like(meta, device=device) for meta, device in ctx.metas)


def _sizes(value: Any) -> dict[int, int]:
    return {key: storage.nbytes() for key, storage in storages(tensors_in(value)).items()}


def _total(sizes: dict[int, int], keys: Iterable[int]) -> int:
    return sum(sizes.get(key, 0) for key in set(keys))


def _in_layout_of(weight: Tensor, grad: Tensor) -> Tensor:
    """Copies a gradient of another memory format, as autograd does with a weight's first one."""
    if grad.is_sparse or grad.stride() == weight.stride():
        return grad
    return torch.empty_like(weight).copy_(grad)


def _measure_passes(
    layer: TracedLayer,
    queue: Callable[[DeferredGrad], None] | None,
) -> tuple[list[float], int, int]:
    """Runs a forward and a backward pass under the memory tracker.

    Returns the first five fields of a `Footprint`, and the peak of each pass. `queue` takes the
    weight gradients' work, as in a pipeline; with None, autograd does it as usual.
    """
    value, weight_grads, rows = layer.inputs(), WeightGrads(), PendingEmbeddingGrads()
    saved: list[torch.UntypedStorage] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.extend(storages(tensor).values())
        return tensor.detach()

    stores: dict[int, int] = {}  # the storages of the inputs' gradients

    def note_gradient(grad: Tensor) -> None:
        for key, size in _sizes(grad).items():
            stores[key] = stores.get(key, size) - grad.nbytes

    with (
        ExitStack() as hooks,
        MemoryTracker() as tracker,
    ):
        for leaf in (leaf for leaf in value.values() if leaf.requires_grad):
            hooks.enter_context(leaf.register_hook(note_gradient))
        for kernel in (p for p in layer.block.parameters() if p.dim() > 2 and p.requires_grad):
            hooks.enter_context(kernel.register_hook(partial(_in_layout_of, kernel)))
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = layer.run(value, weight_grads=weight_grads if queue else None)
        given, passed, held = _sizes(value), _sizes(output), set(map(id, saved))
        saved.clear()
        new_output = _total(passed, passed.keys() - given.keys())
        kept = [new_output, max(0, tracker.level - new_output), _total(passed, held - given.keys())]
        kept.append(_total(given, held | passed.keys()))
        forward_peak = tracker.peak
        roots = [root for root in tensors_in(output) if root.grad_fn is not None]
        sink = _Sink.apply(*roots) if roots else None
        del output, roots
        tracker.take_peak()
        with weight_grads.deferring(queue, rows):
            if sink is not None:
                sink.backward()
        rows.add_all()
        kept.append(sum(max(0, rest) for rest in stores.values()))
        return list(map(float, kept)), forward_peak, tracker.peak


def _kept_selectively(layer: TracedLayer) -> int:
    given = layer.inputs()
    with MemoryTracker() as tracker:
        passed = _sizes(output := layer.run(given, "selective"))
        level = tracker.level
    del output
    return max(0, level - _total(passed, passed.keys() - _sizes(given).keys()))


def footprint(layer: TracedLayer, is_selective: bool = False) -> Footprint:
    products: list[DeferredGrad] = []
    kept, forward_peak, split_peak = _measure_passes(layer, products.append)
    queued = sum(_sizes([product[1:] for product in products]).values())
    unpipelined, unpipelined_peak, full_peak, weights_peak = kept, split_peak, split_peak, 0
    # Any other layer runs the same in all three ways.
    if products or any(type(m) is nn.Embedding for m in layer.block.modules()):
        with MemoryTracker() as tracker:
            accumulate_weight_grads(products)
        weights_peak = tracker.peak
        full_peak = _measure_passes(layer, accumulate_weight_grad)[2]
        unpipelined, unpipelined_forward, unpipelined_peak = _measure_passes(layer, None)
        forward_peak = max(forward_peak, unpipelined_forward)
    selected = _kept_selectively(layer) if is_selective else 0
    peaks = (forward_peak, unpipelined_peak, full_peak, split_peak, weights_peak)
    return Footprint(*[*kept, queued, unpipelined[1], *peaks, selected])
