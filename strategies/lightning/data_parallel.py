"""Data parallelism that gives the result of one process.

Lightning's own DDP multiplies the batch size by the world size, averages the ranks' mean losses
whatever their sample counts, and counts some validation samples twice.
"""

import zlib
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.containers import walk, with_items
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.ddp.replicated import ReplicatedPasses
from shoal.strategies.ddp.sharded import ShardedPasses
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.base import Compile, Report, StageInfo
from shoal.strategies.lightning.distributed import DistributedStrategy, broadcast_all
from shoal.strategies.lightning.metric_sums import MetricSums
from shoal.strategies.model.blocks import Patterns
from shoal.strategies.options import (
    CheckpointMode,
    Reduce,
    ShardMode,
    check_shard,
    checkpointed_microbatches,
)
from shoal.strategies.parallel.herring.hook import Herring, as_herring, herring_hook
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.runtime.clipping import squared_norm
from shoal.strategies.step.objective import Objective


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
        reduce: How gradients are summed: "allreduce", "herring", or a `Herring` with settings.
        logger: Whether `train_loss`, `val_loss` and the metrics go to the Trainer's loggers.
        compile: Whether each block is compiled, or a dict of the arguments of `torch.compile`.
        **kwargs: `timeout`, `bucket_cap_mb`, `ddp_comm_hook` and the like, as for `DDPStrategy`.
    """

    def __init__(
        self,
        chunks: int | None = 1,
        checkpoint: CheckpointMode = "never",
        sync_bn: bool = False,
        sync_bn_group_size: int | None = None,
        *,
        blocks: Patterns = None,
        shard: ShardMode = "none",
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
            compile=compile,
            **kwargs,
        )
        check_shard(shard, has_herring=(herring := as_herring(reduce)) is not None)
        if shard == "all":
            self._refuse_ddp_settings('DataParallelStrategy(shard="all")', kwargs)
        if herring is not None:
            if self._settings.ddp_comm_hook is not None:
                raise ShoalError("Herring is a ddp_comm_hook itself.\nLeave out one of the two.")
            self._settings = self._settings._replace(
                ddp_comm_hook=herring_hook, ddp_comm_state=herring
            )
        self._has_state = False
        self._unsent = Report(MetricSums(), [], [])
        self._sharded: ShardedPasses | None = None

    @property
    def splits_weights(self) -> bool:
        return self.shard == "all"

    def _set_up(self, trainer: Trainer) -> None:
        self._synchronise_loaders(trainer)
        blocks = self.find_blocks()
        self._check_norms(self.world_size)
        if self.splits_weights and getattr(self._sharded, "module", None) is not self.module:
            self._sharded = ShardedPasses(self, blocks)
        self._passes = self._sharded or ReplicatedPasses(self, self._settings)
        super()._set_up(trainer)
        self._shard_optimizer(trainer, dist.group.WORLD)
        if self.sync_bn and self._norms and self.sync_kernel is None:
            self._synchronise_norms(ranks=1)
        self._runner = BlockRunner(
            blocks,
            self.root_device,
            self.precision_plugin.forward_context,
            self.recorder.recomputing,
            self._enter_microbatch,
            self._sharded.weights.holding if self._sharded else None,
        )
        size = sum(p.numel() for p in blocks.model.parameters())
        self.stage_table = [StageInfo(None, blocks.names, size)]

    def configure_ddp(self) -> None:
        if isinstance(self._passes, ReplicatedPasses):
            self._passes.start()
        else:
            self._broadcast_buffers()

    def teardown(self) -> None:
        """Leaves shards on their device. Moving them fails if a view of one is still alive."""
        with replaced_attributes([(self.module, "cpu", lambda: None)] if self._sharded else []):
            super().teardown()

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        if isinstance(self._passes, ReplicatedPasses):  # before the step watches for changes
            self._passes.follow_freezing()
        return super().training_step(batch, batch_idx)

    def _broadcast_buffers(self) -> None:
        broadcast_all(self.module.buffers(), 0)

    def _replica(self) -> tuple[int, int]:
        return self.global_rank, self.world_size

    def _check_batch(self, batch: Any) -> None:
        """Adds the batch to a checksum, which the ranks compare when they next reduce metrics."""
        self._checksum = zlib.crc32(self.batch_checksum(batch).to_bytes(4), self._checksum)

    def _run_microbatches(self, microbatches: list[Microbatch], objective: Objective) -> None:
        count, is_due = len(microbatches), self._reduces_after(objective)
        recomputed = checkpointed_microbatches(self.checkpoint, count, exempt=count - 1)
        with self._runner.intercepting():
            self._passes.run(self._runner, microbatches, objective, recomputed, is_due)

    def _gather_reports(self, report: Report, objective: Objective) -> Report:
        """During gradient accumulation, keeps a report that only has a sum until the last batch."""
        if not objective.training:
            return super()._gather_reports(report, objective)
        assert self._accumulation is not None
        unsent, self._unsent = self._unsent, Report(MetricSums(), [], [])
        sums = MetricSums.merge([unsent.sums, report.sums])
        report = Report(sums, unsent.outcomes + report.outcomes, unsent.changes + report.changes)
        is_due = not compat.is_accumulating(self.module.trainer) or self._accumulation.is_watched
        # All ranks must come to the same answer here, so each needs samples to go by.
        is_sum = objective.samples >= self.world_size and objective.is_only_a_sum()
        if is_sum and not is_due and not self._has_state:
            self._unsent = report
            return Report(MetricSums(), [], [])
        report = super()._gather_reports(report, objective)
        self._has_state |= bool(report.changes)
        return report

    def _reduce_gradients(self) -> None:
        if isinstance(self._passes, ReplicatedPasses):
            self._passes.average_gradients()

    def _gradient_divisor(self) -> int:
        return 1 if self._sharded else self.world_size

    def _squared_grad_norm(self) -> Tensor:
        if self._sharded is None:
            return super()._squared_grad_norm()
        # Every rank has all of a scalar.
        counted = (p.grad for p in self._optimized_parameters() if p.dim() or self.is_global_zero)
        return self._sum_over_parts(squared_norm(map(dtensors.local, counted), self.root_device))

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Gathers the sharded tensors, one at a time, into the memory of rank 0's host."""
        gathered = {}
        for path, item in walk(checkpoint) if self._sharded else ():
            if (whole := dtensors.whole(item)) is not item and self.is_global_zero:
                gathered[path] = whole.cpu()
        super().save_checkpoint(with_items(checkpoint, gathered), *args, **kwargs)
