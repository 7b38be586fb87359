"""Causal attention over packed or padded rows, from their lengths and with no dense mask.

A mask of length x length takes quadratic memory, rules out the flash kernel, and has the kernel
compute scores only to drop them. CUDA's flash kernel takes the lengths of many sequences at once.
Elsewhere, each run of sequences of one length is a batch for torch's causal attention.
"""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.overrides import handle_torch_function, has_torch_function

from shoal.strategies import compat

_VARLEN_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_WIDEST_HEAD = 256  # of the flash kernel


def has_flash_kernel(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def takes_varlen(query: Tensor, value: Tensor, dropout: float) -> bool:
    width, is_half = query.shape[-1], query.element_size() == 2
    fits = width == value.shape[-1] <= _WIDEST_HEAD and not width % 8
    return is_half and fits and not dropout and has_flash_kernel(query.device)


def with_heads_of(query: Tensor, part: Tensor) -> Tensor:
    """Repeats grouped keys or values for each query head. The heads are the second dimension."""
    groups = query.shape[1] // part.shape[1]
    return part.repeat_interleave(groups, 1) if groups > 1 else part


def _on_device(numbers: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(numbers, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def _list(lengths: Tensor) -> list[int]:
    """Out of a trial's sight, which would take the block for one that branches on its samples."""
    with compat.no_torch_function():
        return lengths.tolist()


def _attend(
    parts: list[Tensor], lengths: tuple[list[int], list[int]], window: int | None, **options: Any
) -> Tensor:
    """The query, key and value are (tokens, heads, width). `lengths` are of the first two."""
    query, key, value = parts
    is_varlen, is_causal = takes_varlen(query, value, options["dropout_p"]), options["is_causal"]
    if not (_VARLEN_TAKES_GROUPS if is_varlen else query.is_cpu):
        key, value = with_heads_of(query, key), with_heads_of(query, value)
    groups: dict[str, Any] = {"enable_gqa": True} if key.shape[1] != query.shape[1] else {}
    if is_varlen:
        ends = [_on_device([0, *itertools.accumulate(own)], query.device) for own in lengths]
        span = (window - 1 if window else -1, 0) if is_causal else (-1, -1)
        groups |= {"scale": options["scale"], "window_size": span}
        arguments: Any = query, key, value, *ends, *map(max, lengths)
        return varlen.varlen_attn(*arguments, **groups)  # type: ignore[return-value]
    runs = [(len(list(own)), *pair) for pair, own in itertools.groupby(zip(*lengths, strict=True))]
    keys = [count * length for count, _, length in runs]
    pieces = query.split([count * n for count, n, _ in runs]), key.split(keys), value.split(keys)
    outputs = []
    for (count, length, _), *own in zip(runs, *pieces, strict=True):
        band: dict[str, Any] = {}
        if window and length > window:
            mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
            band = {"attn_mask": mask, "is_causal": False}
        if length:
            batch = [part.unflatten(0, (count, -1)).transpose(1, 2) for part in own]
            output = F.scaled_dot_product_attention(*batch, **options | groups | band)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if outputs[1:] else outputs[0]


def cut_like(rows: Tensor, source: Tensor) -> Tensor:
    """Tells a step that `rows` has a row for each of `source`, and so is cut as that is."""
    if has_torch_function((source,)):
        cut: Tensor = handle_torch_function(cut_like, (source,), rows, source)
        return cut
    return rows


def by_heads(attend: Any, parts: list[Tensor], mask: Any, is_random: bool) -> Tensor:
    """Calls `attend(parts, mask)`, and tells split tensors that it treats the heads apart.

    The query, key and value, and the result, are (samples, heads, length, width).
    """
    if not any(hasattr(part, "cut") for part in parts):
        return attend(parts, mask)
    return handle_torch_function(by_heads, parts, attend, parts, mask, is_random)


@dataclass
class Lengths:
    """A causal mask of (samples, 1, `length`, `length`), as a few numbers on the host.

    For packed rows, `rows` has a number for each token, which changes where a sequence starts.
    For rows that are padded on the right, it has each row's count of real tokens. Code that
    takes it for a tensor gets the dense mask.
    """

    rows: Tensor
    is_padded: bool
    length: int
    window: int | None  # a token sees so many, itself included
    device: torch.device

    def dense(self) -> Tensor:
        rows = self.rows.to(self.device, non_blocking=True)[:, None, None]
        keys = torch.arange(self.length, device=self.device)
        behind = keys[:, None] - keys
        mask = (behind >= 0) & (behind < (self.window or self.length))
        return mask & (keys < rows if self.is_padded else rows == rows.mT)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def dense(item: Any) -> Any:
            if type(item) in (list, tuple):
                return type(item)(map(dense, item))
            return item.dense() if isinstance(item, cls) else item

        return func(*dense(args), **{key: dense(item) for key, item in (kwargs or {}).items()})

    @compat.disable_dynamo
    def attend(self, parts: list[Tensor], dropout: float, scale: float | None) -> Tensor:
        """Takes (samples, heads, length, width), and gives (samples, length, heads, width)."""
        kind = parts[0].device.type
        if torch.is_autocast_enabled(kind) and parts[0].dtype != torch.float64:
            parts = [part.to(torch.get_autocast_dtype(kind)) for part in parts]
        parts = [part.transpose(1, 2).flatten(0, 1) for part in parts]
        options: dict[str, Any] = {"dropout_p": dropout, "scale": scale}
        if self.is_padded:
            output = self._attend_padded(parts, options)
        else:
            own = [n for row in self.rows for n in _list(row.unique_consecutive(False, True)[1])]
            output = _attend(parts, (own, own), self.window, is_causal=True, **options)
        return output.unflatten(0, (-1, self.length))

    def _attend_padded(self, parts: list[Tensor], options: dict[str, Any]) -> Tensor:
        """Padding sees the real tokens of its row, as under the mask, since a loss may read it."""
        real = _list(self.rows.flatten())
        padding, total = [self.length - count for count in real], sum(real)
        is_padding = torch.arange(self.length, device="cpu") >= self.rows
        order = is_padding.flatten().byte().argsort(stable=True)
        forth, back = (_on_device(own, parts[0].device) for own in (order, order.argsort()))
        queries = parts[0].index_select(0, forth).split([total, sum(padding)])
        others = [part.index_select(0, forth[:total]) for part in parts[1:]]
        outputs = [_attend([queries[0], *others], (real, real), None, is_causal=True, **options)]
        if any(padding):
            rest = [queries[1], *others]
            outputs.append(_attend(rest, (padding, real), None, is_causal=False, **options))
        return torch.cat(outputs).index_select(0, back)


_OPERATORS = "getitem invert neg and or add radd sub rsub mul rmul eq ne lt le gt ge"
for _name in _OPERATORS.split():
    setattr(
        Lengths,
        f"__{_name}__",
        lambda self, *args, name=f"__{_name}__": getattr(self.dense(), name)(*args),
    )
