"""Data parallelism that gives the result of one process.

Lightning's own DDP multiplies the batch size by the world size, averages the ranks' mean losses
whatever their sample counts, and counts some validation samples twice.
"""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.base import Compile, StageInfo
from shoal.strategies.lightning.distributed import DistributedStrategy
from shoal.strategies.messages.objects import broadcast_all
from shoal.strategies.model.blocks import Patterns
from shoal.strategies.options import CheckpointMode, Reduce, ShardMode, check_shard
from shoal.strategies.parallel.copies import is_first_copy
from shoal.strategies.parallel.herring.hook import Herring, as_herring
from shoal.strategies.parallel.replicas.grad_sync import GradSync
from shoal.strategies.parallel.sharding.local_update import LocalUpdate
from shoal.strategies.parallel.sharding.weights import ShardedWeights
from shoal.strategies.parallel.tensor.weights import SplitWeights
from shoal.strategies.runtime.clipping import squared_norm
from shoal.strategies.runtime.engine import Engine


class DataParallelStrategy(DistributedStrategy):
    """Runs a module's own steps, or its `layers` and `loss`, on each rank's shard of a batch.

    A loader's batch is the global batch. Replica r of n takes its samples r, r + n, and so on.

    Args:
        chunks: The number of micro-batches. They run one after another, each over all the ranks.
        checkpoint: Which micro-batches use activation checkpointing.
        sync_bn: Whether BatchNorm layers take their statistics over the ranks.
        sync_bn_group_size: How many neighbouring ranks share statistics. By default, all.
        blocks: Names or patterns of the modules to checkpoint and shard. By default they are found.
        shard: What a rank has only a part of: "none"; the "optimizer"'s state; or "all", which is
            the weights and the gradients too.
        shard_group_size: How many neighbouring ranks share out one copy. By default, all.
        tensor_parallel: How many ranks split each block's weights.
        context_parallel: How many ranks split each sample's tokens.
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
        tensor_parallel: int = 1,
        context_parallel: int = 1,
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
            tensor_parallel=tensor_parallel,
            context_parallel=context_parallel,
            **kwargs,
        )
        check_shard(shard, has_herring=(herring := as_herring(reduce)) is not None)
        if self.splits_weights:
            self._refuse_ddp_settings(self._name, kwargs)
        if herring is not None and self._settings.ddp_comm_hook is not None:
            raise ShoalError("Herring is a ddp_comm_hook itself.\nLeave out one of the two.")
        self.herring = herring
        self._sharded: ShardedWeights | None = None

    @property
    def _name(self) -> str:
        is_sharded = self.shard == "all"
        sharding = {"shard": "all", "shard_group_size": self.shard_group_size} if is_sharded else {}
        return self._kind_of_split(**sharding)

    def _set_up(self, trainer: Trainer) -> None:
        self._synchronise_loaders(trainer)
        self._check_groups(self.world_size // self.ranks_per_stage)
        self._sharded = None
        if self._take_over_split(self._name if self.splits_weights else None):
            self._follow_weights(list(self.module.parameters()))
        else:
            self._make_mesh(stages=1)
            self._split_weights()
        super()._set_up(trainer)
        self._shard_optimizer(trainer)

    def _split_weights(self) -> None:
        blocks = self.find_blocks()
        self._make_weights()
        if self.shard == "all":
            mesh: Any = self._meshes.shards
            self._sharded = ShardedWeights(
                self._weights, blocks, mesh, self.host_group, self.recorder
            )
        if self.splits_weights:
            self._leave_split(self._name, "_sharded")

    def _follow_weights(self, parameters: list[nn.Parameter]) -> bool:
        if has_changed := self.splits_weights and self._has_other_weights(parameters):
            self._forget_replaced_cuts()
            self._split_weights()
            for optimizer, updates in self._sharded_updates.items():
                updates[-1] = LocalUpdate(optimizer)
        return has_changed

    def _new_engine(self) -> Engine:
        blocks, settings, sync, split = self.find_blocks(), self._settings, None, None
        size, cut = sum(p.numel() for p in blocks.model.parameters()), self._split_among
        self.stage_table = [
            StageInfo(None, blocks.names, size, None, cut(blocks.model.parameters()))
        ]
        self._broadcast_buffers()
        hook, wrapper = settings.ddp_comm_hook, settings.ddp_comm_wrapper
        if self._sharded is None and (self.world_size > 1 or hook is not None):
            hook = hook and partial(wrapper(hook) if wrapper else hook, settings.ddp_comm_state)
            limit = (settings.ddp_kwargs.get("bucket_cap_mb") or 0) * 2**20
            shared = {(0,): list(self.module.parameters())}
            split = SplitWeights(self._weights) if self.tensor_parallel > 1 else None
            sync = GradSync(shared, blocks, self.mesh, self.herring, hook, limit, split)  # type: ignore[arg-type]
            sync.broadcast_parameters()
        parts = self.module, blocks, self.mesh, self.checkpoint, self.recorder, None, None
        return self._synchronise_norms(Engine(*parts, self._sharded, sync, self._axes, split))

    def _broadcast_buffers(self) -> None:
        broadcast_all(self.module.buffers(), 0)

    def _squared_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        if not self.splits_weights:
            return super()._squared_norm(parameters)
        counted = (p.grad for p in parameters if is_first_copy(p, self.mesh, self.shard_group_size))
        return self._sum_over_parts(squared_norm(counted, self.root_device))

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self.splits_weights:
            checkpoint = self._with_whole_tensors(checkpoint, self.is_global_zero)
        super().save_checkpoint(checkpoint, *args, **kwargs)
