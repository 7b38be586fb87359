"""Picks one of the ranks that have the same values of a weight, so that a norm counts them once."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from shoal.strategies.parallel.mesh import Mesh


def is_first_copy(weight: Tensor, mesh: Mesh, sharing_replicas: int | None = None) -> bool:
    """Among the ranks of one stage. Each `sharing_replicas` share out one copy of a sharded one."""
    is_split = isinstance(weight, DTensor) and weight.dim()
    names = (weight.device_mesh.mesh_dim_names or ()) if is_split else ()  # type: ignore[attr-defined]
    if "tensor" not in names and mesh.index("tensor"):
        return False
    if "shard" not in names:
        return mesh.is_first("replica", "context")
    return mesh.index("replica") < (sharing_replicas or mesh.size("replica"))
