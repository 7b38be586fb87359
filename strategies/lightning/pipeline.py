"""The Lightning side of the pipeline: its set-up, and its part in a step."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from shoal.strategies import compat, seeds
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.lightning.base import Compile, StageInfo
from shoal.strategies.lightning.pipeline_checkpoints import GatheredCheckpoints
from shoal.strategies.messages.objects import broadcast_all
from shoal.strategies.model.blocks import Blocks, Patterns
from shoal.strategies.options import CheckpointMode, Reduce, ShardMode, check_shard
from shoal.strategies.parallel.herring.hook import Herring, as_herring
from shoal.strategies.parallel.layout import Balance, Layout, Schedule, check_settings, plan_layout
from shoal.strategies.parallel.replicas.grad_sync import GradSync
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.stages.absent_grads import AbsentGrads
from shoal.strategies.parallel.stages.layers import Layers
from shoal.strategies.parallel.stages.partition import Partition
from shoal.strategies.parallel.tensor.weights import SplitWeights
from shoal.strategies.profiling import sample_batch
from shoal.strategies.profiling.balance import Cost, best_balance, layer_ranges, stage_costs
from shoal.strategies.profiling.layer_timing import LayerProfiler, measure
from shoal.strategies.profiling.link import Link, measure_link
from shoal.strategies.profiling.trace import Trace
from shoal.strategies.runtime.clipping import squared_norm
from shoal.strategies.runtime.engine import Engine
from shoal.strategies.runtime.schedules import order_for

_BY_COUNTS = (
    "so balance=auto goes by parameter counts instead of measured times. Pass a list as balance to "
    "choose the cuts."
)


class PipelineStrategy(GatheredCheckpoints):
    """Cuts a model into stages, and pipelines each batch's micro-batches over them.

    The LightningModule has its own steps, or `layers` and `loss(output, target)`. A loader's batch
    is the global batch, and every rank must get the same one.

    Args:
        chunks: The number of micro-batches. By default four for each rank of the pipeline.
        checkpoint: Which micro-batches use activation checkpointing.
        schedule: The order of the forward and backward passes, such as "1f1b" or "zero_bubble".
        balance: Layers in each stage, in model order; or "auto", to go by measured cost.
        stages: Ranks in one pipeline. Further ranks form data-parallel replicas of it.
        blocks: Names or patterns of the modules to cut between. By default they are found.
        shard: With "optimizer", each replica has only a part of the optimizer's state.
        shard_group_size: How many neighbouring replicas share out one copy. By default, all.
        tensor_parallel: How many ranks split each block's weights.
        context_parallel: How many ranks split each sample's tokens.
        reduce: How replicas sum their gradients: "allreduce", "herring", or a `Herring`.
        sync_bn: Whether BatchNorm layers take a micro-batch's statistics over the replicas.
        sync_bn_group_size: How many neighbouring replicas share statistics. By default, all.
        fixed_shapes: Either value works for any model, since each step finds its own shapes.
        logger: Whether `train_loss`, `val_loss` and the metrics go to the Trainer's loggers.
            Callbacks see them either way.
        compile: Whether each block is compiled, or a dict of the arguments of `torch.compile`.
        **kwargs: `timeout`, `cluster_environment` and the like, as for `DDPStrategy`.

    After set-up, `layout` and `balance` hold what was chosen.
    """

    layout: Layout
    cuts_model = True

    def __init__(
        self,
        chunks: int | None = None,
        checkpoint: CheckpointMode = "never",
        schedule: Schedule = "auto",
        balance: Balance = "auto",
        stages: int | None = None,
        *,
        blocks: Patterns = None,
        shard: ShardMode = "none",
        shard_group_size: int | None = None,
        tensor_parallel: int = 1,
        context_parallel: int = 1,
        reduce: Reduce | Herring = "allreduce",
        sync_bn: bool = True,
        sync_bn_group_size: int | None = None,
        fixed_shapes: bool = True,
        logger: bool = True,
        compile: Compile = False,
        **kwargs: Any,
    ) -> None:
        check_settings(schedule, balance, stages)
        check_shard(shard, in_pipeline=True)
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
        self.herring = as_herring(reduce)
        self._refuse_ddp_settings("PipelineStrategy", kwargs)
        self.balance, self._ranks = balance, stages
        self._plan_layout = partial(
            plan_layout, chunks=chunks, schedule=schedule, balance=balance, stages=stages
        )
        self._auto_balance = isinstance(balance, str)
        self._kind = self._kind_of_split(
            schedule=schedule, balance=balance, stages=stages, blocks=blocks
        )
        self._seconds: Sequence[float] = ()
        self._layers: Layers | None = None

    # Set-up

    def settle(
        self,
        schedule: Schedule,
        balance: Sequence[int],
        seconds: Sequence[float],
        layers: Layers | None = None,
    ) -> None:
        """Adopts the schedule and balance that a planner chose. Call it before set-up.

        `seconds` is each stage's time for one micro-batch. Its `layers` save another trace.
        """
        self._layers = layers
        self.balance, self._auto_balance, self._seconds = balance, False, seconds
        self._plan_layout = partial(
            self._plan_layout, chunks=self.chunks, schedule=schedule, balance=balance
        )

    def trace(
        self, blocks: Blocks, first: sample_batch.FirstBatch, axes: Axes | None = None
    ) -> Trace:
        """Cuts between a block's calls too, if the balance counts those or the stages need them."""
        traced = super().trace(blocks, first, axes)
        if isinstance(self.balance, str):
            stages = self.layout.stages if hasattr(self, "layout") else self._ranks
            needs_calls = len(traced.layers) < (stages or 1)
        else:
            needs_calls = sum(self.balance) == traced.call_count
        if not needs_calls or traced.call_count == len(traced.layers):
            return traced
        traced.close()
        return super().trace(replace(blocks, by_calls=True), first, axes)

    def setup_distributed(self) -> None:
        """With a `device_id`, NCCL would queue a rank's sends and receives behind each other."""
        self.set_world_ranks()
        compat.connect_lazily(self)
        super().setup_distributed()

    def _set_up(self, trainer: Trainer) -> None:
        self._synchronise_loaders(trainer)
        if is_new := not self._take_over_split(self._kind):
            self._split(trainer, self.find_blocks())
        else:  # the stages stay where they are
            self.chunks = self.chunks or self.layout.chunks
            self.layout = replace(self.layout, chunks=self.chunks)
            self._check_groups(self.layout.replicas)
            self._follow_weights(list(self.module.parameters()))
        super()._set_up(trainer)
        if is_new:
            self._grad_sync.broadcast_parameters()
            self._broadcast_shared_buffers()
        if any(isinstance(optimizer, LBFGS) for optimizer in self.optimizers):
            raise ShoalError("LBFGS needs all the parameters in one process.\nTry Adam or SGD.")
        self._shard_optimizer(trainer)

    def _split(self, trainer: Trainer, blocks: Blocks) -> None:
        """Chooses the layout and the balance, and keeps only this rank's stages of the model."""
        with seeds.preserve_rng_state(self.root_device):
            loader = sample_batch.first_loader(trainer)
            fitting = trainer.state.fn == "fit"
            self.layout = layout = self._plan_layout(
                world_size=self.world_size,
                layers=len(blocks),
                batch_size=getattr(loader, "batch_size", None) if fitting else None,
                layers_known=blocks.in_sequence,
                per_stage=self.ranks_per_stage,
            )
            self.chunks = layout.chunks
            self._check_groups(layout.replicas)
            self._make_mesh(layout.ranks)
            layers, costs = (self._layers, None) if self._layers else self._measure(blocks, loader)
        holders = layers.holders(self.module, blocks)
        layers_of = {p: holders[p] for p in self.module.parameters()}
        self.balance = balance = self._choose_balance(blocks, layers, costs, layers_of)
        names = layers.names(blocks)
        self.stage_table = []
        for stage, own in enumerate(layer_ranges(balance)):
            held = [p for p, users in layers_of.items() if not users.isdisjoint(own)]
            seconds = self._seconds[stage] if self._seconds else None
            counts = sum(p.numel() for p in held), seconds, self._split_among(held)
            self.stage_table.append(
                StageInfo(layout.rank_of(stage), tuple(names[i] for i in own), *counts)
            )
        arguments = self.module, blocks, layers, balance, layout, self.mesh, self._make_weights
        self._partition, self._layers = Partition(*arguments), None
        self._use_partition(blocks)

    def _use_partition(self, blocks: Blocks) -> None:
        shared, self._blocks = self._partition.shared, blocks
        self._parts = SplitWeights(self._weights) if self.tensor_parallel > 1 else None
        self._grad_sync = GradSync(shared, blocks, self.mesh, self.herring, split=self._parts)
        self._absent_grads = AbsentGrads(self.module, self._partition.primary, self.root_device)
        held = "_partition", "_parts", "_grad_sync", "_absent_grads", "_blocks"
        self._leave_split(self._kind, "layout", "balance", "stage_table", *held)

    def _follow_weights(self, parameters: list[nn.Parameter]) -> bool:
        if has_changed := self._has_other_weights(parameters):
            self._absent_grads.hide()
            self._forget_replaced_cuts()
            self._make_weights()
            self._partition.follow(blocks := self.find_blocks())
            self._use_partition(blocks)
            self._grad_sync.broadcast_parameters()
        return has_changed

    def _new_engine(self) -> Engine:
        parts = self.module, self._blocks, self.mesh, self.checkpoint, self.recorder, self.layout
        sync = self._grad_sync if self._partition.shared else None
        engine = Engine(*parts, self._partition, None, sync, self._axes, self._parts)
        return self._synchronise_norms(engine)

    def _measure(self, blocks: Blocks, loader: Any) -> tuple[Layers, list[Cost] | None]:
        """Traces the step on the first batch, if there is one to spare. Times it for `auto`."""
        # Every rank reads the batch, in case that changes the loader. The rank that will hold the
        # loss, and needs the memory for it anyway, does the work.
        layout, layers = self.layout, Layers.as_declared(blocks)
        is_manual = self.module.trainer.state.fn == "fit" and not self.module.automatic_optimization
        if is_manual or (layout.stages == 1 and blocks.in_sequence):
            return layers, None
        first = sample_batch.first_batch(loader)
        is_timed = (
            self._auto_balance and layout.stages > 1 and self.module.trainer.state.fn == "fit"
        )

        def work() -> tuple[Layers, list[Cost] | None]:
            found, reason = layers, "The data cannot be read twice"
            try:
                if first is not None:
                    samples = max(1, round(first.samples / (layout.replicas * layout.chunks)))
                    with closing(self.trace(blocks, first)) as trace:
                        found, profiler = trace.layers, LayerProfiler(trace, samples)
                        if not is_timed or len(found) < layout.stages:
                            return found, None
                        return found, measure(profiler, self.checkpoint)
            except Exception as error:  # a true fault shows again in the first step
                cause = str(error).partition("\n")[0]
                reason = f"The step does not run on made-up values before on_fit_start ({cause})"
            if is_timed:
                warnings.warn(f"{reason}, {_BY_COUNTS}", ShoalWarning, stacklevel=1)
            return found, None

        return self.on_rank(layout.rank_of(layout.stages - 1) * self.ranks_per_stage, work)

    def _choose_balance(
        self,
        blocks: Blocks,
        layers: Layers,
        costs: list[Cost] | None,
        layers_of: Mapping[nn.Parameter, set[int]],
    ) -> Sequence[int]:
        layout = self.layout
        layers.check_stages(blocks, layout.stages)
        if not isinstance(self.balance, str) and not self._auto_balance:
            layers.check_balance(self.balance)
            return self.balance
        sizes, link = [1] * len(layers), Link()
        for parameter, users in layers_of.items():
            for layer in users:
                sizes[layer] += parameter.numel()
        if costs and layout.ranks > 1:
            last = (layout.ranks - 1) * self.ranks_per_stage
            link = measure_link(0, last, self.root_device, self.host_group)
        known, order = costs or [Cost(size, 0) for size in sizes], order_for(layout, layout.chunks)
        balance = best_balance(known, order, layout.stages, link)
        self._seconds = [cost.seconds for cost in stage_costs(costs, balance)] if costs else ()
        return balance

    def _broadcast_shared_buffers(self) -> None:
        """Every rank's glue reads these, and the ranks may have had different seeds."""
        parts = (p for p in self.module.modules() if not isinstance(p, compat.BatchNormBase))
        broadcast_all((buffer for part in parts for buffer in part.buffers(False)), 0)

    # The step

    def _broadcast_buffers(self) -> None:
        if (peers := self.mesh.group("replica")) is not None:
            broadcast_all(self._partition.buffers(), self.mesh.neighbour("replica", 0), peers)

    def _show_gradients(self, are_used: bool = True) -> None:
        self._absent_grads.show(with_norms=are_used)

    def _hide_gradients(self) -> None:
        self._absent_grads.hide()

    def _before_update(self, optimizer: Optimizer) -> None:
        self._absent_grads.hide()
        super()._before_update(optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        super()._after_update(optimizer)
        self._absent_grads.show_again()

    def _squared_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        others = self.engine.trained[len(self.engine.parameters) :] if self.mesh.rank == 0 else ()
        primary = self._partition.primary.union(others)
        counted = (p.grad for p in parameters if p in primary)
        return self._sum_over_parts(squared_norm(counted, self.root_device))

    def _sharing_weights(self) -> AbstractContextManager[None]:
        return self._partition.sharing.in_hook()

    def _outside_hook(self) -> AbstractContextManager[None]:
        sharing = self._partition.sharing
        return compat.without_mode(sharing) if sharing in compat.function_modes() else nullcontext()
