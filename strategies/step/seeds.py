"""Random streams named by what they are for, instead of by how much was drawn before.

With one running stream, a dropout mask would depend on which layers share a process and on the
order of the chunks. Seeding each call of a layer from its own coordinates removes both, and makes
a recomputation draw the same mask with no saved state.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*coordinates: int | str) -> int:
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def reseed(seed: int, device: torch.device) -> None:
    """Seeds what a layer on `device` may draw from. `torch.manual_seed` visits every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def host_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def set_host_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    random.setstate(state[1])
    np.random.set_state(state[2])


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Hides the block's draws from the global generators, which go on to shuffle the data."""
    host = host_state()
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        set_host_state(host)
        if on_device is not None:
            torch.cuda.set_rng_state(on_device, device)
