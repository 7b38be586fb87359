"""When a rank's message buffers come and go. With skip connections they weigh as much as a stage.

torch's runtime goes round the ranks, gives each one piece of work if its input is there, and posts
a receive as soon as the sender has had its turn. That is often a piece or two before it is needed.
"""

import functools
from collections import deque

from shoal.strategies.pipeline.layout import Layout
from shoal.strategies.pipeline.schedules import Action, Order, acknowledged_grads, order_for

INPUT, GRADIENT, DELIVERED = "RECV_F", "RECV_B", "SENT_B"


@functools.lru_cache(maxsize=64)
def with_messages(layout: Layout) -> Order:
    """The order of work, with each receive, and each moment that a sent gradient is let go."""
    order = order_for(layout, layout.chunks)
    homes = {stage: layout.rank_of(stage) for stage in range(layout.stages)}
    delivered = {
        stage: acknowledged_grads((order[homes[stage - 1]],), stage)
        for stage in homes
        if homes.get(stage - 1, homes[stage]) != homes[stage]
    }
    events: list[list[Action]] = [[] for _ in order]
    queues, done = list(map(deque, order)), set()
    while any(queues):
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            stage, kind, chunk = queue[0]
            way = 1 if kind == "F" else -1
            if kind != "W" and stage - way in homes and (stage - way, way, chunk) not in done:
                continue
            if kind == "F" and stage in delivered:
                events[rank] += [Action(stage, DELIVERED, old) for old in delivered[stage][chunk]]
            events[rank].append(queue.popleft())
            if kind != "W":
                done.add((stage, way, chunk))
                if (peer := homes.get(stage + way, rank)) != rank:
                    events[peer].append(Action(stage + way, INPUT if way > 0 else GRADIENT, chunk))
    return tuple(map(tuple, events))
