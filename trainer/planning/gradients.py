"""Counts the passes over gradients that the layers' timings leave out.

A layer is timed as it runs in a pipeline, on gradients that exist already. A linear layer then
adds to its gradient within the product, an embedding puts its own off, and any other weight's is
made and added. Where weights are large and micro-batches small, the rest is much of a step.
"""

from collections.abc import Collection

from shoal.trainer.planning.profile import Profile


def untimed_bytes(
    profile: Profile, layers: Collection[int], batches: int, chunks: int, in_pipeline: bool
) -> float:
    """The bytes that a rank with these layers fills or adds in a step, beyond those timings.

    It can be negative: a weight's first gradient is not added to anything.
    """
    passes = batches * chunks
    tables, linears = (sum(sizes[i] for i in layers) for sizes in (profile.tables, profile.linears))
    first = sum(w.trained for own, w in profile.weights.items() if any(i in layers for i in own))
    if in_pipeline:
        return 2 * batches * tables + linears - first
    return passes * (2 * tables + linears) - first
