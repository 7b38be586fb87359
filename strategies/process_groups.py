"""Caches process groups, so that a job creates each once, however many Trainers and fits it has.

torch keeps every group until the job ends, and each gloo group has threads that wake a hundred
times a second. So a new group for each fit would slow a long process down more and more.
At exit it waits for those threads, which could otherwise abort the process.

It also has the collectives for Python objects.
"""

import atexit
import contextlib
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies import codec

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


def _device_for(group: Any) -> str:
    return "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"


def as_tensor(data: bytes, size: int = 0) -> Tensor:
    """The bytes on the host, padded with zeros up to `size`."""
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)


def _value_in(message: Tensor) -> Any:
    return codec.loads(message.cpu().numpy())


def _move_object(value: Any, group: Any, move: Callable[[Tensor], Any], has_it: bool) -> Any:
    """Moves a value's size and then its bytes with `move`, from the rank that `has_it`."""
    device, data = _device_for(group), codec.dumps(value) if has_it else b""
    move(size := torch.tensor([len(data)], device=device))
    if has_it:
        move(as_tensor(data).to(device))
        return value
    move(message := torch.empty(int(size), dtype=torch.uint8, device=device))
    return _value_in(message)


def send_object(value: Any, peer: int, group: Any) -> None:
    """As torch's functions for objects, this and the next ones take global ranks.

    Those would unpickle what they receive. These use `codec`.
    """
    _move_object(value, group, lambda tensor: dist.send(tensor, peer, group), has_it=True)


def receive_object(peer: int, group: Any) -> Any:
    return _move_object(None, group, lambda tensor: dist.recv(tensor, peer, group), has_it=False)


def broadcast_object(value: Any, source: int, group: Any) -> Any:
    has_it = dist.get_rank() == source
    return _move_object(value, group, lambda tensor: dist.broadcast(tensor, source, group), has_it)


def gather_object(value: Any, group: Any) -> list[Any]:
    """Each rank's value on the group's first rank, and an empty list on the others."""
    if group is None:
        return [value]
    first, *others = dist.get_process_group_ranks(group)
    if dist.get_rank() != first:
        send_object(value, first, group)
        return []
    return [value, *(receive_object(rank, group) for rank in others)]


def all_gather_object(value: Any, group: Any) -> list[Any]:
    """Each rank's value; or without a group, this process's."""
    if group is None:
        return [value]
    device, data, ranks = _device_for(group), codec.dumps(value), dist.get_world_size(group)
    sizes = torch.empty(ranks, 1, dtype=torch.int64, device=device)
    dist.all_gather(list(sizes), torch.tensor([len(data)], device=device), group)
    messages = torch.empty(ranks, int(sizes.max()), dtype=torch.uint8, device=device)
    dist.all_gather(list(messages), as_tensor(data, messages.shape[1]).to(device), group)
    return list(map(_value_in, messages))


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
