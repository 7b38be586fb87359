"""Splits a loader's batch into input and target, and along its samples into micro-batches."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from shoal.strategies.errors import ShoalError

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_FINGERPRINT_VALUES = 4096


@dataclass(frozen=True)
class Microbatch:
    """This rank's samples of one micro-batch, and the seed for its random operations.

    If `samples` is 0, it is a dummy batch: the tensors hold one sample, which must not count.
    """

    input: Any
    target: Any
    samples: int
    seed: int


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(value, Tensor, found.append, allow_frozen=True)
    return found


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


def count_samples(input: Any, target: Any) -> int:
    sizes = {len(tensor) for tensor in tensors_in((input, target)) if tensor.dim()}
    if len(sizes) != 1:
        shapes = [tuple(tensor.shape) for tensor in tensors_in((input, target))]
        raise ShoalError(
            f"Cannot cut a batch into chunks, because its tensors have the shapes {shapes}.\n"
            "Make the samples the first dimension of every tensor in the input and the target."
        )
    return sizes.pop()


def even_ranges(samples: range, parts: int) -> list[range]:
    """Splits into consecutive ranges whose lengths differ by one at most, the longer ones first."""
    size, extra = divmod(len(samples), parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [samples[starts[part] : starts[part + 1]] for part in range(parts)]


def take(value: Any, rows: range) -> Any:
    """Selects `rows` from every tensor in `value`. Scalars are left as they are."""

    def take_rows(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor
        part = tensor[rows.start : rows.stop : rows.step]
        return part if rows.step == 1 else part.clone()  # a model may expect dense memory

    return apply_to_collection(value, Tensor, take_rows)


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
