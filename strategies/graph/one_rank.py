"""Within a step, the job acts as a world of one rank, since every rank has the whole batch.

Code that was written for DDP gathers its samples, sums its statistics, and offsets its labels by
its rank. To give the result of one process, all of that must do nothing. The same holds in
the hooks that collect the steps' results.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import ShoalError

_RANKS = frozenset({"rank", "_rank", "global_rank"})
_CHANGE_NOTHING = frozenset({"all_reduce", "broadcast", "reduce"})


class _State(threading.local):
    depth = 0  # of the user's code that runs past the recorder, as an autograd function does


_state = _State()
_groups: list[Any] = []  # the group that has only this rank, while it is `installed`


class Rank(int):
    """It is 0 in arithmetic and as an index, and the true rank in a comparison or a text.

    So `rank * len(x)` is that of one process, and `if rank == 0:` still picks one rank.
    """

    true: int

    def __new__(cls, true: int) -> "Rank":
        (rank := super().__new__(cls, 0)).true = true
        return rank

    def __reduce__(self) -> Any:
        return int, (self.true,)


def _of_true_rank(name: str) -> Callable[..., Any]:
    return lambda rank, *args: getattr(rank.true, name)(*(getattr(x, "true", x) for x in args))


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "format", "repr", "str"):
    setattr(Rank, f"__{_name}__", _of_true_rank(f"__{_name}__"))


class WorldSize(int):
    """Marks the true world size, so that `cached_sizes` finds a module's copy under any name."""

    def __reduce__(self) -> Any:
        return int, (int(self),)


def cached_sizes(parts: Iterable[object], world_size: int) -> list[tuple[Any, str, Any]]:
    """The attributes that give modules one rank, where they have noted the true world."""
    changes: list[tuple[Any, str, Any]] = []
    for part in parts:
        own = {name: item for name, item in vars(part).items() if isinstance(item, int)}
        named = [name for name in own if name.endswith("world_size") and own[name] == world_size]
        if sizes := [name for name in own if name in named or type(own[name]) is WorldSize]:
            changes += [(part, name, 1) for name in sizes]
            changes += [(part, name, Rank(own[name])) for name in own.keys() & _RANKS]
    return changes


def is_on() -> bool:
    """Whether the user's own code is running, and not Shoal's."""
    return _state.depth > 0 or any(hasattr(m, "has_one_rank") for m in compat.function_modes())


def enter(*_: Any) -> None:
    _state.depth += 1


def leave(*_: Any) -> None:
    _state.depth -= 1


@contextmanager
def acting() -> Iterator[None]:
    enter()
    try:
        yield
    finally:
        leave()


@contextmanager
def installed(alone: Any) -> Iterator[None]:
    """While `is_on`, torch's default process group is `alone`."""
    rank, get_rank = Rank(dist.get_rank()), dist.get_rank

    def rank_in(group: Any = None) -> int:
        return rank if is_on() and group in (None, alone) else get_rank(group)

    _groups.append(alone)
    try:
        with (
            compat.replacing_default_group(lambda usual: alone if is_on() else usual),
            replaced_attributes([(dist, "get_rank", rank_in)]),
        ):
            yield
    finally:
        _groups.pop()


def is_collective(func: Any) -> bool:
    return str(getattr(func, "__module__", "")) == dist.all_reduce.__module__


class _InHook(TorchFunctionMode):
    has_one_rank = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (acting()(func) if is_collective(func) else func)(*args, **kwargs or {})


@contextmanager
def in_hook() -> Iterator[None]:
    """Barriers and broadcasts stay real, since a hook may pass on what one rank has done."""
    names = "barrier", "broadcast", "broadcast_object_list"
    real = [(dist, name, compat.without_modes()(getattr(dist, name))) for name in names]
    with _InHook(), replaced_attributes(real):
        yield


def collective(name: str, func: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
    """Makes a step's call of torch.distributed. `run` calls a function on real tensors."""
    if not _groups or kwargs.get("group") not in (None, _groups[-1]):
        raise ShoalError(
            f"The step calls torch.distributed.{name} on a process group of its own, but every "
            "rank already has the whole batch.\nLeave out the group, or remove that call."
        )
    if name in _CHANGE_NOTHING:
        return acting()(func)(torch.zeros(1, device="cpu"), *args[1:], **kwargs)
    return run(acting()(func))
