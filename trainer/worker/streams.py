"""Keeps several loader workers from each giving the whole of a stream.

A stream that shares itself out among them must ask which worker it is in. One that does not ask
is read by the first worker alone, and so gives the batches that it gives with no workers.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info


def init_worker(own_init: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    stream, has_asked = info.dataset, False

    def watched(self: Any, name: str) -> Any:
        nonlocal has_asked
        has_asked |= name in ("id", "dataset")
        return object.__getattribute__(self, name)

    def unless_repeated(self: Any) -> Iterator[Any]:
        samples = iterate(self)
        if self is not stream:  # an inner stream of the same class
            return samples
        first = list(itertools.islice(samples, 1))
        return itertools.chain(first, samples) if has_asked else iter(())

    if worker and isinstance(stream, IterableDataset):  # these changes end with the process
        kind: Any = type(info)
        kind.__getattribute__ = watched
        iterate = type(stream).__iter__
        type(stream).__iter__ = unless_repeated  # type: ignore[method-assign]
    if own_init is not None:
        own_init(worker)
