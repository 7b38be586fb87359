"""Times each layer on a real chunk, one layer at a time, so that no rank builds the whole model."""

import copy
import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins import Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from shoal.strategies.batches import Chunk, shapes_of, tensors_in
from shoal.strategies.chain import Chain
from shoal.strategies.deferred import named_tensors, real_copy
from shoal.strategies.norms import norms_in, rerouted
from shoal.strategies.pipeline.balance import Cost
from shoal.strategies.pipeline.weight_grads import Product, WeightGrads, add_products
from shoal.strategies.scores import Objective

_MOST_ROUNDS = 7
_ENOUGH_SECONDS = 3.0


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _as_leaves(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda t: t.detach().requires_grad_(t.requires_grad))


def _signature(layer: nn.Module, value: Any) -> tuple[Any, ...]:
    """Equal for repeats of a block, which are then timed once, and never told apart by noise."""
    plain = bool | int | float | str | tuple
    settings = [
        (type(module), repr([item for item in vars(module).items() if isinstance(item[1], plain)]))
        for module in layer.modules()
    ]
    tensors = [tensor for _, tensor in named_tensors(layer)] + tensors_in(value)
    return tuple(settings), shapes_of(tensors), tuple(t.requires_grad for t in tensors)


def _scratch_copy(layer: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(tensor): real_copy(tensor) for _, tensor in named_tensors(layer)}
    for module in layer.modules():  # such as `weight_norm` leaves, and deepcopy refuses
        derived = [t for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf]
        memo |= {id(tensor): tensor.detach() for tensor in derived}
    return copy.deepcopy(layer, memo)


def _time_once(
    chain: Chain, value: Any, chunk: Chunk, objective: Objective | None
) -> tuple[Cost, Any]:
    weight_grads = WeightGrads()
    products: list[Product] = []
    with weight_grads.intercepting(chain.layers), rerouted(norms_in(*chain.layers)):
        start = _clock(chain.device)
        output = chain(_as_leaves(value), chunk, objective)
        forward_end = _clock(chain.device)
    roots = [objective.record(output)] if objective else tensors_in(output)
    roots = [root for root in roots if root.requires_grad]
    grads = [torch.ones_like(root) for root in roots]
    backward_start = _clock(chain.device)
    with weight_grads.queuing(products):
        if roots:
            torch.autograd.backward(roots, grads)
    backward_end = _clock(chain.device)
    add_products(products)
    end = _clock(chain.device)
    cost = Cost(forward_end - start, backward_end - backward_start, end - backward_end)
    return cost, None if objective else _as_leaves(output)


def _time_layers(
    layers: Sequence[nn.Module],
    chunk: Chunk,
    objective: Objective,
    device: torch.device,
    precision: Precision,
) -> list[Cost]:
    costs: list[Cost] = []
    known: dict[Hashable, Cost] = {}
    keeps_shape: set[Hashable] = set()
    value = chunk.input
    for index, layer in enumerate(layers):
        loss = objective if index == len(layers) - 1 else None
        signature = (_signature(layer, value), loss is None)
        if signature not in keeps_shape:
            scratch = precision.convert_module(_scratch_copy(layer)).to(device)
            chain = Chain([scratch], index, device, precision.forward_context)
            _, output = _time_once(chain, value, chunk, loss)  # warms up, and makes the gradients
            if signature not in known:
                known[signature], _ = _time_once(chain, value, chunk, loss)
            # A repeat that hands on what it got, as far as the next layer's time can tell, need
            # not be built at all.
            if (_signature(layer, output), loss is None) == signature:
                keeps_shape.add(signature)
            value = output
            del scratch, chain
        costs.append(known[signature])
    return costs


@torch.inference_mode(False)
@torch.enable_grad()
def measure(
    layers: Sequence[nn.Module],
    chunk: Chunk,
    objective: Objective,
    device: torch.device,
    precision: Precision,
    recomputes: bool,
) -> list[Cost]:
    """The cost of each layer in training, the last one's with the loss. Works on copies.

    A shared machine's speed drifts from second to second, but a balance needs only the layers'
    shares. So the layers are timed in several quick rounds, and each gets its median share.
    """
    rounds: list[list[Cost]] = []
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    while len(rounds) < _MOST_ROUNDS and (not rounds or time.perf_counter() < deadline):
        rounds.append(_time_layers(layers, chunk, objective, device, precision))
    seconds = np.array(rounds)  # round, layer, part
    totals = seconds.sum((1, 2), keepdims=True)
    costs = map(Cost._make, (np.median(seconds / totals, 0) * np.median(totals)).tolist())
    return [cost._replace(backward=cost.backward + recomputes * cost.forward) for cost in costs]
