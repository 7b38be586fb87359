"""Finds by trial whether a `collate_fn` only pads, so that a replica may load just its samples.

Each replica then pads its part to the lengths of the whole batch, as the `collate_fn` would have.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.strategies.containers import Path, is_container, tensors_in, walk, with_items

_CONFIRMATIONS = 2  # batches that must show the same padding
_MOST_TRIALS = 8  # batches


class Pad(NamedTuple):
    value: Any
    is_left: bool


Pads = dict[Path, Pad]


class MoreThanPadding(Exception):
    """A sample's rows depend on the other samples, or on chance."""


def _leaves(batch: Any) -> dict[Path, Any]:
    """A list of texts counts as one."""
    found = dict(walk(batch))
    texts = {path[:-1] for path, item in found.items() if path and isinstance(item, str)}
    texts = {path for path in texts if type(found[path]) in (list, tuple)}
    return {
        path: item
        for path, item in found.items()
        if path in texts or not (is_container(item) or path[:-1] in texts)
    }


def _padded(tensor: Tensor, shape: Sequence[int], pad: Pad) -> Tensor:
    """The first dimension stays as it is."""
    gaps = [wanted - size for wanted, size in zip(shape[1:], tensor.shape[1:], strict=True)]
    widths = [n for gap in reversed(gaps) for n in ((gap, 0) if pad.is_left else (0, gap))]
    return F.pad(tensor, widths, value=pad.value)


def _pads_between(part: Any, whole: Any, rows: list[int]) -> Pads:
    """How a batch of some samples becomes those rows of the whole batch."""
    parts, pads = _leaves(part), Pads()
    for path, wanted in _leaves(whole).items():
        own = parts.pop(path)
        if isinstance(wanted, Tensor):
            if (wanted := wanted[rows]).shape == own.shape:
                is_same = torch.equal(own, wanted)
            else:
                ways = (Pad(wanted.flatten()[at].item(), at == 0) for at in (-1, 0))
                fit = [x for x in ways if torch.equal(_padded(own, wanted.shape, x), wanted)]
                is_same = bool(fit)
                pads |= {path: fit[0]} if len(fit) == 1 else {}
        elif isinstance(wanted, list | tuple):
            is_same = list(own) == [wanted[row] for row in rows]
        else:
            is_same = own is wanted is None
        if not is_same:
            raise MoreThanPadding
    if parts:
        raise MoreThanPadding
    return pads


def _size(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


class PaddingTrial:
    """`pads` is set once the batches so far have shown that their rows do not affect each other.

    Unless `only_stacks`, that takes samples of unequal lengths: a function that sorts would pass.
    """

    def __init__(self, only_stacks: bool) -> None:
        self.pads: Pads | None = None
        self._found: Pads = {}
        self.witness: Any = None  # the shortest sample so far
        self._alone: Any = None  # its batch
        self._only_stacks, self._needed, self._left = only_stacks, _CONFIRMATIONS, _MOST_TRIALS

    @property
    def is_open(self) -> bool:
        return self._left > 0 and self.pads is None

    def try_on(self, make: Callable[[list[Any]], Any], samples: list[Any]) -> None:
        """`make` collates some of a batch's samples. It raises if it has drawn random numbers."""
        self._left, is_telling, every = self._left - 1, self._only_stacks, [*range(len(samples))]
        try:
            whole = make(samples)
            for rows in (every[::-1], every[::2], *([row] for row in every)):
                part = make([samples[row] for row in rows])
                if not rows[1:] and (self._alone is None or _size(part) < _size(self._alone)):
                    self.witness, self._alone = samples[rows[0]], part
                for path, pad in _pads_between(part, whole, rows).items():
                    if self._found.setdefault(path, pad) != pad:
                        raise MoreThanPadding
                    is_telling = True
        except Exception:  # a true fault shows in the ordinary call
            self._left = 0
            return
        self._needed -= is_telling and len(samples) > 1
        self.pads = None if self._needed else self._found

    def still_holds(self, make: Callable[[list[Any]], Any], samples: list[Any]) -> bool:
        """Whether a later batch's samples only get the witness padded, and do not truncate it."""
        try:
            pads = _pads_between(self._alone, make([*samples, self.witness]), [len(samples)])
        except Exception:
            return False
        return pads.items() <= self._found.items()


def shapes_in(batch: Any) -> dict[Path, tuple[int, ...]]:
    return {path: tuple(x.shape) for path, x in _leaves(batch).items() if isinstance(x, Tensor)}


def padded_alike(batch: Any, pads: Pads, shapes: Sequence[dict[Path, tuple[int, ...]]]) -> Any:
    """Pads a replica's part, given each one's `shapes_in`. None if the trial did not show how."""
    if any(own.keys() != shapes[0].keys() for own in shapes):
        return None
    tensors, changed = _leaves(batch), {}
    for path in shapes[0]:
        if len(sizes := {own[path][1:] for own in shapes}) > 1:
            if path not in pads or len(set(map(len, sizes))) > 1:
                return None
            longest = [0, *map(max, zip(*sizes, strict=True))]
            changed[path] = _padded(tensors[path], longest, pads[path])
    return with_items(batch, changed)
