"""Fully sharded data parallelism: a rank has a block's whole weights only while it needs them.

    forward    gather 0   gather 1   gather 2
    backward                         reduce 2   gather 1, reduce 1   gather 0, reduce 0

Each all-gather is started one ahead, and each reduce-scatter is awaited one behind.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.parallel.sharding import dtensors, stand_ins
from shoal.strategies.parallel.sharding.buckets import Bucket, Weight
from shoal.strategies.parallel.sharding.order import Collective, CollectiveOrder
from shoal.strategies.parallel.sharding.partition import into_buckets, without_values
from shoal.strategies.spans import Recorder


@contextmanager
def _unobserved() -> Iterator[None]:
    with compat.no_torch_function(), torch.inference_mode(False), torch.no_grad():
        yield


class ShardedWeights:
    """Gathers and frees a module's weights, and reduces their gradients.

    Every rank must enter `step`, and within it `one_pass` for each micro-batch, even an empty one.
    """

    def __init__(
        self, weights: Sequence[Weight], blocks: Blocks, host_group: Any, recorder: Recorder
    ) -> None:
        self._index = {weight: index for index, weight in enumerate(weights)}
        self._buckets = into_buckets(weights, blocks)
        self._order = CollectiveOrder(self._buckets, host_group, recorder)
        self._bucket_of = {weight: bucket for bucket in self._buckets for weight in bucket.weights}
        self.weights, self._by_shard = weights, {id(weight.shard): weight for weight in weights}
        self._in_block: dict[nn.Module, list[Weight]] = {}
        self._empty = {weight: without_values(weight.whole) for weight in weights}
        self._running: list[Bucket] = []  # of the blocks that are being called
        self._gathered: dict[Bucket, list[tuple[int, Tensor]]] = {}  # versions, and values
        self._arrived: list[Weight] = []  # one bucket's, whose gradients wait to be reduced
        self._is_dummy = False
        self._flags = bytearray()  # for each weight, whether it has a gradient; then, has changed
        for weight in weights:
            stand_ins.make_on_demand(weight, self.gather)

    def whole_of(self, shard: Tensor) -> Tensor:
        return self._by_shard[id(shard)].whole

    @contextmanager
    def step(self) -> Iterator[None]:
        """Gives the modules their whole weights. Afterwards the shards have the summed gradients.

        A block that changes a weight is opened, so any change here is one that its trial missed.
        """
        self._flags = bytearray(2 * len(self._index))
        with ExitStack() as stack:
            stack.callback(self._end_step)
            dtensors.Sharded.in_pass = True
            with _unobserved():
                for weight in self._index:
                    self._put_whole_in_place(weight, stack)
            yield
        with _unobserved():
            for weight, index in self._index.items():
                (rows, weight.summed), grad = (weight.summed, None), weight.shard.grad
                if rows is not None and grad is not None:
                    dtensors.local(grad).add_(rows)
                elif rows is not None and self._flags[index]:  # or else no rank has used it
                    weight.shard.grad = dtensors.with_rows(weight.shard, rows)

    def _put_whole_in_place(self, weight: Weight, stack: ExitStack) -> None:
        if not all(getattr(part, key, None) is weight.shard for part, key in weight.places):
            raise ShoalError(
                f"{weight.name} has been replaced since it was sharded, which would have no effect."
                "\nTry strategy.shard=optimizer."
            )
        if weight.whole.requires_grad_(weight.shard.requires_grad).requires_grad:
            own = partial(self._on_gradient, weight)
            stack.enter_context(weight.whole.register_post_accumulate_grad_hook(own))
        for part, key in weight.places:
            setattr(part, key, weight.whole)

    def _end_step(self) -> None:
        dtensors.Sharded.in_pass = False
        for weight in self._index:
            for part, key in weight.places:
                if getattr(part, key, None) is weight.whole:
                    setattr(part, key, weight.shard)

    @contextmanager
    def one_pass(self, kind: Hashable, is_dummy: bool) -> Iterator[None]:
        """Wraps a forward pass and its backward pass. A dummy's gradients do not count."""
        self._is_dummy = is_dummy
        self._order.begin(kind, self._flags)
        with stand_ins.saving_no_weights(self.gather):
            yield
        with _unobserved():
            self._reduce_arrived()
            self._free(list(self._gathered))
            self._order.end()
        if (index := self._flags.find(1, len(self._index))) >= 0:
            raise ShoalError(
                f"The forward pass changes {list(self._index)[index - len(self._index)].name}, of "
                "which a rank has only a short-lived copy.\nTry strategy.shard=optimizer."
            )

    @contextmanager
    def holding(self, block: nn.Module, is_compiled: bool) -> Iterator[None]:
        """Keeps a block's weights gathered for its call, and as plain parameters where it can."""
        if block not in self._in_block:
            parts = set(block.modules())
            own = (w for w in self.weights if any(part in parts for part, _ in w.places))
            self._in_block[block] = list(own)
        weights, outer = self._in_block[block], self._running
        self.gather(weights)
        self._running = outer + [self._bucket_of[weight] for weight in weights]
        is_cast = bool(weights) and torch.is_autocast_enabled(weights[0].shard.device.type)
        plain = [] if is_cast and not is_compiled else [weight.whole for weight in weights]
        for parameter in plain:
            parameter.__class__ = nn.Parameter
        try:
            yield
        finally:
            self._running = outer
            for parameter in plain:
                parameter.__class__ = stand_ins.OnDemand

    def gather(self, weights: list[Weight]) -> None:
        """Gives the weights their values, in place of those that are no longer in use."""
        wanted = dict.fromkeys(self._bucket_of[weight] for weight in weights)
        if not (missing := [bucket for bucket in wanted if bucket not in self._gathered]):
            return
        kept = set(self._running).union(*(bucket.siblings for bucket in wanted))
        with _unobserved():
            self._free([bucket for bucket in self._gathered if bucket not in kept])
            for bucket in missing:
                gathered = self._order.run(Collective(bucket, gathers=True))
                self._gathered[bucket] = list(map(self._fill, bucket.weights, gathered))

    def _fill(self, weight: Weight, values: Tensor) -> tuple[int, Tensor]:
        stand_ins.mark_storage(values, weight)
        weight.whole.data = values
        return compat.version_counter(weight.whole), values

    def _free(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            for weight, state in zip(bucket.weights, self._gathered.pop(bucket), strict=True):
                self._flags[len(self._index) + self._index[weight]] |= _has_changed(weight, *state)
                weight.whole.data = self._empty[weight]

    def _on_gradient(self, weight: Weight, _: Tensor) -> None:
        """Reduces a bucket once it has all its gradients, or the backward pass has moved on."""
        bucket = self._bucket_of[weight]
        with _unobserved():
            if self._is_dummy:
                weight.whole.grad = None
            self._flags[self._index[weight]] |= weight.whole.grad is not None
            if self._arrived and self._bucket_of[self._arrived[0]] is not bucket:
                self._reduce_arrived()
            self._arrived.append(weight)
            if len(self._arrived) == len(bucket.trained()):
                self._reduce_arrived()

    def _reduce_arrived(self) -> None:
        if self._arrived:
            bucket, self._arrived = self._bucket_of[self._arrived[0]], []
            self._order.run(Collective(bucket, gathers=False))


def _has_changed(weight: Weight, version: int, values: Tensor) -> bool:
    if isinstance(weight.places[0][0], nn.RNNBase):  # `flatten_parameters` only moves them
        return False
    now = weight.whole
    return compat.version_counter(now) != version or not compat.is_unwritten(now, values)
