"""Keeps the copies of a parameter equal: across replicas, and across stages with tied weights.

Replicas start on a bucket of gradients as soon as the backward pass has left its layers. A bucket
takes the gradients away, so whatever arrives later all the same is found, and summed afterwards.

This is not torch's DDP, which holds the gradients twice with micro-batches, and expects one
backward pass for each forward pass of one module.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.strategies.messages.objects import broadcast_all
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.inventory import take_gradients
from shoal.strategies.parallel.herring.hook import Herring
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.replicas.sparse_grads import sparse_tables, sum_sparse
from shoal.strategies.parallel.tensor.weights import SplitWeights

# A rank holds a bucket twice while it fills it, so a small model gets small ones.
_BUCKETS, _SMALLEST_BUCKET, _LARGEST_BUCKET = 32, 1 << 20, 32 << 20

Bucket = list[nn.Parameter]


def bucket_bytes_for(gradient_bytes: float) -> float:
    return min(_LARGEST_BUCKET, max(_SMALLEST_BUCKET, gradient_bytes / _BUCKETS))


def _buckets(parameters: Iterable[nn.Parameter], limit: float) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    for p in parameters:
        if bucket and (size + p.nbytes > limit or p.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(p)
        size += p.nbytes
    if bucket:
        yield bucket


def _has_dense_grad(parameter: Tensor) -> bool:
    return parameter.grad is not None and not parameter.grad.is_sparse


def _take_gradients(bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
    """Moves the dense gradients into one flat tensor. Returns it, and its views for each."""
    first = bucket[0]
    strides = [torch.empty_like(p, device="meta").stride() for p in bucket]
    grad = first.grad if len(bucket) == 1 and _has_dense_grad(first) else None
    if grad is not None and grad.stride() == strides[0]:
        first.grad = None
        return grad.as_strided([grad.numel()], [1]), [grad]
    flat = first.new_empty(sum(sizes := [p.numel() for p in bucket]))
    views = []
    for p, part, stride in zip(bucket, flat.split(sizes), strides, strict=True):
        views.append(view := part.as_strided(p.shape, stride))
        if p.grad is not None and _has_dense_grad(p):
            view.copy_(p.grad)
            p.grad = None
        else:
            view.zero_()
    return flat, views


class _Hooked:
    """Has the methods of torch's `GradBucket`, and gives itself to a hook that averages it."""

    def __init__(
        self, hook: Any, flat: Tensor, views: Any, bucket: Bucket, index: int, is_last: bool
    ) -> None:
        self._flat = self._buffer = flat
        self.gradients, self.parameters = lambda: views, lambda: bucket
        self.index, self.is_last = lambda: index, lambda: is_last
        self._future = hook(self)

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def wait(self) -> None:
        mean = self._future.wait()
        self._flat.copy_(mean[0] if isinstance(mean, list) else mean).mul_(dist.get_world_size())


@dataclass
class _SharedParameters:
    """Parameters that every rank of `group` has a copy of. `first` is its lowest global rank."""

    group: Any
    first: int
    parameters: list[nn.Parameter]  # those of the last layers first
    herring: Herring | None
    hook: Callable[[Any], Any] | None
    on_one_position: bool
    limit: float = _LARGEST_BUCKET
    waiting: deque[Bucket] = field(default_factory=deque)
    started: list[tuple[Any, Bucket, list[Tensor]]] = field(default_factory=list)

    def start(self, bucket: Bucket) -> None:
        flat, views = _take_gradients(bucket)
        if self.hook is not None:
            work: Any = _Hooked(self.hook, flat, views, bucket, len(self.started), not self.waiting)
        elif self.herring is None:
            work = dist.all_reduce(flat, group=self.group, async_op=True)
        else:
            work = self.herring.all_reduce(flat, last=not self.waiting)
        self.started.append((work, bucket, views))

    def finish(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        started, self.started = self.started, []
        for work, bucket, views in started:
            work.wait()
            yield from zip(bucket, views, strict=True)


class GradSync:
    """All-reduces the gradients of parameters that have copies on several ranks.

    `shared` lists those parameters, keyed by the pipeline positions that hold them. `hook` is
    a communication hook, as torch's DDP takes it. Sparse gradients are kept out of the buckets.
    A weight that is `split` has its copies only at one index of the tensor axis.
    """

    def __init__(
        self,
        shared: Mapping[tuple[int, ...], list[nn.Parameter]],
        blocks: Blocks,
        mesh: Mesh,
        herring: Herring | None,
        hook: Callable[[Any], Any] | None = None,
        bucket_bytes: float | None = None,
        split: SplitWeights | None = None,
    ) -> None:
        self._split, self._parts, self._rank = split, split.parts if split else {}, mesh.rank
        # The first block that has each parameter, which is the last that a backward pass reaches.
        owners = reversed(list(enumerate(blocks.modules)))
        firsts = {self._own(p): i for i, block in owners for p in block.parameters()}
        self.first_block = defaultdict(int, firsts)
        self._host, self._sparse = mesh.host, set(sparse_tables(blocks.model))
        self._limit = bucket_bytes or (herring and _LARGEST_BUCKET)  # it cuts slices of its own
        self._everyones = [self._own(p) for parameters in shared.values() for p in parameters]
        self._shared: list[_SharedParameters] = []
        self._taken: set[nn.Parameter] | None = None  # those that had a gradient, in this step
        for positions, parameters in sorted(shared.items(), key=lambda item: len(item[0])):
            ordered = self._in_order(map(self._own, parameters))
            parts = {self._parts.get(id(p)) for p in parameters}
            indices = range(mesh.size("tensor"))
            for own in [*([i] for i in indices if split), indices]:
                ranks = mesh.ranks_where(stage=positions, tensor=own)
                group = mesh.group_of(ranks) if ranks[1:] or not split else None
                if mesh.rank in ranks and group is not None:
                    copies = [p for p in ordered if (p in parts) == (own is not indices)]
                    across = herring if mesh.size("replica") > 1 else None
                    across = across and (
                        across.on(group) if len(ranks) < mesh.world_size else across
                    )
                    if across is not None:
                        across.connect()
                    self._shared.append(
                        _SharedParameters(
                            group, ranks[0], copies, across, hook, len(positions) == 1
                        )
                    )

    def _own(self, parameter: nn.Parameter) -> nn.Parameter:
        return self._parts.get(id(parameter), parameter)

    def _in_order(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return sorted(parameters, key=self.first_block.__getitem__)[::-1]

    def follow(self, parameters: list[nn.Parameter]) -> None:
        """For whole replicas: takes on parameters that a hook has added or replaced."""
        if not self._split and list(map(id, parameters)) != list(map(id, self._everyones)):
            self._everyones = parameters
            self._shared[0].parameters = self._in_order(parameters)

    def broadcast_parameters(self) -> None:
        """Copies each parameter from its first rank, as the ranks may have different seeds."""
        for copies in self._shared:
            broadcast_all(copies.parameters, copies.first, copies.group)

    def keep_one_copy(self) -> None:
        """Leaves summed gradients only to their first ranks, so that they can be summed again."""
        with self._split.lent() if self._split else nullcontext():
            for copies in (each for each in self._shared if each.first != self._rank):
                take_gradients(copies.parameters)

    def _start_buckets(self, copies: _SharedParameters, block: int) -> None:
        """Every rank starts the same buckets in the same order, each when it gets to them."""
        if self._taken is None:
            self._taken = set()
            for each in self._shared:
                dense = [p for p in each.parameters if p.requires_grad and p not in self._sparse]
                each.limit = self._limit or bucket_bytes_for(sum(p.nbytes for p in dense))
                each.waiting = deque(_buckets(dense, each.limit))
        kept = 1 if block else 0  # Herring may wait for its last bucket, and hold up a send
        while len(copies.waiting) > kept and self.first_block[copies.waiting[0][-1]] >= block:
            self._taken.update(filter(_has_dense_grad, bucket := copies.waiting.popleft()))
            copies.start(bucket)

    @torch.no_grad()
    def start_from(self, block: int) -> None:
        """Starts on the gradients of that block and the later ones. Call `sum_gradients` next."""
        if self._shared and self._shared[0].on_one_position:
            self._start_buckets(self._shared[0], block)

    def _count_gradients(self) -> dict[nn.Parameter, list[int]]:
        """On how many ranks a bucket has taken each gradient, one is left, and that is sparse.

        It goes over the host's group, so that no rank waits for its device.
        """
        held = {p for copies in self._shared for p in copies.parameters}
        grads = [(p in (self._taken or ()), p.grad if p in held else None) for p in self._everyones]
        kinds = [[taken, g is not None, g is not None and g.is_sparse] for taken, g in grads]
        counts = torch.tensor(kinds, dtype=torch.int32, device="cpu")
        dist.all_reduce(counts, group=self._host)
        return dict(zip(self._everyones, counts.tolist(), strict=True))

    @torch.no_grad()
    def sum_gradients(self) -> None:
        """Every rank of the job must call it. A parameter that no rank used keeps no gradient."""
        with self._split.lent() if self._split else nullcontext():
            self._sum_gradients()

    def _sum_gradients(self) -> None:
        for copies in self._shared:
            self._start_buckets(copies, 0)
        counts, self._taken = self._count_gradients(), None
        for copies in self._shared:
            sums = [(p, summed) for p, summed in copies.finish() if counts[p][0]]
            for p in (p for p in copies.parameters if counts[p][2]):
                sum_sparse(p, copies.group)
            late = (p for p in copies.parameters if counts[p][1] and not counts[p][2])
            for bucket in _buckets(late, copies.limit):
                copies.start(bucket)
            for p, summed in [*copies.finish(), *sums]:
                p.grad = summed if p.grad is None else summed.add_(p.grad)
