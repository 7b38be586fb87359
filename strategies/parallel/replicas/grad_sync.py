"""Keeps the copies of a parameter equal: across replicas, and across stages with tied weights.

Replicas start on a bucket of gradients as soon as the backward pass has left its layers. A bucket
takes the gradients away, so whatever arrives later all the same is found, and summed afterwards.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.strategies.lightning.distributed import broadcast_all
from shoal.strategies.parallel.herring.hook import Herring
from shoal.strategies.parallel.mesh import ProcessMesh
from shoal.strategies.parallel.replicas.sparse_grads import sum_sparse

_BUCKET_BYTES = 32 << 20

Bucket = list[nn.Parameter]


def _buckets(parameters: Iterable[nn.Parameter]) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    for p in parameters:
        if bucket and (size + p.nbytes > _BUCKET_BYTES or p.dtype != bucket[0].dtype):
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


@dataclass
class _SharedParameters:
    """Parameters that every rank of `group` has a copy of. `first` is its lowest global rank."""

    group: Any
    first: int
    parameters: list[nn.Parameter]  # those of the last layers first
    herring: Herring | None
    on_one_position: bool
    waiting: deque[Bucket] = field(default_factory=deque)
    started: list[tuple[Any, Bucket, list[Tensor]]] = field(default_factory=list)

    def start(self, bucket: Bucket) -> None:
        flat, views = _take_gradients(bucket)
        if self.herring is None:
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

    `shared` lists those parameters, keyed by the pipeline positions that hold them. `first_layer`
    has the first layer that uses each, which is the last that the backward pass reaches. Those that
    are `sparse` are kept out of the buckets.
    """

    def __init__(
        self,
        shared: Mapping[tuple[int, ...], list[nn.Parameter]],
        first_layer: Mapping[nn.Parameter, int],
        sparse: Iterable[nn.Parameter],
        mesh: ProcessMesh,
        herring: Herring | None,
    ) -> None:
        self.first_layer = first_layer
        self._host, self._sparse = mesh.host, set(sparse)
        self._everyones = [p for parameters in shared.values() for p in parameters]
        self._shared: list[_SharedParameters] = []
        self._taken: set[nn.Parameter] | None = None  # those that had a gradient, in this step
        for positions, parameters in sorted(shared.items(), key=lambda item: len(item[0])):
            group = mesh.across_replicas(positions)
            if mesh.position in positions:
                own = herring.on(group) if herring and mesh.replicas > 1 else None
                if own is not None:
                    own.connect()
                ordered = sorted(parameters, key=first_layer.__getitem__)[::-1]
                self._shared.append(
                    _SharedParameters(group, positions[0], ordered, own, len(positions) == 1)
                )

    def broadcast_parameters(self) -> None:
        """Copies each parameter from its first rank, as the ranks may have different seeds."""
        for copies in self._shared:
            broadcast_all(copies.parameters, copies.first, copies.group)

    def _start_buckets(self, copies: _SharedParameters, layer: int) -> None:
        """Every rank starts the same buckets in the same order, each when it gets to them."""
        if self._taken is None:
            self._taken = set()
            for each in self._shared:
                dense = (p for p in each.parameters if p.requires_grad and p not in self._sparse)
                each.waiting = deque(_buckets(dense))
        kept = 1 if layer else 0  # Herring may wait for its last bucket, and hold up a send
        while len(copies.waiting) > kept and self.first_layer[copies.waiting[0][-1]] >= layer:
            self._taken.update(filter(_has_dense_grad, bucket := copies.waiting.popleft()))
            copies.start(bucket)

    @torch.no_grad()
    def start_from(self, layer: int) -> None:
        """Starts on the gradients of that layer and the later ones. Call `sum_gradients` next."""
        if self._shared and self._shared[0].on_one_position:
            self._start_buckets(self._shared[0], layer)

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
        for copies in self._shared:
            self._start_buckets(copies, 0)
        counts, self._taken = self._count_gradients(), None
        for copies in self._shared:
            sums = [(p, summed) for p, summed in copies.finish() if counts[p][0]]
            for p in (p for p in copies.parameters if counts[p][2]):
                sum_sparse(p, copies.group)
            late = (p for p in copies.parameters if counts[p][1] and not counts[p][2])
            for bucket in _buckets(late):
                copies.start(bucket)
            for p, summed in [*copies.finish(), *sums]:
                p.grad = summed if p.grad is None else summed.add_(p.grad)
