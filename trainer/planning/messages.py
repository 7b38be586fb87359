"""Predicts when a pipeline rank allocates and frees its point-to-point buffers.

With skip connections those can take as much memory as a stage.

torch's scheduler goes round the ranks, gives each one action if its input is ready, and posts a
receive as soon as the sender has had its turn. Shoal posts it a pass earlier if that sends nothing.
This gives the same order, and is quick enough for the planner's many candidates.
"""

import functools
from collections import deque

from shoal.strategies.parallel.layout import Layout
from shoal.strategies.runtime.schedules import Action, Order, acknowledged_grads, order_for

# Kinds of action: an input's or a gradient's receive is posted, or a sent gradient is freed.
INPUT, GRADIENT, GRAD_FREED = "RECV_F", "RECV_B", "SENT_B"


@functools.lru_cache(maxsize=64)
def with_messages(layout: Layout) -> Order:
    """Returns each rank's actions, with its receives and the freeing of its sent gradients."""
    order = order_for(layout, layout.chunks)
    stage_ranks = {stage: layout.rank_of(stage) for stage in range(layout.stages)}
    delivered = {
        stage: acknowledged_grads((order[stage_ranks[stage - 1]],), stage)
        for stage in stage_ranks
        if stage_ranks.get(stage - 1, stage_ranks[stage]) != stage_ranks[stage]
    }
    events: list[list[Action]] = [[] for _ in order]
    places = [0] * len(order)  # where a rank's next receive goes
    queues, done = list(map(deque, order)), set()
    while any(queues):
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            stage, kind, chunk = queue[0]
            direction = 1 if kind == "F" else -1
            if (
                kind != "W"
                and stage - direction in stage_ranks
                and (stage - direction, direction, chunk) not in done
            ):
                continue
            places[rank] = len(events[rank])
            if kind == "F" and stage in delivered:
                events[rank] += [Action(stage, GRAD_FREED, old) for old in delivered[stage][chunk]]
            events[rank].append(queue.popleft())
            if kind != "W":
                done.add((stage, direction, chunk))
                if (peer := stage_ranks.get(stage + direction, rank)) != rank:
                    receive = Action(stage + direction, INPUT if direction > 0 else GRADIENT, chunk)
                    events[peer].insert(places[peer], receive)
                    places[peer], places[rank] = places[peer] + 1, len(events[rank])
    return tuple(map(tuple, events))
