"""Sends files to rank 0 from ranks that do not share its file system, a block at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shoal.strategies.messages.objects import all_gather_object
from shoal.trainer.system.files import fsync

_BLOCK = 16 << 20


def _receive(size: int, rank: int, group: Any) -> Iterator[memoryview]:
    for start in range(0, size, _BLOCK):
        values = torch.empty(min(_BLOCK, size - start), dtype=torch.uint8)
        dist.recv(values, rank, group)
        yield values.numpy().data


def send_files(files: Sequence[Path], folder: Path, group: Any) -> None:
    """Copies each rank's `files`, if any, into rank 0's `folder`. Every rank must call it."""
    listings = all_gather_object([(file.name, file.stat().st_size) for file in files], group)
    for file in files:
        with file.open("rb") as source:
            while block := source.read(_BLOCK):
                values = torch.frombuffer(bytearray(block), dtype=torch.uint8)
                dist.send(values, 0, group)
    errors = []
    for rank, listing in enumerate(listings if dist.get_rank() == 0 else ()):
        for name, size in listing:
            blocks = _receive(size, rank, group)
            try:
                with (target := folder / Path(name).name).open("wb") as stream:
                    stream.writelines(blocks)
                fsync(target)
            except OSError as error:
                errors.append(error)
                deque(blocks, 0)  # receives the rest, or the sender would wait for ever
    if errors:
        raise errors[0]
