"""Chooses where to cut, by simulating the schedule on the layers' measured costs.

Equal layer counts are a poor balance: a language model's head and loss can weigh as much as several
blocks. Equal costs are not quite right either, once a rank has several stages, the filling and
draining matter, or a cut carries many bytes. So the simulated length of a step has the last word.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shoal.strategies.measuring.link import Link
from shoal.strategies.pipeline.schedules import Order

_FREE = Link()
_SIMULATED_WORK = 2_000_000  # bounds the search to a few seconds for any pipeline


class Cost(NamedTuple):
    """Seconds for one chunk."""

    forward: float
    backward: float  # all but `weights`, any recomputation included
    weights: float = 0.0  # the part of the backward pass that a zero-bubble schedule can put off
    sent: float = 0.0  # bytes that are passed on, skip connections included
    tensors: float = 0.0  # that those are in

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + self.weights


def layer_ranges(balance: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(balance)])]


def stage_costs(costs: Sequence[Cost], balance: Sequence[int]) -> list[Cost]:
    parts = [costs[layers.start : layers.stop] for layers in layer_ranges(balance)]
    sums = (list(map(sum, zip(*part, strict=True))) for part in parts)
    return [Cost._make([*own[:3], *part[-1][3:]]) for own, part in zip(sums, parts, strict=True)]


def simulate(order: Order, stages: Sequence[Cost], links: Link | Sequence[Link] = _FREE) -> float:
    """The length of a step. `links` leads from each stage to the next, unless they share a rank."""
    lengths = [{"F": f, "I": b, "W": w, "B": b + w} for f, b, w, *_ in stages]
    homes = {work.stage: rank for rank, works in enumerate(order) for work in works}
    links = [links] * len(stages) if isinstance(links, Link) else links
    for cut in (cut for cut in range(len(stages) - 1) if homes[cut] != homes[cut + 1]):
        for end, kind in itertools.product((cut, cut + 1), "FIB"):
            messages = stages[cut].tensors + (kind != "F")  # one says which gradients exist
            lengths[end][kind] += links[cut].handling(stages[cut].sent, messages)
    done: dict[tuple[int, bool, int], float] = {}  # by stage, whether forward, and chunk
    wires: dict[tuple[int, int], float] = {}  # until when each is taken, by its two ends
    clocks, places = [0.0] * len(order), [0] * len(order)
    while any(place < len(works) for place, works in zip(places, order, strict=True)):
        before = sum(places)
        for rank, works in enumerate(order):
            while places[rank] < len(works):
                stage, kind, chunk = works[places[rank]]
                way = 1 if kind == "F" else -1
                waits = kind != "W" and stage - way in homes
                ready = done.get((stage - way, kind == "F", chunk)) if waits else 0.0
                if ready is None:
                    break
                time = clocks[rank] = max(clocks[rank], ready) + lengths[stage][kind]
                if kind != "W":
                    if (peer := homes.get(stage + way, rank)) != rank:
                        cut = min(stage, stage + way)
                        start = max(time, wires.get((rank, peer), 0.0))
                        wires[rank, peer] = start + stages[cut].sent * links[cut].send
                        time = wires[rank, peer] + links[cut].latency
                    done[stage, kind == "F", chunk] = time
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


def improve(balance: list[int], score: Callable[[list[int]], float], tries: int) -> list[int]:
    """Moves single layers for as long as the score falls, or for so many tries."""
    lowest, improved = score(balance), True
    while improved:
        improved = False
        for other in itertools.islice(_neighbours(balance), max(tries, 0)):
            tries -= 1
            if (value := score(other)) < lowest * (1 - 1e-6):
                balance, lowest, improved = other, value, True
    return balance


def best_balance(costs: Sequence[Cost], order: Order, stages: int, link: Link = _FREE) -> list[int]:
    return improve(
        level_balance([cost.seconds for cost in costs], stages),
        lambda balance: simulate(order, stage_costs(costs, balance), link),
        _SIMULATED_WORK // sum(map(len, order)),
    )
