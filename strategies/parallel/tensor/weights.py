"""Lends a pass the weights of which this rank has a part, where nothing else shards them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from shoal.strategies.attributes import replaced_class_attribute
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.partition import Weight, check_places


class SplitWeights:
    """Between passes the modules have `DTensor`s, and those have the gradients.

    `parts` has an ordinary parameter over the memory of each, by the `DTensor`'s id. Within `lent`,
    the gradients are on those.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        self.parts = {id(w.shard): nn.Parameter(dtensors.local(w.shard), False) for w in weights}
        self._in_use: dict[int, Tensor] = {}

    def as_used(self, weight: Tensor) -> Tensor:
        """What a pass has in the place of a parameter."""
        return self._in_use.get(id(weight), weight)

    @contextmanager
    def lent(self) -> Iterator[None]:
        pairs = [(weight.shard, self.parts[id(weight.shard)]) for weight in self.weights]
        for shard, part in pairs:  # a hook may have given the shard other memory
            part.data = dtensors.local(shard)
            part.requires_grad_(shard.requires_grad)
            part.grad, shard.grad = dtensors.local(shard.grad), None
        try:
            yield
        finally:
            for shard, part in pairs:
                if part.grad is not None:
                    shard.grad, part.grad = dtensors.with_rows(shard, part.grad.to_dense()), None

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        """The modules have split tensors."""
        check_places(self.weights)
        with self.lent(), replaced_class_attribute(dtensors.Sharded, "in_pass", True):
            self._in_use = {id(w.shard): w.as_used(self.parts[id(w.shard)]) for w in self.weights}
            try:
                for weight in self.weights:
                    weight.put(self._in_use[id(weight.shard)])
                yield
            finally:
                self._in_use = {}
                for weight in self.weights:
                    weight.put(weight.shard)
