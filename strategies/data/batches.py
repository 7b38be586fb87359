"""Splits a loader's batch into input and target, and along its samples into micro-batches."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from shoal.strategies.containers import is_container, items_of, map_items, map_leaves, walk
from shoal.strategies.data.sample_dims import PACKED, SHARED, Dims
from shoal.strategies.errors import ShoalError

IGNORED = -100  # a target that does not count, as in torch
TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_FINGERPRINT_VALUES = 4096


@dataclass(frozen=True)
class Microbatch:
    """This rank's samples of one micro-batch, and the seed for its random operations.

    If `samples` is 0, it is a dummy batch: the tensors hold one sample, which must not count. For a
    module's own step, `input` is the whole sample and `target` is None.
    """

    input: Any
    target: Any
    samples: int
    seed: int
    rows: range = range(0)  # its samples' indices in the global batch
    has_columns: bool = False  # whether a tensor has its samples along a later dimension
    has_lists: bool = False  # whether it has a list with an item for each sample

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Microbatch":
        """A copy in new containers, with `function` applied to every tensor."""
        input, target = map_tensors(function, (self.input, self.target))
        return replace(self, input=input, target=target)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda item: function(item) if isinstance(item, Tensor) else item, value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in items_of(value) for tensor in tensors_in(item)]


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Returns the input and target of `(input, target)`, of `(*inputs, target)`, or of a dict."""
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        inputs = {name: item for name, item in batch.items() if name != key and tensors_in(item)}
        if key is not None and inputs:
            return next(iter(inputs.values())) if len(inputs) == 1 else inputs, batch[key]
        found = f"a dict with the keys {', '.join(map(str, batch))}"
    elif isinstance(batch, tuple | list):
        if len(batch) >= 2:
            first = batch[0] if len(batch) == 2 else batch[:-1]
            return tuple(first) if isinstance(first, list) else first, batch[-1]
        found = f"a {type(batch).__name__} of length {len(batch)}"
    else:
        found = f"a {type(batch).__name__}"
    raise ShoalError(
        f"Cannot tell input from target in a batch that is {found}.\n"
        f"Yield (input, target), or a dict with one of the keys {', '.join(TARGET_KEYS)}; or give "
        "the task or LightningModule a method split_batch(batch) that returns the two."
    )


def _lengths(value: Any) -> list[int]:
    """The lengths of the lists of texts and the like in a batch that has no tensors."""
    if isinstance(value, tuple | list) and not any(map(is_container, value)):
        return [len(value)]
    return [length for item in items_of(value) for length in _lengths(item)]


def even_ranges(samples: range, parts: int) -> list[range]:
    """Splits into consecutive ranges whose lengths differ by one at most, the longer ones first."""
    size, extra = divmod(len(samples), parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [samples[starts[part] : starts[part + 1]] for part in range(parts)]


class Cutter:
    """Selects samples from a batch, and from the parts that were made of it, such as its input.

    `dims` says where the batch has them, if its loader has found that. Otherwise they are the first
    dimension of every tensor, and the items of each list of texts and the like that has as many.
    """

    def __init__(self, batch: Any, parts: Any, dims: Dims) -> None:
        self._batch, self._parts = batch, parts
        known = [(path, item, dims[path]) for path, item in walk(batch) if path in dims]
        known = [each for each in known if isinstance(each[1], Tensor | list | tuple)]
        self._dims = {id(item): dim for _, item, dim in known}
        self._packed = [path for path, _, dim in known if dim == PACKED]
        lists = [item for _, item, dim in known if dim == 0 and not isinstance(item, Tensor)]
        # A list of tensors is known by its first item too, as it may have been made a tuple.
        self._firsts = {id(own[0]) for own in lists if own and tensors_in(own[0])}
        self.has_columns = any(dim > 0 for dim in self._dims.values())
        sizes = [item.shape[dim] for _, item, dim in known if dim >= 0 and isinstance(item, Tensor)]
        rows = [len(tensor) for tensor in tensors_in(parts) if tensor.dim()]
        self._sizes = list(dict.fromkeys([*sizes, *map(len, lists)] or rows or _lengths(parts[0])))
        self.samples = self._sizes[0] if self._sizes else 1
        self.has_lists = False  # whether `take` has met a list of the samples

    def check(self) -> None:
        """Raises if the batch cannot be cut."""
        if self._packed:
            name = "batch" + "".join(f"[{key!r}]" for key in self._packed[0])
            raise ShoalError(
                f"Cannot cut a batch into micro-batches, because {name} grows with the samples but "
                "has no row for each.\nPad it, or make it a list with an item for each sample."
            )
        if len(self._sizes) != 1:
            self._refuse_shapes()

    def _refuse_shapes(self) -> NoReturn:
        shapes = [tuple(tensor.shape) for tensor in tensors_in(self._parts)]
        raise ShoalError(
            f"Cannot cut a batch into chunks, because its tensors have the shapes {shapes}.\n"
            "Make the samples the first dimension of every tensor in the batch."
        )

    def take(self, rows: Sequence[int]) -> Any:
        """The parts, with only these samples. Scalars are left as they are."""
        return tuple(self._take(part, rows) for part in self._parts)

    def _lists_samples(self, value: Any) -> bool:
        if type(value) not in (list, tuple) or len(value) != self.samples:
            return False
        if id(value) in self._dims:
            return self._dims[id(value)] == 0
        return id(value[0]) in self._firsts or not tensors_in(value)

    def _take(self, value: Any, rows: Sequence[int]) -> Any:
        if self._lists_samples(value):
            self.has_lists = True
            return type(value)(value[row] for row in rows)
        if not isinstance(value, Tensor):
            return map_items(lambda item: self._take(item, rows), value)
        # A tensor that was made from the batch has the samples where the batch has them.
        places = [dim for dim in self._dims.values() if dim >= 0] or [0]
        fitting = (d for d in places if value.shape[d : d + 1] == (self.samples,))
        if not value.dim() or (dim := self._dims.get(id(value), next(fitting, None))) == SHARED:
            return value
        if dim is None:
            self._refuse_shapes()
        # A list of rows would be copied to the tensor's device, and the host would wait for that.
        index = slice(rows[0], rows[-1] + 1, rows.step) if isinstance(rows, range) else list(rows)
        taken = value[(*[slice(None)] * dim, index)]
        if dim:
            return taken.contiguous()
        return taken.clone() if isinstance(rows, range) and rows.step > 1 else taken


def shapes_of(value: Any) -> tuple[Any, ...]:
    return tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors_in(value))


def fingerprint(batch: Any) -> int:
    """A checksum of the shapes, and of a few thousand values spread over each tensor."""
    checksum = zlib.crc32(repr(shapes_of(batch)).encode())
    for tensor in tensors_in(batch):
        if tensor.layout == torch.strided and tensor.numel():
            stride = tensor.numel() // _FINGERPRINT_VALUES | 1  # odd, so as not to follow a column
            sample = tensor.detach().reshape(-1)[::stride].cpu()
            packed = sample.clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(packed.view(torch.uint8).numpy().tobytes(), checksum)
    return checksum
