"""Data parallelism that gives the result of one process.

Lightning's own DDP multiplies the batch size by the world size, averages the ranks' mean losses
whatever their sample counts, and counts some validation samples twice.
"""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.containers import walk, with_items
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.base import Compile, StageInfo
from shoal.strategies.lightning.distributed import DistributedStrategy
from shoal.strategies.messages.objects import broadcast_all
from shoal.strategies.model.blocks import Patterns
from shoal.strategies.model.deferred_init import dtype_of, materialize
from shoal.strategies.options import CheckpointMode, Reduce, ShardMode, check_shard
from shoal.strategies.parallel.herring.hook import Herring, as_herring
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.replicas.grad_sync import GradSync
from shoal.strategies.parallel.sharding import dtensors, partition
from shoal.strategies.parallel.sharding.local_update import LocalUpdate
from shoal.strategies.parallel.sharding.units import device_mesh
from shoal.strategies.parallel.sharding.weights import ShardedWeights
from shoal.strategies.runtime.clipping import squared_norm
from shoal.strategies.runtime.engine import Engine


class DataParallelStrategy(DistributedStrategy):
    """Runs a module's own steps, or its `layers` and `loss`, on each rank's shard of a batch.

    A loader's batch is the global batch. Rank r takes its samples r, r + world size, and so on.

    Args:
        chunks: The number of micro-batches. They run one after another, each over all the ranks.
        checkpoint: Which micro-batches use activation checkpointing.
        sync_bn: Whether BatchNorm layers take their statistics over the ranks.
        sync_bn_group_size: How many neighbouring ranks share statistics. By default, all.
        blocks: Names or patterns of the modules to checkpoint and shard. By default they are found.
        shard: What a rank has only a part of: "none"; the "optimizer"'s state; or "all", which is
            the weights and the gradients too.
        shard_group_size: How many neighbouring ranks share out one copy. By default, all.
        reduce: How gradients are summed: "allreduce", "herring", or a `Herring` with settings.
        logger: Whether `train_loss`, `val_loss` and the metrics go to the Trainer's loggers.
        compile: Whether each block is compiled, or a dict of the arguments of `torch.compile`.
        **kwargs: `timeout`, `bucket_cap_mb`, `ddp_comm_hook` and the like, as for `DDPStrategy`.
    """

    def __init__(
        self,
        chunks: int | None = 1,
        checkpoint: CheckpointMode = "never",
        sync_bn: bool = True,
        sync_bn_group_size: int | None = None,
        *,
        blocks: Patterns = None,
        shard: ShardMode = "none",
        shard_group_size: int | None = None,
        reduce: Reduce | Herring = "allreduce",
        logger: bool = True,
        compile: Compile = False,
        **kwargs: Any,
    ) -> None:
        chunks = 1 if chunks is None else chunks
        super().__init__(
            chunks,
            checkpoint,
            blocks,
            logger,
            sync_bn,
            sync_bn_group_size,
            shard,
            shard_group_size,
            compile=compile,
            **kwargs,
        )
        check_shard(shard, has_herring=(herring := as_herring(reduce)) is not None)
        if shard == "all":
            self._refuse_ddp_settings(self._name, kwargs)
        if herring is not None and self._settings.ddp_comm_hook is not None:
            raise ShoalError("Herring is a ddp_comm_hook itself.\nLeave out one of the two.")
        self.herring = herring
        self._sharded: ShardedWeights | None = None

    @property
    def splits_weights(self) -> bool:
        return self.shard == "all"

    @property
    def _name(self) -> str:
        size = f", shard_group_size={self.shard_group_size}" if self.shard_group_size else ""
        return f'DataParallelStrategy(shard="all"{size})'

    def _set_up(self, trainer: Trainer) -> None:
        self._synchronise_loaders(trainer)
        self.mesh = Mesh(self.root_device, self._settings.timeout, replica=self.world_size)
        self._check_groups(self.world_size)
        self._sharded = None
        if self._take_over_split(self._name if self.splits_weights else None):
            self._follow_weights(list(self.module.parameters()))
        else:
            self._shard_weights() if self.splits_weights else materialize(self.module)
        super()._set_up(trainer)
        self._shard_optimizer(trainer)

    def _shard_weights(self) -> None:
        blocks = self.find_blocks()
        mesh = device_mesh(self.root_device, self.shard_group_size, self._settings.timeout)
        dtype = dtype_of(self.precision_plugin)
        known = self._sharded.weights if self._sharded else []
        weights = partition.shard_parameters(self.module, self.root_device, dtype, mesh, known)
        self._split_parameters = list(self.module.parameters())
        dtensors.Sharded.host_group = self.host_group
        self._sharded = ShardedWeights(weights, blocks, mesh, self.host_group, self.recorder)
        self._leave_split(self._name, "_sharded", "_split_parameters")

    def _follow_weights(self, parameters: list[nn.Parameter]) -> bool:
        if has_changed := self._sharded is not None and self._has_other_weights(parameters):
            self._shard_weights()
            self._sharded_updates = {each: LocalUpdate(each) for each in self._sharded_updates}
        return has_changed

    def _new_engine(self) -> Engine:
        blocks, settings, sync = self.find_blocks(), self._settings, None
        size = sum(p.numel() for p in blocks.model.parameters())
        self.stage_table = [StageInfo(None, blocks.names, size)]
        self._broadcast_buffers()
        hook, wrapper = settings.ddp_comm_hook, settings.ddp_comm_wrapper
        if self._sharded is None and (self.world_size > 1 or hook is not None):
            hook = hook and partial(wrapper(hook) if wrapper else hook, settings.ddp_comm_state)
            limit = (settings.ddp_kwargs.get("bucket_cap_mb") or 0) * 2**20
            shared = {(0,): list(self.module.parameters())}
            sync = GradSync(shared, blocks, self.mesh, self.herring, hook, limit)  # type: ignore[arg-type]
            sync.broadcast_parameters()
        parts = self.module, blocks, self.mesh, self.checkpoint, self.recorder
        return self._synchronise_norms(Engine(*parts, sharded=self._sharded, grad_sync=sync))

    def teardown(self) -> None:
        """Leaves shards on their device. Moving them fails if a view of one is still alive."""
        with replaced_attributes([(self.module, "cpu", lambda: None)] if self._sharded else []):
            super().teardown()

    def _broadcast_buffers(self) -> None:
        broadcast_all(self.module.buffers(), 0)

    def _squared_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        if self._sharded is None:
            return super()._squared_norm(parameters)
        # Every rank has all of a scalar, and every group all of each weight.
        is_first = self.global_rank < (self.shard_group_size or self.world_size)
        counted = (p.grad for p in parameters if (is_first if p.dim() else self.is_global_zero))
        return self._sum_over_parts(squared_norm(map(dtensors.local, counted), self.root_device))

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Gathers the sharded tensors, one at a time, into the memory of rank 0's host."""
        gathered = {}
        for path, item in walk(checkpoint) if self._sharded else ():
            if (whole := dtensors.whole(item)) is not item and self.is_global_zero:
                gathered[path] = whole.cpu()
        super().save_checkpoint(with_items(checkpoint, gathered), *args, **kwargs)
