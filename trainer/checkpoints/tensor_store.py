"""A checkpoint's tensors, as torch.distributed.checkpoint stores them.

torch's reader unpickles its index, and any value that is not a tensor, without restriction. This
one lets the index name only torch's own record types, and refuses such values.
"""

import pathlib
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shoal.trainer.checkpoints.catalog import CheckpointDamaged
from shoal.trainer.protocol.checkpoint import TENSORS

MODEL = "model/"
_INDEX = ".metadata"
_RECORDS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    },
}


def _unaccompanied(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        function(*args, **kwargs, no_dist=True)


def write(tensors: dict[str, Tensor], folder: Path, group: Any) -> None:
    """Every rank of `group`, if there is one, calls it with the tensors that it holds."""
    # The lowest rank, because replicas' buffers can differ, and the first's are the model's.
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    save = partial(_unaccompanied, dcp.save) if group is None else dcp.save
    save(
        tensors,
        storage_writer=dcp.FileSystemWriter(folder / TENSORS),
        planner=planner,
        process_group=group,
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return pathlib.PurePosixPath
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class _Files(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / _INDEX).open("rb") as file:
            self.index: dcp.Metadata = _Unpickler(file).load()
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
    """Reads each tensor when it is asked for."""

    def __init__(self, checkpoint: Path) -> None:
        self._folder = checkpoint
        try:
            self._files = _Files(checkpoint / TENSORS)
            entries: Any = self._files.index.state_dict_metadata
            self.outlines = {
                key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
                for key, entry in entries.items()
            }
        except Exception as error:
            raise CheckpointDamaged(
                checkpoint, f"{_INDEX} is not an index of tensors: {error}"
            ) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)

    def __getitem__(self, key: str) -> Tensor:
        wanted = {key: torch.empty_like(self.outlines[key], device="cpu")}
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        try:
            _unaccompanied(dcp.load, wanted, storage_reader=self._files, planner=planner)
        except dcp.CheckpointException:
            raise CheckpointDamaged(self._folder, f"{key} cannot be read as a tensor") from None
        return wanted[key]
