"""Predicts what sharding changes: a rank's share of the state, and the cost of gathering it."""

from collections.abc import Sequence

from shoal.strategies.parallel.sharding.optimizer_state import assign_owners
from shoal.strategies.profiling.balance import Cost
from shoal.strategies.profiling.link import Link
from shoal.trainer.planning.memory import Layer
from shoal.trainer.planning.profile import Profile

_TENSOR_S = 100e-6  # of the host, to pack or unpack one weight of a bucket
_COLLECTIVE_S = 300e-6  # and to start and await a collective


def largest_share(sizes: Sequence[int], replicas: int) -> int:
    """The most bytes of parameters that one replica updates, under `shard=optimizer`."""
    loads = [0] * replicas
    for size, owner in zip(sizes, assign_owners(sizes, replicas), strict=True):
        loads[owner] += size
    return max(loads)


def _by_layer(profile: Profile, field: str) -> list[int]:
    """A field of the weights that each layer needs, tied ones included."""
    totals = [0] * len(profile.norms)
    for holders, weights in profile.weights.items():
        for layer in holders:
            totals[layer] += getattr(weights, field)
    return totals


def _in_backward(profile: Profile, recomputes: bool) -> list[int]:
    """The bytes of each layer's weights that its backward pass reads."""
    sizes = enumerate(_by_layer(profile, "parameters"))
    return [size * (recomputes or i not in profile.lookups) for i, size in sizes]


def with_gathered_weights(
    layers: Sequence[Layer], profile: Profile, replicas: int, recomputes: bool, on_cpu: bool
) -> list[Layer]:
    """Adds to each layer's peaks its whole weights, the prefetched ones, and the reductions."""
    whole, read = _by_layer(profile, "parameters"), _in_backward(profile, recomputes)
    grads: list[list[int]] = [[] for _ in layers]
    for holders, weights in profile.tensors:  # a tied gradient comes with its first layer
        grads[holders[0]].append(weights.trained)
    own = list(map(sum, grads))
    # A reduction holds what it sends, its result and, on gloo, the other ranks' parts of that.
    reducing = 2 if on_cpu else 1 + 1 / replicas
    changed = []
    for i, layer in enumerate(layers):
        after = next(filter(None, whole[i + 1 :]), 0)
        gathered = next(filter(None, read[i:]), 0) + next(filter(None, reversed(read[:i])), 0)
        in_flight = reducing * next(filter(None, own[i + 1 :]), 0)
        footprint, others = layer.footprint, own[i] - max(grads[i], default=0)
        in_pass = footprint.unpipelined_peak + others + in_flight
        if recomputes:
            in_pass = max(in_pass, footprint.forward_peak + footprint.new_output + in_flight)
        at_end = max(own[i] + in_flight, 2 * own[i]) - layer.waiting
        footprint = footprint._replace(
            unpipelined_inner=min(footprint.inner, footprint.unpipelined_inner),
            forward_peak=whole[i] + max(footprint.forward_peak + after, whole[i] * bool(others)),
            unpipelined_peak=gathered + max(in_pass, at_end),
        )
        changed.append(layer._replace(footprint=footprint, gradients=layer.gradients / replicas))
    return changed


def _moved(profile: Profile, recomputes: bool) -> list[int]:
    """The bytes of each collective of a micro-batch. The last layer is not gathered again."""
    reduced = (weights.trained for weights in profile.weights.values())
    sizes = [*_by_layer(profile, "parameters"), *_in_backward(profile, recomputes)[:-1], *reduced]
    return list(filter(None, sizes))


def bytes_per_pass(profile: Profile, replicas: int, recomputes: bool) -> float:
    """What a rank sends for one micro-batch under `shard=all`."""
    return sum(_moved(profile, recomputes)) * (replicas - 1) / replicas


def seconds_per_pass(
    profile: Profile, compute: Cost, link: Link, replicas: int, recomputes: bool, overlaps: bool
) -> float:
    """What that adds to a micro-batch. Where it `overlaps`, only what the passes cannot hide."""
    sizes, messages = _moved(profile, recomputes), replicas - 1
    moving = len(sizes) * messages * link.latency + sum(sizes) * messages / replicas * link.sum
    if overlaps:  # the first gather and the last reduction are in the open
        moving = max(moving - compute.seconds, 2 * moving / len(sizes))
    tensors = sum(bool(weights.parameters) for _, weights in profile.tensors)
    packing = 1.5 * sum(sizes) * profile.copy_s + 3 * tensors * _TENSOR_S
    return moving + packing + len(sizes) * (_COLLECTIVE_S + 2 * messages * link.per_message)
