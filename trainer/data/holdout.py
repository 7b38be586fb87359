"""Chooses what is held out by its content, so that added data moves nothing into validation.

Each candidate has a rank from a hash, and the lowest ranks are held out. More data can only push
one out of that choice, and into training.
"""

import hashlib
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

HoldOutBy = Literal["content", "position"]

_BITS = 56


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=_BITS // 8).digest())


def share_of(hashes: Any) -> NDArray[np.float64]:
    """Hashes as numbers from 0 to 1."""
    return np.asarray(hashes, np.float64) / (1 << _BITS)


def choose(ranks: NDArray[Any], sizes: Any, limit: float) -> NDArray[np.bool_]:
    """Picks the candidates whose rank is under 1, the lowest first, up to `limit` in size.

    Copies have one rank, and stay together. If no rank is under 1, it picks the lowest that is
    no copy.
    """
    values, group, counts = np.unique(ranks, return_inverse=True, return_counts=True)
    totals = np.cumsum(np.bincount(group, np.broadcast_to(sizes, len(group))))
    is_chosen = (values < 1) & (totals <= limit)
    if not is_chosen.any():
        is_chosen[np.flatnonzero((counts == 1) & np.isfinite(values))[:1]] = True
    return is_chosen[group]


def held_out(hashes: Any, fraction: float, limit: float = np.inf) -> NDArray[np.bool_]:
    """Picks about `fraction` of some records. The highest hash always stays in training."""
    shares = share_of(hashes)
    if not fraction:
        return np.zeros(len(shares), bool)
    return choose(np.where(shares < shares.max(), shares / fraction, np.inf), 1, limit)
