"""Predicts what sharding changes: a rank's share of the state, and the cost of gathering it."""

from collections.abc import Sequence

from shoal.strategies.parallel.sharding.optimizer_state import assign_owners
from shoal.strategies.profiling.balance import Cost
from shoal.strategies.profiling.link import Link
from shoal.trainer.planning.memory import Layer
from shoal.trainer.planning.profile import Profile

_TENSOR_S = 100e-6  # of the host, to pack or unpack one weight of a bucket
_COLLECTIVE_S = 600e-6  # and to start and await a collective


def largest_share(sizes: Sequence[int], replicas: int) -> int:
    """The most bytes of parameters that one replica updates, under `shard=optimizer`."""
    loads = [0] * replicas
    for size, owner in zip(sizes, assign_owners(sizes, replicas), strict=True):
        loads[owner] += size
    return max(loads)


def _by_layer(profile: Profile, field: str) -> list[int]:
    """A field of each layer's own weights, without tied ones."""
    own = (profile.weights.get((layer,)) for layer in range(len(profile.norms)))
    return [getattr(weights, field, 0) for weights in own]


def tied_bytes(profile: Profile, field: str = "gathered") -> int:
    """Tied weights stay gathered for a whole micro-batch."""
    return sum(getattr(own, field) for layers, own in profile.weights.items() if layers[1:])


def _in_backward(profile: Profile) -> list[int]:
    """The bytes of each layer's weights that its backward pass reads."""
    sizes = enumerate(_by_layer(profile, "gathered"))
    return [size * (i not in profile.lookups) for i, size in sizes]


def with_gathered_weights(
    layers: Sequence[Layer], profile: Profile, replicas: int, recomputes: bool
) -> list[Layer]:
    """Adds to each layer's peaks its whole weights, and the buffers of `fully_shard`."""
    whole, read = _by_layer(profile, "gathered"), _in_backward(profile)
    grads: list[list[int]] = [[] for _ in layers]
    reduced = [0] * len(layers)
    for holders, weights in profile.tensors:  # a tied gradient comes with its first layer
        grads[holders[0]].append(weights.gathered * bool(weights.trained))
        reduced[holders[0]] += weights.trained
    changed = []
    for i, layer in enumerate(layers):
        before = next(filter(None, reversed(read[:i])), 0)  # which is prefetched
        in_flight = next(filter(None, reduced[i + 1 :]), 0)
        footprint, others = layer.footprint, sum(grads[i]) - max(grads[i], default=0)
        in_pass = footprint.unpipelined_peak + others
        if recomputes:
            in_pass = max(in_pass, footprint.forward_peak + footprint.new_output)
        at_end = sum(grads[i]) + reduced[i] - layer.waiting
        footprint = footprint._replace(
            unpipelined_inner=min(footprint.inner, footprint.unpipelined_inner),
            forward_peak=2 * whole[i] + footprint.forward_peak,
            unpipelined_peak=before + max(read[i] + in_flight + max(in_pass, read[i]), at_end),
        )
        changed.append(layer._replace(footprint=footprint, gradients=layer.gradients / replicas))
    return changed


def _moved(profile: Profile) -> tuple[list[int], list[int]]:
    """The bytes of each gather and each reduction. The last layer is not gathered again."""
    gathered = [tied_bytes(profile), *_by_layer(profile, "gathered"), *_in_backward(profile)[:-1]]
    reduced = [tied_bytes(profile, "trained"), *_by_layer(profile, "trained")]
    return list(filter(None, gathered)), list(filter(None, reduced))


def bytes_per_pass(profile: Profile, replicas: int) -> float:
    """What a rank sends for one micro-batch under `shard=all`."""
    return sum(map(sum, _moved(profile))) * (replicas - 1) / replicas


def seconds_per_pass(
    profile: Profile, compute: Cost, link: Link, replicas: int, on_cpu: bool
) -> float:
    """What that adds to a micro-batch. On a GPU, only what the passes cannot hide."""
    (gathered, reduced), messages = _moved(profile), replicas - 1
    count = max(1, len(gathered) + len(reduced))
    size = sum(gathered) + sum(reduced) * (1 + on_cpu)  # gloo's reduce-scatter is an all-reduce
    moving = count * messages * link.latency + size * messages / replicas * link.sum
    if not on_cpu:  # the first gather and the last reduction are in the open
        moving = max(moving - compute.seconds, 2 * moving / count)
    tensors = sum(bool(weights.parameters) for _, weights in profile.tensors)
    packing = 1.5 * size * profile.copy_s + 3 * tensors * _TENSOR_S
    return moving + packing + count * (_COLLECTIVE_S + 2 * messages * link.per_message)
