"""Caches process groups, so that a job creates each once, however many Trainers and fits it has.

torch keeps every group until the job ends, and each gloo group has threads that wake a hundred
times a second. So a new group for each fit would slow a long process down more and more.
At exit it waits for those threads, which could otherwise abort the process.
"""

import atexit
import contextlib
import time
import weakref
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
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


def own_group(
    purpose: str,
    parts: Iterable[Sequence[int]],
    timeout: timedelta | None,
    backend: str | None = None,
) -> Any:
    """Makes a group of each of the `parts`, and returns the one that has this rank."""
    groups = [(part, group_for(purpose, part, timeout, backend)) for part in parts]
    return next(group for part, group in groups if dist.get_rank() in part)


def _gloo_is_busy() -> bool:
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            if b"(pt_gloo_runloop) R" in stat.read_bytes():
                return True
    return False


@atexit.register
def _wait_for_gloo() -> None:
    """Lets gloo's threads free the last collectives' tensors before Python shuts down.

    A thread does that after the collective has returned, and needs the GIL for it. Asking for the
    GIL during shutdown aborts the process. `destroy_process_group` is no cure: it stops a group's
    threads only if nothing else refers to the group.
    """
    for _ in range(200):
        time.sleep(0.01)
        if not _gloo_is_busy():
            return
