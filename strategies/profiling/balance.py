"""Chooses the stage boundaries, by simulating the schedule on the layers' measured costs.

Equal layer counts are a poor balance: a language model's head and loss can cost as much as several
blocks. Equal costs are not quite right either, once a rank has several stages, the pipeline bubble
matters, or a boundary carries many bytes. So the simulated step time decides.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shoal.strategies.profiling.link import Link
from shoal.strategies.runtime.schedules import Order

_FREE_LINK = Link()
_SIMULATED_WORK = 2_000_000  # bounds the search to a few seconds for any pipeline


class Cost(NamedTuple):
    """The seconds that a layer or stage takes for one micro-batch, and the size of its output."""

    forward: float
    backward: float  # all but `weights`, any recomputation included
    weights: float = 0.0  # the part of the backward pass that a zero-bubble schedule can defer
    sent: float = 0.0  # bytes of output, skip connections included
    tensors: float = 0.0  # the number of tensors in the output

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + self.weights


def layer_ranges(balance: Sequence[int]) -> list[range]:
    """Turns each stage's layer count into the range of its layers' indices."""
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(balance)])]


def stage_costs(costs: Sequence[Cost], balance: Sequence[int]) -> list[Cost]:
    """Sums the layers' times for each stage. A stage's output is that of its last layer."""
    parts = [costs[layers.start : layers.stop] for layers in layer_ranges(balance)]
    sums = (list(map(sum, zip(*part, strict=True))) for part in parts)
    return [Cost._make([*own[:3], *part[-1][3:]]) for own, part in zip(sums, parts, strict=True)]


def simulate(
    order: Order, stages: Sequence[Cost], links: Link | Sequence[Link] = _FREE_LINK
) -> float:
    """Returns the simulated seconds of one step.

    `links[i]` joins stage i to stage i + 1, and is not used if they are on the same rank.
    """
    durations = [{"F": f, "I": b, "W": w, "B": b + w} for f, b, w, *_ in stages]
    rank_of = {action.stage: rank for rank, actions in enumerate(order) for action in actions}
    links = [links] * len(stages) if isinstance(links, Link) else links
    for boundary in (i for i in range(len(stages) - 1) if rank_of[i] != rank_of[i + 1]):
        for end, kind in itertools.product((boundary, boundary + 1), "FIB"):
            messages = stages[boundary].tensors + (kind != "F")  # the gradients' flags
            durations[end][kind] += links[boundary].handling(stages[boundary].sent, messages)
    done: dict[tuple[int, bool, int], float] = {}  # by stage, whether forward, and micro-batch
    busy_until: dict[tuple[int, int], float] = {}  # for each link, by sender and receiver
    clocks, cursors = [0.0] * len(order), [0] * len(order)
    while any(cursor < len(actions) for cursor, actions in zip(cursors, order, strict=True)):
        before = sum(cursors)
        for rank, actions in enumerate(order):
            while cursors[rank] < len(actions):
                stage, kind, chunk = actions[cursors[rank]]
                direction = 1 if kind == "F" else -1
                waits = kind != "W" and stage - direction in rank_of
                ready = done.get((stage - direction, kind == "F", chunk)) if waits else 0.0
                if ready is None:
                    break
                time = clocks[rank] = max(clocks[rank], ready) + durations[stage][kind]
                if kind != "W":
                    if (peer := rank_of.get(stage + direction, rank)) != rank:
                        boundary = min(stage, stage + direction)
                        start = max(time, busy_until.get((rank, peer), 0.0))
                        busy_until[rank, peer] = (
                            start + stages[boundary].sent * links[boundary].send
                        )
                        time = busy_until[rank, peer] + links[boundary].latency
                    done[stage, kind == "F", chunk] = time
                cursors[rank] += 1
        if sum(cursors) == before:
            raise RuntimeError("The ranks of this order wait for each other.")
    return max(clocks)


def simulate_forward(
    order: Order, stages: Sequence[Cost], links: Link | Sequence[Link] = _FREE_LINK
) -> float:
    """Likewise for the forward passes alone, which come first in a step that needs two."""
    return simulate(tuple(tuple(a for a in own if a.kind == "F") for own in order), stages, links)


def equal_cost_balance(weights: Sequence[float], stages: int) -> list[int]:
    """Returns the balance with the least sum of squared stage weights."""
    sums = [0.0, *itertools.accumulate(weights)]
    ends = range(1, len(sums))
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by layers placed so far
    for stage in range(stages):
        best = {
            end: min(
                (spread + (sums[end] - sums[start]) ** 2, [*counts, end - start])
                for start, (spread, counts) in best.items()
                if start < end
            )
            for end in ends[stage : len(ends) - stages + stage + 1]
        }
    return best[len(weights)][1]


def _neighbours(balance: list[int]) -> Iterator[list[int]]:
    """Yields each balance in which one stage has a layer fewer, and another a layer more."""
    for giver, taker in itertools.permutations(range(len(balance)), 2):
        if balance[giver] > 1:
            yield [n - (stage == giver) + (stage == taker) for stage, n in enumerate(balance)]


def local_search(balance: list[int], score: Callable[[list[int]], float], tries: int) -> list[int]:
    """Local search: moves single layers while the score falls, for at most `tries` candidates."""
    lowest, improved = score(balance), True
    while improved:
        improved = False
        for other in itertools.islice(_neighbours(balance), max(tries, 0)):
            tries -= 1
            if (value := score(other)) < lowest * (1 - 1e-6):
                balance, lowest, improved = other, value, True
    return balance


def best_balance(
    costs: Sequence[Cost],
    order: Order,
    stages: int,
    link: Link = _FREE_LINK,
) -> list[int]:
    """Starts from stages of equal cost, and improves them by the simulated step time."""
    return local_search(
        equal_cost_balance([cost.seconds for cost in costs], stages),
        lambda balance: simulate(order, stage_costs(costs, balance), link),
        _SIMULATED_WORK // sum(map(len, order)),
    )
