"""Splits a loader's batch into input and target, and finds where it has its samples."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.containers import (
    is_container,
    items_of,
    map_items,
    map_tensors,
    tensors_in,
    walk,
)
from shoal.strategies.data.sample_dims import PACKED, Dims
from shoal.strategies.errors import ShoalError

IGNORED = -100  # a target that does not count, as in torch
TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_FINGERPRINT_VALUES = 4096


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


class Samples(NamedTuple):
    """How many samples a batch has, and the dimension of them by the id of each such tensor.

    `axes` is empty if the batch cannot be cut, as when a graph's edges have no row for each.
    """

    size: int
    axes: dict[int, int]


def find_samples(batch: Any, dims: Dims | None) -> Samples:
    """`dims` says where the batch has them, if its loader has found that. Else they come first.

    None stands for a batch from several loaders.
    """
    if dims is None:
        return _combined_samples(batch)
    known = [(item, dims[path]) for path, item in walk(batch) if path in dims] if dims else []
    found = [(x, dim) for x, dim in known if isinstance(x, Tensor) and 0 <= dim < x.dim()]
    listed = [len(x) for x, dim in known if isinstance(x, list | tuple) and dim == 0]
    if not (found or listed):
        found = [(tensor, 0) for tensor in tensors_in(batch) if tensor.dim()]
    sizes = [tensor.shape[dim] for tensor, dim in found] + listed or _lengths(batch)[:1] or [1]
    if len(set(sizes)) > 1 or any(dim == PACKED for _, dim in known):
        return Samples(min(sizes), {})
    axes = {id(tensor): dim for tensor, dim in found if tensor.layout == torch.strided}
    return Samples(sizes[0], axes or {id(batch): 0})


def _combined_samples(batch: Any) -> Samples:
    """For a batch from several loaders, each of which may have its own size.

    If the smallest divides the others, each of its samples goes with several of theirs. Or else
    the largest is cut, and every micro-batch has all of the others.
    """
    tensors = [each for each in tensors_in(batch) if each.dim() and each.layout == torch.strided]
    if not (sizes := {len(tensor) for tensor in tensors} - {0}):
        return find_samples(batch, {})
    size = min(sizes) if math.gcd(*sizes) == min(sizes) > 1 else max(sizes)
    return Samples(size, {id(x): 0 for x in tensors if len(x) and len(x) % size == 0})


def map_lists(function: Callable[[Any], Any], batch: Any, count: int) -> Any:
    """Applies `function` to each list of texts and the like that has `count` items."""
    if type(batch) in (list, tuple) and len(batch) == count and isinstance(batch[0], str | bytes):
        return type(batch)(function(batch))
    return map_items(lambda item: map_lists(function, item, count), batch)


def resized(batch: Any, samples: Samples, count: int) -> Any:
    """The batch with fewer samples, or with its samples repeated."""
    rows = [row % samples.size for row in range(count)]

    def take(tensor: Tensor) -> Tensor:
        dim = samples.axes.get(id(tensor))
        return tensor if dim is None else tensor[(slice(None),) * dim + (rows,)]

    batch = map_tensors(take, batch)
    return map_lists(lambda items: [items[row] for row in rows], batch, samples.size)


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
