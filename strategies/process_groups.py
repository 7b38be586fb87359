"""Process groups that are made once in a job, however many Trainers and fits it has.

torch keeps every group until the job ends, and each of gloo's has threads that wake a hundred times
a second. So a new group for each fit would slow a long process down more and more.
"""

import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()  # by job


def group_for(
    purpose: str, ranks: Iterable[int], timeout: timedelta | None, backend: str | None = None
) -> Any:
    """Every rank of the job must ask, in the same order. Purposes do not share a queue."""
    members, groups = list(ranks), _made.setdefault(dist.group.WORLD, {})
    key = (purpose, *members, timeout, backend)
    if key not in groups:
        groups[key] = dist.new_group(members, timeout, backend)
    return groups[key]


def norm_group(replicas: int | None, ranks: int, timeout: timedelta | None) -> Any:
    """This rank and its like in so many neighbouring replicas, which have `ranks` ranks each."""
    world = dist.get_world_size()
    span = replicas * ranks if replicas else world
    parts = (range(i + j, i + span, ranks) for i in range(0, world, span) for j in range(ranks))
    groups = {part: group_for("norms", part, timeout) for part in parts}
    return next(group for part, group in groups.items() if dist.get_rank() in part)
