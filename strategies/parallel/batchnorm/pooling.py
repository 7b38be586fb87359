"""Updates BatchNorm's running statistics once for a batch, from all its micro-batches."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from torch import Tensor

from shoal.strategies.compat import BatchNormBase, foreach_add_, has_values
from shoal.strategies.parallel.batchnorm.moments import Moments

Turn = tuple[int, int]  # a call of a block, and which of its calls of a layer


class _Update(NamedTuple):
    running: tuple[Tensor, Tensor]
    momentum: Any
    parts: list[Moments]


class PendingUpdates:
    """Collects the statistics. A layer that a step calls twice is updated twice, in that order."""

    def __init__(self) -> None:
        self._updates: dict[BatchNormBase, dict[tuple[Turn, int], _Update]] = defaultdict(dict)
        self._counted: dict[BatchNormBase, Tensor] = {}  # the batches, before this one
        self._block, self._within, self._counts = 0, 0, True
        self._calls: Counter[BatchNormBase] = Counter()

    def begin_call(self, number: int, counts: bool = True) -> None:
        """Starts that call of a block on a micro-batch. Unless it `counts`, it changes nothing."""
        self._block, self._counts, self._calls = number, counts, Counter()

    def note_call(self, layer: BatchNormBase, counts_itself: bool) -> None:
        """A layer that `counts_itself` would take each micro-batch for a batch."""
        if counts_itself and layer not in self._counted and layer.num_batches_tracked is not None:
            self._counted[layer] = layer.num_batches_tracked.clone()
        self._calls[layer] += 1
        self._within = 0  # a subclass may normalise several times in one call

    def add(
        self, layer: BatchNormBase, running: tuple[Tensor, Tensor], momentum: Any, moments: Moments
    ) -> None:
        key, self._within = ((self._block, self._calls[layer]), self._within), self._within + 1
        if self._counts:
            self._updates[layer].setdefault(key, _Update(running, momentum, [])).parts.append(
                moments
            )

    def export(self, layer: BatchNormBase) -> dict[Any, Any]:
        return {key: update[1:] for key, update in self._updates[layer].items()}

    def absorb(self, layer: BatchNormBase, exported: dict[Any, Any]) -> None:
        """Adds another rank's updates of a layer, if this one holds it too."""
        mean, var = layer.running_mean, layer.running_var
        if exported and mean is not None and var is not None and has_values(mean):
            self._updates[layer] |= {k: _Update((mean, var), *own) for k, own in exported.items()}

    def finish(self) -> None:
        """Updates all the layers together, so that a deep model costs no more kernel launches."""
        alike: dict[Any, list[_Update]] = defaultdict(list)
        earlier: Counter[Tensor] = Counter()  # the updates of each running mean
        counters, batches = [], []
        for layer, own in self._updates.items():
            updates, counter = sorted(own.items()), layer.num_batches_tracked
            turns = list(dict.fromkeys(turn for (turn, _), _ in updates))
            if counter is not None and turns:
                counters.append(
                    counter.copy_(self._counted[layer]) if layer in self._counted else counter
                )
                batches.append(len(turns))
            for (turn, _), update in updates:
                momentum, mean = update.momentum, update.running[0]
                if layer.momentum is None and counter is not None:  # a plain average
                    momentum = 1 / (counter + turns.index(turn) + 1).double()
                kind = len(update.parts), update.parts[0].is_unbiased, mean.dtype
                alike[earlier[mean], momentum, kind].append(update)
                earlier[mean] += 1
        for (_, momentum, _), group in sorted(alike.items(), key=lambda item: item[0][0]):
            moments = Moments.side_by_side([update.parts for update in group])
            moments.update([update.running for update in group], momentum)
        if counters:
            foreach_add_(counters, batches)
        self._updates.clear()
        self._counted.clear()
