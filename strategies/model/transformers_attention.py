"""Gives transformers' "sdpa" attention lengths in place of dense masks, for the length of a step.

transformers looks up a function that makes the mask, and one that attends with it. The first here
recognises a causal mask over packed or right-padded rows, and leaves any other to transformers.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.model.attention import Lengths, by_heads, cut_like, with_heads_of

_ON_HOST = "_shoal_on_host"
_KERNEL = re.compile(r"ScaledDotProduct(Flash|Efficient|Cudnn)|(varlen)")
_KERNELS = {"Efficient": "memory-efficient", "Cudnn": "cuDNN", "varlen": "variable-length flash"}
# For each kind of mask that a step has used, torch's kernel, once a call with a gradient shows it.
_kernels: dict[str, str] = {}


def _on_host(tensor: Tensor) -> Tensor:
    """`cpu` of a step's lazy tensor would be recorded, and wait for each micro-batch."""
    return torch.from_numpy(tensor.numpy(force=True))


def _sequences_in(positions: Tensor) -> Tensor:
    return (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)


def _find_packed(position_ids: Tensor) -> Tensor | None:
    """As transformers' own, whose one wait for the device also gets the lengths."""
    if not (on_host := _sequences_in(_on_host(position_ids))).any():
        return None
    vars(sequences := _sequences_in(position_ids))[_ON_HOST] = cut_like(on_host, position_ids)
    return sequences


def _conditions(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The functions that a mask's function requires all of, by name, with their arguments."""
    name = getattr(function, "__qualname__", "").partition(".")[0]
    is_known = getattr(function, "__module__", "") == "transformers.masking_utils"
    held = dict(inspect.getclosurevars(function).nonlocals) if is_known else {}
    if is_known and name in ("and_masks", "remap_positions_for_packed_sequence"):
        for each in held.get("mask_functions") or [held.get("mask_function")]:
            yield from _conditions(each)
    else:
        yield name if is_known else "", held


def _lengths_for(given: dict[str, Any]) -> Lengths | bool:
    """True if plain causal attention will do, and False if only a dense mask does."""
    listed, length = list(_conditions(given.get("mask_function"))), given["q_length"]
    is_alone = len(conditions := dict(listed)) == len(listed)
    window = conditions.pop("sliding_window_overlay", {}).get("sliding_window")
    packed = conditions.pop("packed_sequence_mask_function", None)
    sizes = given["kv_length"], given.get("q_offset"), given.get("kv_offset")
    is_square = all(type(size) is int for size in sizes) and sizes == (length, 0, 0)
    if not (is_alone and is_square and list(conditions) == ["causal_mask_function"]):
        return False
    window, padding = window if window and window < length else None, given.get("attention_mask")
    lengths = partial(Lengths, length=length, window=window, device=given["device"])
    if packed is not None:
        rows = getattr(packed.get("packed_sequence_mask"), _ON_HOST, None)
        return rows is not None and padding is None and lengths(rows, False)
    if not given.get("allow_is_causal_skip") or (padding is not None and window):
        return False
    if padding is None:
        rows = torch.zeros(given["batch_size"], length, dtype=torch.uint8, device="cpu")
        return not window or lengths(rows, False)
    if padding.shape != (given["batch_size"], length):
        return False
    counts = (on_host := _on_host(padding)).sum(1, keepdim=True)
    is_right = counts.all() and on_host.equal(torch.arange(length, device="cpu") < counts)
    return bool(on_host.all()) or (bool(is_right) and lengths(cut_like(counts, padding), True))


def _mask(configs: set[int], usual: Any, *args: Any, **given: Any) -> Any:
    found = not args and id(given.get("config")) in configs and _lengths_for(given)
    if found is False:
        return usual(*args, **given)
    return None if found is True else found


def _note_kernel(mask: Any, output: Tensor) -> None:
    kind = "lengths" if type(mask) is Lengths else "no mask" if mask is None else "a dense mask"
    while hasattr(output, "part"):  # it is split
        output = output.part
    nodes: list[Any] = [output.grad_fn] if kind not in _kernels and type(output) is Tensor else []
    while nodes and nodes[-1] is not None and nodes[-1].next_functions and len(nodes) < 12:
        nodes.append(nodes[-1].next_functions[0][0])
    if nodes[1:]:
        found = _KERNEL.search(" ".join(node.name() for node in nodes if node))
        name = found[1] or found[2] if found else "math"
        _kernels[kind] = f"torch's {_KERNELS.get(name, name.lower())} kernel with {kind}"


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask = attention_mask
    if type(mask) is Lengths:
        is_plain = options.get("position_bias") is None and options.get("softcap") is None
        fits = (len(query), query.shape[2], key.shape[2]) == (len(mask.rows), *[mask.length] * 2)
        is_real = type(mask.rows) is Tensor and not hasattr(query, "aliases")  # and not lazy
        mask = mask if is_plain and fits and is_real else mask.dense()
    if type(mask) is Lengths:

        def attend(parts: list[Tensor], _: None) -> Any:
            return mask.attend(parts, dropout, scaling).transpose(1, 2)

        output = by_heads(attend, [query, key, value], None, bool(dropout)).transpose(1, 2)
    else:
        kind = query.device.type
        if kind != "cpu" and query.element_size() > 2 and not torch.is_autocast_enabled(kind):
            # The fused kernels take grouped heads only in 16 bits, and without one, memory is
            # quadratic in the length.
            key, value = with_heads_of(query, key), with_heads_of(query, value)
            module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
        arguments: Any = module, query, key, value, mask, dropout, scaling
        output = sdpa_attention_forward(*arguments, **options)[0]
    if not torch.compiler.is_compiling():
        _note_kernel(mask, output)
    return output, None


@contextmanager
def registered(table: Any, name: str, function: Any) -> Iterator[None]:
    """Overrides an entry of one of transformers' interfaces, unless the user's code has."""
    if is_free := getattr(table.get(name), "__module__", "").startswith("transformers."):
        table[name] = function
    try:
        yield
    finally:
        if is_free:
            del table[name]


class TransformersAttention:
    """Lengths make a graph break, so a model that must compile whole does not `take_lengths`."""

    def __init__(self, model: nn.Module, takes_lengths: bool) -> None:
        models = [part for part in model.modules() if hasattr(type(part), "_supports_sdpa")]
        self._configs: list[Any] = [part.config for part in models]
        # These leave the mask to the attention function, as they must for the flash kernels.
        self._with_lengths = {
            id(part.config)
            for part in models
            if takes_lengths and getattr(part, "_supports_attention_backend", False)
        }
        _kernels.clear()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        masks: Any = sys.modules.get("transformers.masking_utils")
        if not self._configs or masks is None:
            yield
            return
        attention = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
        make_mask = partial(_mask, self._with_lengths, masks.sdpa_mask)
        is_ours = self._with_lengths and attention["sdpa"].__module__.startswith("transformers.")
        with (
            registered(attention, "sdpa", _attention),
            registered(masks.ALL_MASK_ATTENTION_FUNCTIONS, "sdpa" if is_ours else "", make_mask),
            replaced_attributes(
                [(masks, "find_packed_sequence_indices", _find_packed)] if is_ours else []
            ),
        ):
            yield

    def description(self) -> str | None:
        """Which attention the model has, and which kernels that has run on."""
        names = dict.fromkeys(getattr(own, "_attn_implementation", None) for own in self._configs)
        if not (chosen := " and ".join(filter(None, names))):
            return None
        kernels = " and ".join(_kernels.values())
        return f"Attention is transformers' {chosen}{f', on {kernels}' if kernels else ''}."
