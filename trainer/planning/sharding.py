"""Predicts what sharding changes: a rank's share of the state, and the cost of gathering it."""

from collections.abc import Sequence

from shoal.strategies.measuring.link import Link
from shoal.strategies.pipeline.balance import Cost
from shoal.strategies.sharding.optimizer_state import assign_owners
from shoal.trainer.planning.memory import Layer
from shoal.trainer.planning.profile import Profile

_TENSOR_S = 100e-6  # of the host, to pack or unpack one weight of a bucket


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


def with_gathered_weights(
    layers: Sequence[Layer], profile: Profile, replicas: int, on_cpu: bool
) -> list[Layer]:
    """Adds to each layer's peaks its whole weights, the prefetched ones, and the reductions."""
    whole, own = _by_layer(profile, "parameters"), [0] * len(layers)
    for holders, weights in profile.weights.items():  # a tied gradient comes with its first layer
        own[holders[0]] += weights.trained
    held = [i for i, size in enumerate(whole) if size]
    reduced = [i for i, size in enumerate(own) if size]
    # A reduction holds what it sends, its result and, on gloo, the other ranks' parts of that.
    reducing = 1 + (replicas - 1) / replicas * on_cpu
    changed = []
    for i, layer in enumerate(layers):
        after = next((whole[j] for j in held if j > i), whole[i])
        before = next((whole[j] for j in reversed(held) if j < i), 0)
        in_flight = reducing * next((own[j] for j in reduced if j > i), 0)
        footprint = layer.footprint
        in_pass = footprint.unpipelined_peak + own[i] / 2 + in_flight
        at_end = layer.sent + max(own[i] + in_flight, (1 + reducing + 1 / replicas) * own[i])
        footprint = footprint._replace(
            unpipelined_inner=min(footprint.inner, footprint.unpipelined_inner),
            forward_peak=whole[i] + max(footprint.forward_peak + after, whole[i]),
            unpipelined_peak=whole[i] + before + max(in_pass, at_end),
        )
        changed.append(layer._replace(footprint=footprint, gradients=layer.gradients / replicas))
    return changed


def bytes_per_pass(profile: Profile, replicas: int) -> float:
    """What a rank sends for one micro-batch under `shard=all`: two gathers and a reduction."""
    trained = sum(weights.trained for weights in profile.weights.values())
    return (2 * sum(_by_layer(profile, "parameters")) + trained) * (replicas - 1) / replicas


def seconds_per_pass(
    profile: Profile, compute: Cost, link: Link, replicas: int, overlaps: bool
) -> float:
    """What those add to a micro-batch. Where they `overlap`, only what its passes cannot hide."""
    sent, weights = bytes_per_pass(profile, replicas), profile.weights.values()
    collectives = 3 * sum(bool(each.parameters) for each in weights)
    moving = collectives * (replicas - 1) * link.latency + sent * link.sum
    packing = 1.5 * sent * replicas / (replicas - 1) * profile.copy_s
    packing += 3 * _TENSOR_S * len(profile.tensors)
    if overlaps:  # the first gather and the last reduction are in the open
        moving = max(moving - compute.seconds, 2 * moving / max(2, collectives))
    return packing + moving
