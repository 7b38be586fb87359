"""Finds where a collated batch has its samples, by collating twice as many and comparing."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from shoal.strategies.containers import Path, children_of

# For a tensor, its dimension of the samples. For a list, 0 if it has an item for each. Else these:
SHARED = -1  # it is the same for any number of samples, as a causal mask is
PACKED = -2  # it grows with them, but has no dimension for them, as a graph's edges do
Dims = dict[Path, int]


def _compare(once: Any, twice: Any, samples: int, path: Path) -> Iterator[tuple[Path, int]]:
    if isinstance(once, Tensor):
        grown = [d for d, size in enumerate(once.shape) if twice.shape[d] == 2 * size > 0]
        is_one_each = len(grown) == 1 and once.shape[grown[0]] == samples
        yield path, grown[0] if is_one_each else PACKED if grown else SHARED
    elif isinstance(once, list | tuple) and len(twice) != len(once):
        yield path, 0 if len(once) == samples else PACKED
    else:
        yield path, SHARED
        others = children_of(twice)
        for key, child in children_of(once).items():
            yield from _compare(child, others[key], samples, (*path, key))


def find_dims(collate: Callable[[Any], Any], samples: list[Any]) -> Dims:
    """Returns nothing if no part of the batch has one row for each sample."""
    try:
        once, twice = (collate(copy.deepcopy(samples * times)) for times in (1, 2))
        dims = dict(_compare(once, twice, len(samples), ()))
    except Exception:  # it may take only one size of batch; a real fault shows in its ordinary call
        return {}
    return dims if any(dim >= 0 for dim in dims.values()) else {}
