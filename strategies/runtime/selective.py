"""Selective activation checkpointing: keeps the results of attention and of matrix products.

The recomputation gets those back in place of running the operators, so it repeats only what is
cheap. torch's `create_selective_checkpoint_contexts` fails on a model that writes to such a
result, as `relu_` does, and keeps results that no recomputation reaches.
"""

import functools
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.containers import map_tensors
from shoal.strategies.seeds import generator_of

_COSTLY = re.compile(
    r"aten::((add)?mm|b(addb)?mm|_grouped_mm|convolution|_scaled_dot_product_\w+(?<!backward))"
    r"|torch_attn::_varlen_attn|shoal::all_reduce"
)


@functools.cache
def _is_costly(op: Any) -> bool:
    return bool(_COSTLY.fullmatch(op.name()))


class _OnCostly(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_costly(op):
            return op(*args, **kwargs or {})
        kind = op, [each.shape for each in args if isinstance(each, Tensor)]
        return self._handle(kind, args[0].device, lambda: op(*args, **kwargs or {}))


class Products:
    """The results that one checkpointed stretch keeps. Enter each context within the checkpoint."""

    def __init__(self) -> None:
        self._kept: deque[tuple[Any, Any, Tensor | None]] = deque()
        self._needed = 0  # the recomputation stops at the last tensor that autograd saves
        self._is_in_order = True

    @contextmanager
    def keeping(self) -> Iterator[None]:
        kept: list[Any] = []
        pack, unpack = compat.saved_tensors_hooks()

        def keep(kind: Any, device: torch.device, run: Callable[[], Any]) -> Any:
            result, draws = run(), torch.Tag.nondeterministic_seeded in kind[0].tags
            state = generator_of(device).get_state() if draws else None
            kept.append((kind, map_tensors(compat.lazy_clone, result), state))
            return result

        def note(tensor: Tensor) -> Any:
            self._needed = len(kept)
            return pack(tensor)

        with torch.autograd.graph.saved_tensors_hooks(note, unpack), _OnCostly(keep):
            yield
        # A block that differentiates its own code has had a recomputation in the midst of these.
        self._kept.extend(kept[: self._needed] * self._is_in_order)
        kept.clear()

    def replaying(self) -> _OnCostly:
        kept, self._kept, self._is_in_order = self._kept, deque(), False

        def replay(kind: Any, device: torch.device, run: Callable[[], Any]) -> Any:
            if not kept or kept[0][0] != kind:
                kept.clear()
                return run()
            _, result, state = kept.popleft()
            if state is not None:  # as if attention had drawn its dropout mask again
                generator_of(device).set_state(state)
            return result

        return _OnCostly(replay)
