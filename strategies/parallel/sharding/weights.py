"""Fully sharded data parallelism: a rank has a block's whole weights only while it needs them.

`fully_shard` does the collectives. It would time them by the gradients of a block's own inputs and
outputs, which a rank lacks if its samples have skipped a branch. Here it gets an empty tensor, the
token, that goes through every window in which weights are gathered:

    forward     token -> gather 0 -> block 0 -> free 0 -> gather 1 -> block 1 -> ...
    backward    token <- reduce 0 <- block 0 <- gather 0 <- reduce 1 <- block 1 <- ...

On one thread, autograd runs its nodes in the exact reverse of the order in which they were made. So
every rank makes the same collectives in the same order, each just round the nodes that need it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh

from shoal.strategies.attributes import replaced_class_attribute
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.partition import Weight, check_places
from shoal.strategies.parallel.sharding.units import Root, Unit
from shoal.strategies.parallel.sharding.window import Window
from shoal.strategies.spans import Recorder

# The block, or the module outside the blocks, whose weights are gathered together.
Bucket = nn.Module | None
RESIDENT: Bucket = None  # tied weights and small vectors: they stay for a whole micro-batch
SMALL_VECTOR = 1 << 16  # values


class ShardedWeights:
    """Every rank must run the same windows, within `forward`, and all that within `in_pass`."""

    def __init__(
        self,
        weights: Sequence[Weight],
        blocks: Blocks,
        mesh: DeviceMesh,
        host_group: Any,
        recorder: Recorder,
    ) -> None:
        self.weights, self.by_shard = weights, {id(weight.shard): weight for weight in weights}
        self._mesh, self._host_group, self._recorder = mesh, host_group, recorder
        blocks_of = defaultdict(set)
        for block, parts in blocks.parts.items():
            for part in parts:
                blocks_of[part].add(block)
        self.bucket_of: dict[Weight, Bucket] = {}
        for weight in weights:
            owner, *others = {b for part, _ in weight.places for b in blocks_of[part] or [part]}
            is_small = len(weight.shape) < 2 and weight.shard.numel() <= SMALL_VECTOR
            self.bucket_of[weight] = RESIDENT if others or is_small else owner
        self._dtypes: dict[Weight, torch.dtype] = {}  # in which they are gathered
        self._root: Any = None
        self._windows: list[Window] = []  # whose backward pass has run
        self._changed: set[Weight] = set()

    def note_use(self, weight: Weight, dtype: torch.dtype | None) -> None:
        """A matrix is gathered in 16 bits for as long as all its uses cast it to that `dtype`."""
        own = weight.shard.dtype
        dtype = dtype if dtype and own == torch.float32 and len(weight.shape) > 1 else own
        before = self._dtypes.get(weight)
        self._dtypes[weight] = dtype if before in (None, dtype) else own
        if self._dtypes[weight] != (before or own):
            self._root = None

    def _make_units(self) -> None:
        members = defaultdict(list)
        for weight, bucket in self.bucket_of.items():
            own = weight.shard.dtype
            members[bucket, own, self._dtypes.get(weight, own)].append(weight)
        self._units: dict[Bucket, list[Unit]] = defaultdict(list)
        for (bucket, _, dtype), weights in members.items():
            self._units[bucket].append(Unit(weights, dtype, self._mesh))
        root = Root(unit for units in self._units.values() for unit in units)
        self._root = fully_shard(root, mesh=self._mesh)

    @contextmanager
    def whole(self, block: nn.Module) -> Iterator[None]:
        """Gives a block copies of its whole weights, for a trial."""
        own = [self.by_shard[id(p)] for p in block.parameters() if id(p) in self.by_shard]
        try:
            for weight in own:
                values = dtensors.local(weight.shard).new_empty_strided(
                    weight.shape, weight.strides
                )
                values.copy_(dtensors.whole(weight.shard, only="shard"))
                weight.put(weight.as_used(nn.Parameter(values, weight.shard.requires_grad)))
            with replaced_class_attribute(dtensors.Sharded, "in_pass", True):
                yield
        finally:
            for weight in own:
                weight.put(weight.shard)

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        """Afterwards no weight is gathered, and the shards have the summed gradients."""
        check_places(self.weights)
        with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
            if self._root is None:
                self._make_units()
            for unit in self._root:
                unit.follow_shards()
            try:
                with replaced_class_attribute(dtensors.Sharded, "in_pass", True):
                    yield
                for unit in self._root:
                    unit.reshard()
                self._finish()
            except BaseException:
                self._root = None  # it may be in the middle of a gather
                for weight in self.weights:
                    weight.put(weight.shard)
                raise
            finally:
                self._windows, self._changed = [], set()

    def _finish(self) -> None:
        """A weight that no rank has used keeps no gradient, as in one process."""
        used = {weight for window in self._windows for weight in window.used}
        own = [[weight in used, weight in self._changed] for weight in self.weights]
        flags = torch.tensor(own, dtype=torch.uint8, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._host_group)
        found = dict(zip(self.weights, flags.tolist(), strict=True))
        for unit in {unit for window in self._windows for unit in window.units}:
            for index, weight in enumerate(unit.weights):
                if (grad := unit.take_gradient(index)) is not None and found[weight][0]:
                    weight.shard.grad = grad
        for weight in (weight for weight in self.weights if found[weight][1]):
            raise ShoalError(
                f"The forward pass changes {weight.name}, of which a rank has only a short-lived "
                "copy.\nTry strategy.shard=optimizer."
            )

    def forward(self, work: Callable[[], None], is_dummy: bool, is_last: bool) -> Tensor:
        """Wraps a micro-batch's forward pass. Its backward pass must include the returned token.

        A dummy's gradients do not count. Groups of shards sum theirs only in the last micro-batch.
        """
        self._token = torch.zeros(0, device=self._mesh.device_type, requires_grad=True)
        self._new_window = partial(Window, self._recorder, is_dummy, is_last)
        self._ahead: list[Unit] = []
        self._root(work)
        return self._token

    @contextmanager
    def gathered(
        self, buckets: Sequence[Bucket], has_grad: bool, only_looks_up: bool, stays: bool
    ) -> Iterator[dict[Weight, nn.Parameter]]:
        """A window, in which the modules have these buckets' whole weights. Yields them.

        The backward pass of one that `only_looks_up` rows needs no weights. One that `stays`
        keeps its memory, since its backward pass comes next.
        """
        window = self._new_window([unit for bucket in buckets for unit in self._units[bucket]])
        if has_grad:
            self._token = window.open_with_grad(self._token, lambda w: self._windows.append(w))
        else:
            window.open()
        yield window.wholes
        self._changed.update(window.changed())
        if has_grad:
            ahead, self._ahead = self._ahead, self._ahead if only_looks_up else window.units
            self._token = window.again_in_backward(self._token, ahead, not only_looks_up)
        window.close(frees=not stays)
