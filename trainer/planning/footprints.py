"""The memory that one layer needs for one chunk, in each of the ways that it may be run."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.strategies.batchnorm.patching import batch_norms_in, patch_batch_norms
from shoal.strategies.measuring.memory_tracker import MemoryTracker, storages
from shoal.strategies.model.activation_checkpointing import LayerRunner
from shoal.strategies.pipeline.embedding_grads import PendingRows
from shoal.strategies.pipeline.layer_timing import as_leaves
from shoal.strategies.pipeline.weight_grads import Product, WeightGrads, add_product, add_products
from shoal.strategies.step.batches import Microbatch, tensors_in
from shoal.strategies.step.metrics import Objective


class Footprint(NamedTuple):
    """Bytes. The peaks are over what was there before the forward pass: weights, and the input."""

    made: float  # of the output, without what is only passed on
    inner: float  # saved for the backward pass, apart from input and output
    holds_output: float  # saved of what it made
    holds_input: float  # saved or passed on
    queued: float  # waiting for the weight gradients, if they are put off
    plain_inner: float  # outside a pipeline, where autocast's copies of weights are saved too
    forward_peak: float
    plain_peak: float  # of the backward pass, outside a pipeline
    full_peak: float  # in a pipeline
    split_peak: float  # with the weight gradients put off
    weights_peak: float  # of making those later, which takes copies under autocast


class _Sink(torch.autograd.Function):
    """Stands in for the later layers: it makes gradients, and holds neither them nor its inputs."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.outlines = [
            (torch.empty_like(output, device="meta"), output.device) for output in outputs
        ]
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ones_like(outline, device=device) for outline, device in ctx.outlines)


def _sizes(value: Any) -> dict[int, int]:
    return {key: storage.nbytes() for key, storage in storages(tensors_in(value)).items()}


def _total(sizes: dict[int, int], keys: Iterable[int]) -> int:
    return sum(sizes.get(key, 0) for key in set(keys))


def _episode(
    runner: LayerRunner,
    value: Any,
    chunk: Microbatch,
    objective: Objective | None,
    queue: Callable[[Product], None] | None,
) -> tuple[list[float], int, int]:
    """The first four figures of a footprint, and the peaks of the two passes."""
    value, weight_grads, rows = as_leaves(value), WeightGrads(), PendingRows()
    saved: list[torch.UntypedStorage] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.extend(storages(tensor).values())
        return tensor.detach()

    with MemoryTracker() as tracker, patch_batch_norms(batch_norms_in(*runner.layers), pooled=True):
        with (
            weight_grads.intercepting(runner.layers) if queue else nullcontext(),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        ):
            output = runner(value, chunk, objective)
        output = [output["loss"].total] if objective else tensors_in(output)
        given, passed, held = _sizes(value), _sizes(output), set(map(id, saved))
        saved.clear()
        made = _total(passed, passed.keys() - given.keys())
        kept = [made, max(0, tracker.level - made), _total(passed, held - given.keys())]
        kept.append(_total(given, held | passed.keys()))
        forward_peak = tracker.peak
        roots = [root for root in tensors_in(output) if root.grad_fn is not None]
        sink = _Sink.apply(*roots) if roots else None
        del output, roots
        tracker.take_peak()
        with weight_grads.queuing(queue, rows):
            if sink is not None:
                sink.backward()
        rows.add_all()
        return list(map(float, kept)), forward_peak, tracker.peak


def footprint(
    runner: LayerRunner, value: Any, chunk: Microbatch, objective: Objective | None
) -> Footprint:
    products: list[Product] = []
    kept, forward_peak, split_peak = _episode(runner, value, chunk, objective, products.append)
    queued = sum(_sizes([product[1:] for product in products]).values())
    plain, plain_peak, full_peak, weights_peak = kept, split_peak, split_peak, 0
    if products or any(type(m) is nn.Embedding for m in runner.layers[0].modules()):  # else alike
        with MemoryTracker() as tracker:
            add_products(products)
        weights_peak = tracker.peak
        full_peak = _episode(runner, value, chunk, objective, add_product)[2]
        plain, plain_forward, plain_peak = _episode(runner, value, chunk, objective, None)
        forward_peak = max(forward_peak, plain_forward)
    peaks = (forward_peak, plain_peak, full_peak, split_peak, weights_peak)
    return Footprint._make([*kept, queued, plain[1], *peaks])
