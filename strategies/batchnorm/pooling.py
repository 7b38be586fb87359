"""Updates BatchNorm's running statistics once for a batch, from all its micro-batches."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies.batchnorm.moments import Moments
from shoal.strategies.compat import BatchNormBase, has_values

Turn = tuple[int, int]  # a stage, and which of its calls of a layer in one pass


class _Update(NamedTuple):
    running: tuple[Tensor, Tensor]
    momentum: Any
    parts: list[Tensor]


class PendingUpdates:
    """Collects the statistics. A layer that a step calls twice is updated twice, in that order."""

    def __init__(self) -> None:
        self._updates: dict[BatchNormBase, dict[tuple[Turn, int], _Update]] = defaultdict(dict)
        self._counted: dict[BatchNormBase, Tensor | None] = {}  # the batches, before this one
        self._stage, self._within = 0, 0
        self._calls: Counter[BatchNormBase] = Counter()

    def begin_pass(self, stage: int) -> None:
        self._stage, self._calls = stage, Counter()

    def _remember(self, layer: BatchNormBase) -> None:
        if layer not in self._counted:
            counter = layer.num_batches_tracked
            self._counted[layer] = None if counter is None else counter.clone()

    def note_call(self, layer: BatchNormBase) -> None:
        self._remember(layer)
        self._calls[layer] += 1
        self._within = 0  # a subclass may normalise several times in one call

    def add(
        self, layer: BatchNormBase, running: tuple[Tensor, Tensor], momentum: Any, moments: Moments
    ) -> None:
        key, self._within = ((self._stage, self._calls[layer]), self._within), self._within + 1
        update = self._updates[layer].setdefault(key, _Update(running, momentum, []))
        update.parts.append(moments.packed())

    def export(self, layer: BatchNormBase) -> dict[Any, Any]:
        return {key: update[1:] for key, update in self._updates[layer].items()}

    def absorb(self, layer: BatchNormBase, exported: dict[Any, Any]) -> None:
        """Adds another rank's updates of a layer, if this one holds it too."""
        mean, var = layer.running_mean, layer.running_var
        if exported and mean is not None and var is not None and has_values(mean):
            self._remember(layer)
            self._updates[layer] |= {k: _Update((mean, var), *own) for k, own in exported.items()}

    def finish(self) -> None:
        for layer, before in self._counted.items():
            updates = sorted(self._updates[layer].items())
            turns = list(dict.fromkeys(turn for (turn, _), _ in updates))
            for (turn, _), (running, momentum, parts) in updates:
                if layer.momentum is None and before is not None:  # a plain average
                    momentum = 1 / (before + turns.index(turn) + 1).double()
                Moments.merge(torch.stack(parts)).update(*running, momentum)
            if before is not None and layer.num_batches_tracked is not None and turns:
                layer.num_batches_tracked.copy_(before + len(turns))
