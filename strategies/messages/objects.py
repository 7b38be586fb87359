"""Sends Python objects between ranks, which are named by their global ranks.

torch's functions for that unpickle what they receive. These use `codec`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.messages import codec


def _device_for(group: Any) -> str:
    return "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"


def as_tensor(data: bytes, size: int = 0) -> Tensor:
    """The bytes on the host, padded with zeros up to `size`."""
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)


def _value_in(message: Tensor) -> Any:
    return codec.loads(message.cpu().numpy())


def _move_object(value: Any, group: Any, move: Callable[[Tensor], Any], has_it: bool) -> Any:
    """Moves a value's size and then its bytes with `move`, from the rank that `has_it`."""
    device, data = _device_for(group), codec.dumps(value) if has_it else b""
    move(size := torch.tensor([len(data)], device=device))
    if has_it:
        move(as_tensor(data).to(device))
        return value
    move(message := torch.empty(int(size), dtype=torch.uint8, device=device))
    return _value_in(message)


def send_object(value: Any, peer: int, group: Any) -> None:
    _move_object(value, group, lambda tensor: dist.send(tensor, peer, group), has_it=True)


def receive_object(peer: int, group: Any) -> Any:
    return _move_object(None, group, lambda tensor: dist.recv(tensor, peer, group), has_it=False)


def broadcast_object(value: Any, source: int, group: Any) -> Any:
    has_it = dist.get_rank() == source
    return _move_object(value, group, lambda tensor: dist.broadcast(tensor, source, group), has_it)


def gather_object(value: Any, group: Any) -> list[Any]:
    """Each rank's value on the group's first rank, and an empty list on the others."""
    if group is None:
        return [value]
    first, *others = dist.get_process_group_ranks(group)
    if dist.get_rank() != first:
        send_object(value, first, group)
        return []
    return [value, *(receive_object(rank, group) for rank in others)]


def all_gather_object(value: Any, group: Any) -> list[Any]:
    """Each rank's value; or without a group, this process's."""
    if group is None:
        return [value]
    device, data, ranks = _device_for(group), codec.dumps(value), dist.get_world_size(group)
    sizes = torch.empty(ranks, 1, dtype=torch.int64, device=device)
    dist.all_gather(list(sizes), torch.tensor([len(data)], device=device), group)
    messages = torch.empty(ranks, int(sizes.max()), dtype=torch.uint8, device=device)
    dist.all_gather(list(messages), as_tensor(data, messages.shape[1]).to(device), group)
    return list(map(_value_in, messages))


def start_gathering(numbers: Sequence[float], group: Any) -> Callable[[], list[list[float]]]:
    """Returns a function that waits for each rank's numbers, over a gloo group.

    All-to-all is gloo's only collective that takes a single hop.
    """
    if group is None:
        return lambda: [list(numbers)]
    own = torch.tensor([numbers] * group.size(), dtype=torch.float64, device="cpu")
    work: Any = dist.all_to_all_single(rows := torch.empty_like(own), own, None, None, group, True)
    return lambda: work.wait() and rows.tolist()


@torch.no_grad()
def broadcast_all(tensors: Iterable[Tensor], source: int, group: Any = None) -> None:
    """Sends them as bytes, since neither gloo nor NCCL takes every type."""
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        values = tensor.contiguous()
        flat = values.as_strided((values.numel(),), (1,))
        dist.broadcast(flat.view(torch.uint8), source, group)
        if values is not tensor:
            tensor.copy_(values)
