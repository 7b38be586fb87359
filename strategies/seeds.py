"""Derives each random seed from what it is for, so that no draw depends on earlier draws.

With one running generator, a dropout mask would depend on which layers share a process and on the
order of the micro-batches. Seeding each call of a layer from its own coordinates (step,
micro-batch, layer) removes both, and lets activation checkpointing draw the same mask with no saved
RNG state.
"""

import hashlib
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*coordinates: int | str) -> int:
    """Hashes the coordinates into a 63-bit seed, which is the same in every process."""
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_of_call(seed: int, number: tuple[int, ...]) -> int:
    """A quicker `derive_seed`. Python's hash of integers is the same in every process."""
    return hash((seed, *number)) % 2**63


def generator_of(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


def reseed(seed: int, device: torch.device, only_torch: bool = False) -> None:
    """Seeds every generator that a layer on `device` may use. NumPy's is by far the slowest.

    It avoids `torch.manual_seed`, which visits every GPU.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        generator_of(device).manual_seed(seed)
    if not only_torch:
        random.seed(seed)
        np.random.seed(seed % 2**32)


def host_checksum(only_python: bool = False) -> int:
    """Of the states of Python's and NumPy's generators, and of torch's on the CPU."""
    keys, position = np.random.get_state()[1:3]  # type: ignore[index]
    own = zlib.crc32(keys, hash((random.getstate()[1], position)) % 2**32)
    return own if only_python else zlib.crc32(torch.get_rng_state().numpy(), own)  # type: ignore[arg-type]


def host_state() -> tuple[Any, ...]:
    """The states of torch's CPU generator, and of Python's and NumPy's."""
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def set_host_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    random.setstate(state[1])
    np.random.set_state(state[2])


@contextmanager
def preserve_torch_state(device: torch.device) -> Iterator[None]:
    """Restores torch's generators after the block."""
    on_host = torch.default_generator.get_state()
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        torch.default_generator.set_state(on_host)
        if on_device is not None:
            torch.cuda.set_rng_state(on_device, device)


@contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Restores the global RNG states after the block, so that it does not affect data shuffling."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with preserve_torch_state(device):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
