"""Keeps the copies of a parameter equal: across replicas, and across stages with tied weights."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.strategies.distributed import broadcast_all
from shoal.strategies.herring.hook import Herring
from shoal.strategies.model.absent import Absent
from shoal.strategies.pipeline.mesh import ProcessMesh
from shoal.strategies.sparse_grads import sum_sparse

_BUCKET_BYTES = 32 << 20
_MAX_PENDING_BUCKETS = 2


@dataclass
class _SharedParameters:
    """Parameters that every rank of `group` has a copy of. `first` is its lowest global rank."""

    group: Any
    first: int
    parameters: list[nn.Parameter]
    herring: Herring | None


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.nbytes > _BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


def _wait_and_unflatten(work: Any, flat: Tensor, bucket: list[Tensor]) -> None:
    work.wait()
    if flat is not bucket[0]:
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _all_reduce(tensors: Sequence[Tensor], copies: _SharedParameters) -> None:
    pending: deque[tuple[Any, Tensor, list[Tensor]]] = deque()
    for bucket in _buckets(tensors):
        is_flat = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if is_flat else torch.cat([tensor.reshape(-1) for tensor in bucket])
        if copies.herring is None:
            work = dist.all_reduce(flat, group=copies.group, async_op=True)
        else:
            work = copies.herring.all_reduce(flat)
        pending.append((work, flat, bucket))
        if len(pending) == _MAX_PENDING_BUCKETS:
            _wait_and_unflatten(*pending.popleft())
    while pending:
        _wait_and_unflatten(*pending.popleft())


class GradSync:
    """All-reduces the gradients of parameters that have copies on several ranks.

    `shared` lists those parameters, keyed by the pipeline positions that hold them.
    """

    def __init__(
        self,
        shared: Mapping[tuple[int, ...], list[nn.Parameter]],
        mesh: ProcessMesh,
        herring: Herring | None,
    ) -> None:
        self._host = mesh.host
        self._everyones = [p for parameters in shared.values() for p in parameters]
        self._shared = []
        for positions, parameters in shared.items():
            group = mesh.across_replicas(positions)
            if mesh.position in positions:
                own = herring.on(group) if herring and mesh.replicas > 1 else None
                self._shared.append(_SharedParameters(group, positions[0], parameters, own))

    def broadcast_parameters(self) -> None:
        """Copies each parameter from its first rank, as the ranks may have different seeds."""
        for copies in self._shared:
            broadcast_all(copies.parameters, copies.first, copies.group)

    def _count_gradients(self) -> dict[nn.Parameter, list[int]]:
        """On how many ranks each parameter has a gradient, and on how many a sparse one.

        It goes over the host's group, so that no rank waits for its device.
        """
        grads = (None if isinstance(p, Absent) else p.grad for p in self._everyones)
        kinds = [[grad is not None, grad is not None and grad.is_sparse] for grad in grads]
        counts = torch.tensor(kinds, dtype=torch.int32, device="cpu")
        dist.all_reduce(counts, group=self._host)
        return dict(zip(self._everyones, counts.tolist(), strict=True))

    @torch.no_grad()
    def sum_gradients(self) -> None:
        """Every rank of the job must call it."""
        counts = self._count_gradients()
        for copies in self._shared:
            grads = []
            for p in copies.parameters:
                users, sparse = counts[p]
                if sparse:
                    sum_sparse(p, copies.group)
                elif users:  # one that no rank used keeps no gradient, as in one process
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                    grads.append(p.grad)
            _all_reduce(grads, copies)
