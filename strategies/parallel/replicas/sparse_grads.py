"""Sums sparse gradients over ranks, which NCCL's all-reduce cannot do."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn


@torch.no_grad()
def sparse_tables(module: nn.Module) -> list[nn.Parameter]:
    """The weights of the embeddings that say that their gradients are sparse."""
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return list(dict.fromkeys(cast(nn.Parameter, t.weight) for t in tables if t.sparse))


def sum_sparse(parameter: Tensor, group: Any = None) -> None:
    """Gathers every rank's rows of the gradient. It stays None if no rank has any.

    If a rank's is dense, as that of a weight which is tied to a linear layer is, so is the sum.
    """
    grad = parameter.grad
    is_dense = grad is not None and not grad.is_sparse
    rows, values = parameter.new_empty(0, dtype=torch.long), parameter[:0]
    if grad is not None and grad.is_sparse:
        rows, values = (grad := grad.coalesce()).indices()[0], grad.values()
    counts = rows.new_zeros(dist.get_world_size(group) + 1)
    counts[dist.get_rank(group)], counts[-1] = len(rows), is_dense
    dist.all_reduce(counts, group=group)
    *lengths, any_is_dense = counts.tolist()
    if any_is_dense:
        parameter.grad = torch.zeros_like(parameter) if grad is None else grad.to_dense()
        dist.all_reduce(parameter.grad, group=group)
    if any_is_dense or not (most := max(lengths)):
        return
    gathered = []
    for own in (rows, values):
        padded = torch.cat([own, own.new_zeros(most - len(own), *own.shape[1:])])
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group)
        gathered.append(torch.cat([part[:n] for part, n in zip(parts, lengths, strict=True)]))
    summed = torch.sparse_coo_tensor(
        gathered[0][None], gathered[1], parameter.shape, check_invariants=False
    )
    parameter.grad = summed.coalesce()
