"""Converts between whole tensors and torch's `DTensor`, of which each rank has some rows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from shoal.strategies import compat

_MESH = ("shoal_replicas",)
_READERS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__format__")


def scatter(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """Shards rank 0's tensor. Each rank must pass one of that shape. A scalar stays whole."""
    return distribute_tensor(tensor.contiguous(), mesh, [Shard(0) if tensor.dim() else Replicate()])


def local(value: Any) -> Any:
    """This rank's rows of a sharded tensor, and not a copy. Anything else stays as it is."""
    return compat.private(value, "_local_tensor") if isinstance(value, DTensor) else value


def whole(value: Any) -> Any:
    """Gathers a sharded tensor, for which every rank must call it. Anything else stays as it is."""
    return value.full_tensor() if isinstance(value, DTensor) else value


def make_mesh(device: torch.device) -> DeviceMesh:
    """The mesh of all the ranks. What Python reads of a tensor on it is the whole tensor's.

    torch's own `item` of a sum or a norm gives each rank that of its rows, without a word.
    """
    for name in _READERS:
        if name not in vars(DTensor):
            setattr(DTensor, name, _reading_whole(name))
    return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=_MESH)  # type: ignore[arg-type]


def _reading_whole(name: str) -> Callable[..., Any]:
    def read(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.device_mesh.mesh_dim_names != _MESH:
            return getattr(Tensor, name)(tensor, *args, **kwargs)
        with compat.with_python_dispatch():
            return getattr(tensor.full_tensor(), name)(*args, **kwargs)

    return read


def with_rows(like: DTensor, rows: Tensor) -> DTensor:
    """A tensor that is sharded as `like`, of which this rank has `rows`."""
    layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(rows, like.device_mesh, like.placements, **layout)


def shard_like(like: Any, value: Any) -> Any:
    """Keeps only this rank's rows of a whole tensor, if `like` is a sharded one of its shape."""
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if not (isinstance(like, DTensor) and is_whole and value.shape == like.shape):
        return value
    if value.dim():
        mesh = like.device_mesh
        start = mesh.get_local_rank() * -(-len(value) // mesh.size())
        value = value[start : start + len(local(like))]
    rows = value.detach().to(like.device, copy=True, memory_format=torch.contiguous_format)
    return with_rows(like, rows)


def shard_weights_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook with which a sharded module's `load_state_dict` takes whole tensors."""
    for key, parameter in module.named_parameters(prefix.removesuffix("."), False, False):
        if key in state:
            state[key] = shard_like(parameter, state[key])


def shard_state(parameter: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """Shards an optimizer's state of one parameter as that is sharded."""
    return {k: value if k == "step" else shard_like(parameter, value) for k, value in state.items()}


def shard_state_on_load(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A hook with which the optimizer of sharded weights takes a whole state."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    state = {index: shard_state(parameters[index], own) for index, own in saved["state"].items()}
    return {**saved, "state": state}
