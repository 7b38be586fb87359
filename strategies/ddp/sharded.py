"""The passes of a rank that has only a shard of each weight."""

from collections.abc import Container

from shoal.strategies import compat
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.lightning.distributed import DistributedStrategy
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.deferred_init import dtype_of
from shoal.strategies.parallel.process_groups import group_for
from shoal.strategies.parallel.sharding import partition
from shoal.strategies.parallel.sharding.weights import ShardedWeights
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.step.objective import Objective


class ShardedPasses:
    """Shards the strategy's module. Each backward pass sums its gradients over the ranks."""

    def __init__(self, strategy: DistributedStrategy, blocks: Blocks) -> None:
        self._strategy, self._recorder, self.module = strategy, strategy.recorder, strategy.module
        dtype = dtype_of(strategy.precision_plugin)
        # A group of its own, so that a hook that only one rank runs waits, and disturbs no step.
        group = group_for(
            "hooks", range(strategy.world_size), compat.ddp_settings(strategy).timeout
        )
        weights = partition.shard_parameters(self.module, strategy.root_device, dtype, group)
        partition.refuse_calls_outside_steps(blocks)
        self.weights = ShardedWeights(weights, blocks, strategy.host_group, self._recorder)

    def run(
        self,
        runner: BlockRunner,
        microbatches: list[Microbatch],
        objective: Objective,
        recomputed: Container[int],
        is_due: bool,
    ) -> None:
        needs_dummy = objective.training and self._strategy.sync_kernel is not None
        with self.weights.step(compares_values=objective.state is None or objective.state.is_first):
            for i, microbatch in enumerate(microbatches):
                with self.weights.one_pass(
                    (objective.kind, i in recomputed), not microbatch.samples
                ):
                    if microbatch.samples or needs_dummy:
                        with self._recorder.span("forward", i):
                            loss = runner.forward(objective, microbatch, i in recomputed)
                        if objective.training and loss is not None and loss.requires_grad:
                            with self._recorder.span("backward", i):
                                loss.backward()
