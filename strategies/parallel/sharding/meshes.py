"""torch's device meshes for a rank's `DTensor`s, over the process groups of Shoal's own mesh."""

import torch
from torch.distributed.tensor import DeviceMesh

from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.split.axis import Axis


class Meshes:
    """Every rank must make one. `axis` is that of tensor parallelism, if there is any.

    If `is_sharded`, each `replicas` neighbouring replicas share out one copy, with all their ranks
    of the context axis. `shards` then has those ranks along "shard", and any other copies along
    "replicate". `split` is for the weights that `axis` cuts: it has "tensor", and any "shard".
    """

    def __init__(
        self, mesh: Mesh, axis: Axis | None, is_sharded: bool, replicas: int | None = None
    ) -> None:
        kind, replicas = mesh.device.type, replicas or mesh.size("replica")
        copy = mesh.index("replica") // replicas
        self.axis, self.is_first_copy = axis, not copy
        # Whether this rank makes a weight's values, or gets them whole from a peer along `axis`.
        self.has_first_shard = not is_sharded or mesh.is_first("replica", "context")
        self.shards: DeviceMesh | None = None
        if axis is not None:
            self.split = DeviceMesh.from_group(axis.group, kind, mesh_dim_names=("tensor",))
        if not is_sharded:
            return
        ranks = torch.arange(mesh.world_size, device="cpu")
        ranks = ranks.view(-1, replicas * mesh.size("context"), mesh.size("tensor"))
        shard = mesh.along("shards", "replica", "context", replicas=replicas)
        self.shards = DeviceMesh.from_group(shard, kind, mesh_dim_names=("shard",))
        if len(ranks) > 1:
            groups = [mesh.group_among("copies", ranks.flatten(1).T.tolist()), shard]
            own, names = ranks[..., mesh.index("tensor")].contiguous(), ("replicate", "shard")
            self.shards = DeviceMesh.from_group(groups, kind, own, mesh_dim_names=names)
        if axis is not None:
            own, names = ranks[copy].T.contiguous(), ("tensor", "shard")
            self.split = DeviceMesh.from_group([axis.group, shard], kind, own, mesh_dim_names=names)
