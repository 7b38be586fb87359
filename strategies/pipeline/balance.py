"""Chooses where to cut, by simulating the schedule on the layers' measured costs.

Equal layer counts are a poor balance: a language model's head and loss can weigh as much as several
blocks. Equal costs are not quite right either, once a rank has several stages or the pipeline's
filling and draining matter, so the simulated length of a step has the last word.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.strategies.pipeline.orders import Order

_SIMULATED_WORK = 2_000_000  # bounds the search to a few seconds for any pipeline


class Cost(NamedTuple):
    """Seconds for one chunk."""

    forward: float
    backward: float  # all but `weights`, any recomputation included
    weights: float = 0.0  # the part of the backward pass that a zero-bubble schedule can put off


def layer_ranges(balance: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(balance)])]


def stage_costs(costs: Sequence[Cost], balance: Sequence[int]) -> list[Cost]:
    return [
        Cost(*map(sum, zip(*costs[layers.start : layers.stop], strict=True)))
        for layers in layer_ranges(balance)
    ]


def simulate(order: Order, stages: Sequence[Cost]) -> float:
    """The length of a step, if messages took no time."""
    lengths = [{"F": f, "I": b, "W": w, "B": b + w} for f, b, w in stages]
    done: dict[tuple[int, bool, int], float] = {}  # by stage, whether forward, and chunk
    clocks, places = [0.0] * len(order), [0] * len(order)
    while any(place < len(works) for place, works in zip(places, order, strict=True)):
        before = sum(places)
        for rank, works in enumerate(order):
            while places[rank] < len(works):
                stage, kind, chunk = works[places[rank]]
                source = stage - 1 if kind == "F" else stage + 1
                waits = kind != "W" and 0 <= source < len(stages)
                ready = done.get((source, kind == "F", chunk)) if waits else 0.0
                if ready is None:
                    break
                clocks[rank] = max(clocks[rank], ready) + lengths[stage][kind]
                if kind != "W":
                    done[stage, kind == "F", chunk] = clocks[rank]
                places[rank] += 1
        if sum(places) == before:
            raise RuntimeError("The ranks of this order wait for each other.")
    return max(clocks)


def level_balance(weights: Sequence[float], stages: int) -> list[int]:
    """The cuts with the least sum of squared stage weights."""
    sums = [0.0, *itertools.accumulate(weights)]
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by layers placed so far
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (spread + (sums[end] - sums[start]) ** 2, [*counts, end - start])
                for start, (spread, counts) in best.items()
                if start < end
            )
            for end in range(stage, len(weights) - stages + stage + 1)
        }
    return best[len(weights)][1]


def _neighbours(balance: list[int]) -> Iterator[list[int]]:
    for giver, taker in itertools.permutations(range(len(balance)), 2):
        if balance[giver] > 1:
            yield [n - (stage == giver) + (stage == taker) for stage, n in enumerate(balance)]


def best_balance(costs: Sequence[Cost], order: Order, stages: int) -> list[int]:
    """Starts from level costs, and moves single layers for as long as the step gets shorter."""
    best = level_balance([sum(cost) for cost in costs], stages)
    shortest = simulate(order, stage_costs(costs, best))
    tries = _SIMULATED_WORK // sum(map(len, order))
    improved = True
    while improved:
        improved = False
        for balance in itertools.islice(_neighbours(best), max(tries, 0)):
            tries -= 1
            length = simulate(order, stage_costs(costs, balance))
            if length < shortest * (1 - 1e-6):
                best, shortest, improved = balance, length, True
    return best
