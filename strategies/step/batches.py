"""Splits a loader's batch into input and target, and along its samples into micro-batches."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.step.containers import is_container, items_of, map_items, map_leaves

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


def count_samples(input: Any, target: Any, strict: bool = True) -> int:
    """The first dimension of the tensors. If not `strict`, they need not agree, and any will do."""
    rows = [len(tensor) for tensor in tensors_in((input, target)) if tensor.dim()]
    sizes = dict.fromkeys(rows or _lengths(input))
    if len(sizes) != 1 and strict:
        shapes = [tuple(tensor.shape) for tensor in tensors_in((input, target))]
        raise ShoalError(
            f"Cannot cut a batch into chunks, because its tensors have the shapes {shapes}.\n"
            "Make the samples the first dimension of every tensor in the batch."
        )
    return next(iter(sizes), 1)


def even_ranges(samples: range, parts: int) -> list[range]:
    """Splits into consecutive ranges whose lengths differ by one at most, the longer ones first."""
    size, extra = divmod(len(samples), parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [samples[starts[part] : starts[part + 1]] for part in range(parts)]


def _is_list_of_samples(value: Any, samples: int) -> bool:
    return type(value) in (list, tuple) and len(value) == samples and not tensors_in(value)


def take(value: Any, rows: Sequence[int], samples: int) -> Any:
    """Selects `rows` from the tensors in `value`, and from its lists of texts and the like.

    `samples` is how many it has. Scalars are left as they are.
    """
    if _is_list_of_samples(value, samples):
        return type(value)(value[row] for row in rows)
    if isinstance(value, Tensor):
        if not value.dim():
            return value
        if isinstance(rows, range) and rows.step == 1:
            return value[rows.start : rows.stop]
        return value[list(rows)]
    return map_items(lambda item: take(item, rows, samples), value)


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
