"""Chooses the sizes of tensor and context parallelism that are worth a profile of their own."""

import math
from collections.abc import Callable

from shoal.trainer.protocol.planning import Prediction, SearchSpace

_LEAST_GAIN = 1.02


def _sizes(fixed: int | None, most: int) -> list[int]:
    """The powers of two that divide `most`, and `most` itself."""
    return [fixed] if fixed else sorted({math.gcd(most, 1 << k) for k in range(12)} | {most})


def _best_s(predictions: list[Prediction]) -> float:
    return min((each.step_s for each in predictions if each.fits), default=math.inf)


def over_axes(
    space: SearchSpace, predict: Callable[[int, int], list[Prediction] | None], is_free: bool
) -> list[Prediction]:
    """`predict` takes the two sizes, and returns None if the model cannot be split so.

    Tensor parallelism stays within a machine. The context axis grows for as long as that gains.
    Unless a profile `is_free`, the search ends as soon as a choice fits: where replicas and stages
    will do, the axes mostly add traffic.
    """
    found: list[Prediction] = []
    within = math.gcd(space.per_machine, space.ranks // (space.context_parallel or 1))
    for tensor in _sizes(space.tensor_parallel, within):
        best = math.inf
        for context in _sizes(space.context_parallel, space.ranks // tensor):
            if (own := predict(tensor, context)) is None:
                break
            found += own
            if not is_free and _best_s(found) < math.inf:
                return found
            if best < math.inf and _best_s(own) * _LEAST_GAIN > best:
                break
            best = _best_s(own)
    return found
