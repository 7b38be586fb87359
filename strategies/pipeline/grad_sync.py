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
        self._device = mesh.device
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

    @torch.no_grad()
    def sum_gradients(self) -> None:
        for copies in self._shared:
            trainable = [p for p in copies.parameters if p.requires_grad]
            if not trainable:
                continue
            # A parameter that no rank used keeps no gradient, as it would in one process.
            kinds = [
                [p.grad is not None, bool(p.grad is not None and p.grad.is_sparse)]
                for p in trainable
            ]
            used = torch.tensor(kinds, dtype=torch.int32).to(self._device)
            dist.all_reduce(used, group=copies.group)
            grads = []
            for p, (users, sparse) in zip(trainable, used.tolist(), strict=True):
                if sparse:
                    sum_sparse(p, copies.group)
                elif users:
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                    grads.append(p.grad)
            _all_reduce(grads, copies)
