"""Tells torch's checkpoints where a rank's part of a `DTensor` lies in the whole tensor.

torch's own takes a part for one box. That of a fused matrix has a box in each section.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from shoal.strategies.parallel.sharding.dtensors import cuts_of, local, unwatched


def _boxes(tensor: DTensor) -> dict[torch.Size, Tensor]:
    """Views of this rank's part, by their offsets in the whole."""
    indices: dict[int, Tensor] = {}
    for cut, rank in cuts_of(tensor).values():
        own = indices.get(cut.dim, torch.arange(tensor.shape[cut.dim], device="cpu"))
        indices[cut.dim] = cut.at(0).take(own, rank)
    runs = []  # for each dimension that is cut: where each run starts in the whole and in the part
    for dim, own in indices.items():
        firsts, counts = (own - torch.arange(len(own), device="cpu")).unique_consecutive(
            False, True
        )
        starts = counts.cumsum(0) - counts
        runs.append(
            [(dim, *run) for run in torch.stack([firsts + starts, starts, counts], 1).tolist()]
        )
    boxes = {}
    for box in itertools.product(*runs):
        offsets, view = [0] * tensor.dim(), local(tensor)
        for dim, offset, start, count in box:
            offsets[dim], view = offset, view.narrow(dim, start, count)
        boxes[torch.Size(offsets)] = view
    return boxes


class _Boxed(DTensor):
    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, box.shape) for offsets, box in _boxes(self).items()]

    def __create_write_items__(self, fqn: str, object: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(local(self))
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return _boxes(self)[torch.Size(index.offset or ())]


def in_boxes(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor) and tensor.numel():
        (tensor := unwatched(tensor)).__class__ = _Boxed
    return tensor


def place_of(tensor: Tensor) -> tuple[int, ...]:
    """Ranks for which this is the same have the same part."""
    is_split = isinstance(tensor, DTensor)
    return tuple(rank for _, rank in cuts_of(tensor).values()) if is_split else ()  # type: ignore[arg-type]
