"""Keeps alike the copies of a parameter: in replicas, and in stages that tie their weights."""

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

_BUCKET_BYTES = 32 << 20
_BUCKETS_IN_FLIGHT = 2


@dataclass
class _Holders:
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


def _land(work: Any, flat: Tensor, bucket: list[Tensor]) -> None:
    work.wait()
    if flat is not bucket[0]:
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _sum(tensors: Sequence[Tensor], holders: _Holders) -> None:
    flying: deque[tuple[Any, Tensor, list[Tensor]]] = deque()
    for bucket in _buckets(tensors):
        is_flat = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if is_flat else torch.cat([tensor.reshape(-1) for tensor in bucket])
        if holders.herring is None:
            work = dist.all_reduce(flat, group=holders.group, async_op=True)
        else:
            work = holders.herring.all_reduce(flat)
        flying.append((work, flat, bucket))
        if len(flying) == _BUCKETS_IN_FLIGHT:
            _land(*flying.popleft())
    while flying:
        _land(*flying.popleft())


class GradSync:
    """`shared` holds the parameters by the positions in the pipeline that have them."""

    def __init__(
        self,
        shared: Mapping[tuple[int, ...], list[nn.Parameter]],
        mesh: ProcessMesh,
        herring: Herring | None,
    ) -> None:
        self._device = mesh.device
        self._shared = []
        for places, parameters in shared.items():
            group = mesh.across_replicas(places)
            if mesh.position in places:
                own = herring.on(group) if herring and mesh.replicas > 1 else None
                self._shared.append(_Holders(group, places[0], parameters, own))

    def align(self) -> None:
        """Ranks that built the model from different seeds must still start from one model."""
        for holders in self._shared:
            broadcast_all(holders.parameters, holders.first, holders.group)

    @torch.no_grad()
    def sum_gradients(self) -> None:
        for holders in self._shared:
            trainable = [p for p in holders.parameters if p.requires_grad]
            if not trainable:
                continue
            # A parameter that no rank used keeps no gradient, as it would in one process.
            used = torch.tensor([p.grad is not None for p in trainable], dtype=torch.int32)
            used = used.to(self._device)
            dist.all_reduce(used, group=holders.group)
            grads = []
            for p, users in zip(trainable, used.tolist(), strict=True):
                if users:
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                    grads.append(p.grad)
            _sum(grads, holders)
