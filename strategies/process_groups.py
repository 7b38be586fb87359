"""Caches process groups, so that a job creates each once, however many Trainers and fits it has.

torch keeps every group until the job ends, and each gloo group has threads that wake a hundred
times a second. So a new group for each fit would slow a long process down more and more.
"""

import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# Keyed by the default process group, so that a new job starts with an empty cache.
_cache: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def group_for(
    purpose: str, ranks: Iterable[int], timeout: timedelta | None, backend: str | None = None
) -> Any:
    """Returns the process group of `ranks`, and creates it on first use.

    Every rank of the job must make the same calls in the same order. Each `purpose` gets its own
    group, so that its messages do not queue behind another's.
    """
    members, groups = list(ranks), _cache.setdefault(dist.group.WORLD, {})
    key = (purpose, *members, timeout, backend)
    if key not in groups:
        groups[key] = dist.new_group(members, timeout, backend)
    return groups[key]


def norm_group(replicas: int | None, ranks: int, timeout: timedelta | None) -> Any:
    """Returns this rank's SyncBatchNorm group.

    It spans `replicas` neighbouring replicas (None for all) of `ranks` ranks each, and has the rank
    at this rank's position in each of them.
    """
    world = dist.get_world_size()
    span = replicas * ranks if replicas else world
    parts = (range(i + j, i + span, ranks) for i in range(0, world, span) for j in range(ranks))
    groups = {part: group_for("norms", part, timeout) for part in parts}
    return next(group for part, group in groups.items() if dist.get_rank() in part)
