"""Writes and reads a checkpoint's tensors, with torch.distributed.checkpoint.

torch's reader unpickles its index, and any value that is not a tensor, without restriction. This
one lets the index name only torch's own metadata classes, and refuses any value but a tensor.
"""

import pathlib
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.serialization import config as serialization_config

from shoal.strategies.messages.objects import gather_object
from shoal.strategies.parallel.sharding.dtensors import local, unwatched, with_local, with_rows
from shoal.trainer.checkpoints.catalog import CheckpointDamaged
from shoal.trainer.checkpoints.shards import in_boxes, place_of
from shoal.trainer.protocol.checkpoint import TENSORS

MODEL = "model/"
_INDEX = ".metadata"
_ALLOWED_GLOBALS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    },
}


class WriteFailed(Exception):
    """torch could not write this rank's tensors."""


class _OneCopyAtATime(dcp.DefaultSavePlanner):
    """Frees a tensor's copy on the host once it is written. torch's writer would keep them all."""

    _copy: Tensor | None = None

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        if self._copy is not None:
            self._copy.untyped_storage().resize_(0)
        tensor: Any = super().resolve_data(write_item)
        self._copy = None if tensor.is_cpu else tensor.cpu()
        return tensor if self._copy is None else self._copy


def own_share(
    tensors: dict[str, Tensor],
    equal: Container[str],
    is_remote: bool,
    gather: Callable[[Any], list[Any]],
) -> dict[str, Tensor]:
    """Picks the tensors that this rank writes. Every rank must call it, and `gather` joins them.

    A tensor, or a part of a split one, that is `equal` on the ranks that hold it goes to the one
    with the least to write, unless that would have to send it on. Replicas' buffers can differ, and
    there the lowest rank's count.
    """
    own = {
        (key, place_of(t)): (local(t).numel() * t.element_size(), key in equal or bool(place_of(t)))
        for key, t in tensors.items()
    }
    listings, remote = zip(*gather((own, is_remote)), strict=True)
    holders, facts = defaultdict(list), dict[Any, tuple[int, bool]]()
    for rank, listing in enumerate(listings):
        for part in listing:
            holders[part].append(rank)
        facts |= listing
    share, loads, own_rank = {}, [0] * len(listings), dist.get_rank() if listings[1:] else 0
    for part in sorted(holders, key=lambda part: (len(holders[part]), -facts[part][0])):
        (key, place), (size, is_equal) = part, facts[part]
        writer = min(holders[part][: None if is_equal else 1], key=lambda r: (remote[r], loads[r]))
        loads[writer] += size
        if writer == own_rank:
            share[key] = tensors[key] if place else local(tensors[key])
    return share


def write(tensors: dict[str, Tensor], folder: Path, group: Any) -> None:
    """Saves this rank's `own_share`. Every rank of `group`, if there is one, must call it.

    These are the steps of `dcp.save`, which would have the ranks unpickle each other's plans.
    """
    rank, own = 0 if group is None else dist.get_rank(group), None
    planner = _OneCopyAtATime(flatten_state_dict=False)
    # Copying ahead would pin memory, which CUDA's allocator never gives back.
    writer = dcp.FileSystemWriter(folder / TENSORS, per_thread_copy_ahead=0)
    boxed = {key: in_boxes(tensor) for key, tensor in tensors.items()}
    planner.set_up_planner(boxed, writer.storage_meta(), rank == 0)
    writer.set_up_storage_writer(rank == 0, rank=rank, use_collectives=False)
    try:
        plan = planner.create_local_plan()
        # torch never reads its checksums, which are slower than the writing. Each file has Shoal's.
        with serialization_config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            own = plan, writer.write_data(writer.prepare_local_plan(plan), planner).wait()
    except RuntimeError as error:  # as torch reports a full disk
        raise WriteFailed(error) from error
    finally:
        parts = gather_object(own, group)
    if parts and None not in parts:
        plans, results = map(list, zip(*parts, strict=True))
        writer.set_up_storage_writer(True)  # for one index of all the ranks' files
        writer.finish(planner.create_global_plan(plans)[1], results)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return pathlib.PurePosixPath
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class _CheckedFileReader(dcp.FileSystemReader):
    """A reader that loads the index with the restricted unpickler, and checks it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / _INDEX).open("rb") as file:
            self.index: dcp.Metadata = _RestrictedUnpickler(file).load()
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
        for place in self.index.storage_data.values():
            if place.relative_path not in sizes or place.transform_descriptors:
                raise ValueError(f"it points to {place.relative_path}")
        for key, entry in self.index.state_dict_metadata.items():
            assert isinstance(entry, dcp.TensorStorageMetadata), f"{key} is not a tensor"
            if entry.size.numel() > sum(sizes.values()):
                raise ValueError(f"{key} is larger than the files")

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.index


class Reader(Mapping[str, Tensor]):
    """A checkpoint's tensors by key, each read on demand.

    `meta_tensors` gives their shapes and dtypes without reading them.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._folder = checkpoint
        try:
            self._files = _CheckedFileReader(checkpoint / TENSORS)
            entries: Any = self._files.index.state_dict_metadata
            self.meta_tensors = {
                key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
                for key, entry in entries.items()
            }
        except Exception as error:
            raise CheckpointDamaged(
                checkpoint, f"{_INDEX} is not an index of tensors: {error}"
            ) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.meta_tensors)

    def __len__(self) -> int:
        return len(self.meta_tensors)

    def __getitem__(self, key: str) -> Tensor:
        return self.read(key)

    def read(self, key: str, like: Any = None) -> Tensor:
        """Reads only this rank's rows, if `like` is a sharded tensor of that shape."""
        stored = self.meta_tensors[key]
        is_sharded = isinstance(like, DTensor) and like.dim() and like.shape == stored.shape
        if is_sharded and like.dtype == stored.dtype:
            rows = torch.empty(local(like).shape, dtype=stored.dtype, device="cpu")
            wanted = {key: in_boxes(with_local(unwatched(like), rows))}
        else:
            wanted = {key: torch.empty_like(stored, device="cpu")}
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # threads share it
        try:
            dcp.load(wanted, storage_reader=self._files, planner=planner, no_dist=True)
        except dcp.CheckpointException:
            raise CheckpointDamaged(self._folder, f"{key} cannot be read as a tensor") from None
        if isinstance(wanted[key], DTensor):
            return with_rows(like, local(wanted[key]).to(like.device))
        return wanted[key]
