"""The Lightning side of the pipeline: its set-up, and its part in a step."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from shoal.strategies import compat, seeds
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.data import batches
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.lightning.base import Compile, Report, StageInfo
from shoal.strategies.lightning.distributed import broadcast_all, check_same_batches
from shoal.strategies.lightning.module_contract import has_hook
from shoal.strategies.lightning.pipeline_checkpoints import GatheredCheckpoints
from shoal.strategies.model.blocks import Blocks, Patterns
from shoal.strategies.options import CheckpointMode, Reduce, ShardMode, check_shard
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.herring.hook import Herring, as_herring
from shoal.strategies.parallel.layout import Balance, Layout, Schedule, check_settings, plan_layout
from shoal.strategies.parallel.mesh import ProcessMesh
from shoal.strategies.parallel.replicas.grad_sync import GradSync
from shoal.strategies.parallel.replicas.sparse_grads import sparse_tables
from shoal.strategies.parallel.stages.absent_grads import AbsentGrads
from shoal.strategies.parallel.stages.layers import Outline
from shoal.strategies.parallel.stages.partition import Partition, is_split
from shoal.strategies.profiling import sample_batch
from shoal.strategies.profiling.balance import (
    Cost,
    best_balance,
    equal_cost_balance,
    layer_ranges,
    stage_costs,
)
from shoal.strategies.profiling.layer_timing import layer_profiler, measure
from shoal.strategies.profiling.link import Link, measure_link
from shoal.strategies.runtime.clipping import squared_norm
from shoal.strategies.runtime.passes import Engine
from shoal.strategies.runtime.schedules import order_for
from shoal.strategies.step.objective import Objective

_CPU = torch.device("cpu")
# The hooks that see gradients. Only the first is called during gradient accumulation.
_STEP_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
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
        reduce: How replicas sum their gradients: "allreduce", "herring", or a `Herring`.
        sync_bn: Whether BatchNorm layers take a micro-batch's statistics over the replicas.
        sync_bn_group_size: How many neighbouring replicas share statistics. By default, all.
        fixed_shapes: Whether a micro-batch's shape decides the shapes at every stage boundary. If
            not, the shapes are sent ahead of each micro-batch, which is a little slower.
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
        reduce: Reduce | Herring = "allreduce",
        sync_bn: bool = False,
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
            compile=compile,
            **kwargs,
        )
        self.herring = as_herring(reduce)
        self._refuse_ddp_settings("PipelineStrategy", kwargs)
        self.balance = balance
        self._plan_layout = partial(
            plan_layout, chunks=chunks, schedule=schedule, balance=balance, stages=stages
        )
        self._auto_balance = isinstance(balance, str)
        self._seconds: Sequence[float] = ()
        self._fixed_shapes = fixed_shapes
        self._split_module: nn.Module | None = None
        self._outline: Outline | None = None
        self._checksums: Callable[[], list[tuple[float, ...]]] | None = None  # being gathered

    # Set-up

    def settle(
        self,
        schedule: Schedule,
        balance: Sequence[int],
        seconds: Sequence[float],
        outline: Outline | None = None,
    ) -> None:
        """Adopts the schedule and balance that a planner chose. Call it before set-up.

        `seconds` is each stage's time for one micro-batch. Its `outline` saves scouting again.
        """
        self._outline = outline
        self.balance, self._auto_balance, self._seconds = balance, False, seconds
        self._plan_layout = partial(
            self._plan_layout, chunks=self.chunks, schedule=schedule, balance=balance
        )

    def setup_distributed(self) -> None:
        """With a `device_id`, NCCL would queue a rank's sends and receives behind each other."""
        self.set_world_ranks()
        compat.connect_lazily(self)
        super().setup_distributed()

    def _set_up(self, trainer: Trainer) -> None:
        self._synchronise_loaders(trainer)
        is_new = self._split_module is not self.module
        if is_new:
            self._split(trainer, self.find_blocks())
        super()._set_up(trainer)
        if trainer.state.fn == "fit":
            hide = compat.before_update(self.precision_plugin, self._absent_grads.hide)
            self._until_teardown.enter_context(replaced_attributes(hide))
        if is_new:
            self._grad_sync.broadcast_parameters()
        if any(isinstance(optimizer, LBFGS) for optimizer in self.optimizers):
            raise ShoalError("LBFGS needs all the parameters in one process.\nTry Adam or SGD.")
        self._shard_optimizer(trainer, self._mesh.peers if self._mesh.replicas > 1 else None)

    def _split(self, trainer: Trainer, blocks: Blocks) -> None:
        """Chooses the layout and the balance, and keeps only this rank's stages of the model."""
        if is_split(self.module):
            raise ShoalError(
                "Another PipelineStrategy has already cut this module into stages.\nUse the same "
                "Trainer again, or build a new module and pass ckpt_path."
            )
        with seeds.preserve_rng_state(self.root_device):
            loader = sample_batch.first_loader(trainer)
            fitting = trainer.state.fn == "fit"
            self.layout = layout = self._plan_layout(
                world_size=self.world_size,
                layers=len(blocks),
                batch_size=getattr(loader, "batch_size", None) if fitting else None,
                layers_known=blocks.in_sequence,
            )
            self.chunks = layout.chunks
            self._check_norms(layout.replicas)
            self._mesh = ProcessMesh(
                layout.ranks, self.root_device, self.host_group, self._settings.timeout
            )
            outline, costs = (self._outline, None) if self._outline else self._scout(blocks, loader)
        holders = outline.holders(self.module, blocks)
        layers_of = {p: holders[p] for p in self.module.parameters()}
        self.balance = balance = self._choose_balance(blocks, outline, costs, layers_of)
        ranges, names = layer_ranges(balance), outline.names(blocks)
        self.stage_table = [
            StageInfo(
                layout.rank_of(stage),
                tuple(names[i] for i in own),
                sum(p.numel() for p, layers in layers_of.items() if not layers.isdisjoint(own)),
                self._seconds[stage] if self._seconds else None,
            )
            for stage, own in enumerate(ranges)
        ]
        positions = [layout.rank_of(stage) for stage, own in enumerate(ranges) for _ in own]
        self._partition = Partition(self.module, blocks, outline, positions, self._mesh)
        # The partition has replaced other ranks' parameters, and kept their order.
        first_layer = dict(zip(self.module.parameters(), map(min, layers_of.values()), strict=True))
        self._grad_sync = GradSync(
            self._partition.shared,
            first_layer,
            sparse_tables(self.module),
            self._mesh,
            self.herring,
        )
        self._shared_norms = list(filter(self._partition.is_shared, batch_norms_in(self.module)))
        self._absent_grads = AbsentGrads(self.module, self._partition.primary, self.root_device)
        if self.sync_bn and layout.replicas > 1 and batch_norms_in(self.module):
            self._synchronise_norms(layout.ranks)
        self._engine = Engine(
            blocks,
            outline,
            self._partition,
            layout,
            balance,
            self._mesh,
            self.checkpoint,
            self.precision_plugin.forward_context,
            self._fixed_shapes,
            self._enter_microbatch,
            self.recorder,
        )
        self._split_module, self._outline = self.module, None

    def _scout(self, blocks: Blocks, loader: Any) -> tuple[Outline, list[Cost] | None]:
        """Runs the step on the first batch, if there is one to spare. Times it for `auto`."""
        # Every rank reads the batch, in case that changes the loader. The rank that will hold the
        # loss, and needs the memory for it anyway, does the work.
        layout = self.layout
        if layout.stages == 1 and blocks.in_sequence:
            return Outline.assumed(blocks), None
        if (first := sample_batch.first_batch(loader)) is None:
            if self._auto_balance:
                rank_zero_warn(
                    f"The data cannot be read twice, {_BY_COUNTS}",
                    category=ShoalWarning,
                )
            return Outline.assumed(blocks), None

        def work() -> tuple[Outline, list[Cost] | None]:
            samples = first.samples / (layout.replicas * layout.chunks)
            profiler = layer_profiler(self, blocks, first)(max(1, round(samples)))
            profiler.outline.check_stages(blocks, layout.stages)
            is_timed = (
                self._auto_balance and layout.stages > 1 and self.module.trainer.state.fn == "fit"
            )
            try:
                costs = measure(profiler, self.checkpoint != "never") if is_timed else None
            except (RuntimeError, ValueError) as error:  # as when the step first swaps its modules
                reason = str(error).partition("\n")[0]
                text = f"A block does not run on its own ({reason}), {_BY_COUNTS}"
                warnings.warn(text, ShoalWarning, stacklevel=1)
                costs = None
            return profiler.outline, costs

        return self.on_rank(layout.rank_of(layout.stages - 1), work)

    def _choose_balance(
        self,
        blocks: Blocks,
        outline: Outline,
        costs: list[Cost] | None,
        layers_of: Mapping[nn.Parameter, set[int]],
    ) -> Sequence[int]:
        layout, barred = self.layout, outline.barred
        outline.check_stages(blocks, layout.stages)
        if not isinstance(self.balance, str) and not self._auto_balance:
            even = equal_cost_balance([1] * len(outline), layout.stages, barred)
            outline.check_balance(blocks, self.balance, even)
            return self.balance
        sizes, link = [1] * len(outline), Link()
        for parameter, layers in layers_of.items():
            for layer in layers:
                sizes[layer] += parameter.numel()
        if costs and layout.ranks > 1:
            link = measure_link(0, layout.ranks - 1, self.root_device, self.host_group)
        known, order = costs or [Cost(size, 0) for size in sizes], order_for(layout, layout.chunks)
        balance = best_balance(known, order, layout.stages, link, barred)
        self._seconds = [cost.seconds for cost in stage_costs(costs, balance)] if costs else ()
        return balance

    # The step

    def _check_batch(self, batch: Any) -> None:
        """Starts to compare the ranks' batches. Stages that disagree on shapes could deadlock, so
        that is finished before a rank's first message, but the first stage can begin meanwhile."""
        self._finish_batch_check()
        own = batches.fingerprint(batch)
        self._checksums = self._start_gathering(own, self._shard.checksum if self._shard else own)

    def _finish_batch_check(self) -> None:
        gathered, self._checksums = self._checksums, None
        if gathered is None:
            return
        contents, indices = gathered()
        check_same_batches(indices)
        for first in range(0, self.world_size, self._mesh.ranks):
            check_same_batches(contents[first : first + self._mesh.ranks], first)

    def _replica(self) -> tuple[int, int]:
        return self._mesh.replica, self._mesh.replicas

    def _broadcast_buffers(self) -> None:
        if self._mesh.replicas > 1:
            broadcast_all(self._partition.buffers(), self._mesh.position, self._mesh.peers)

    def _run_microbatches(self, microbatches: list[Microbatch], objective: Objective) -> None:
        if self.sync_kernel is None or not objective.training:
            microbatches = [microbatch for microbatch in microbatches if microbatch.samples]
        if self.sync_kernel is not None:
            self._finish_batch_check()
        overlaps = self._mesh.replicas > 1 and self._reduces_after(objective)
        if microbatches:
            sync = self._grad_sync if overlaps else None
            self._engine.run(microbatches, objective, self._finish_batch_check, sync)
        if overlaps:  # even without samples, as the other replicas may be waiting for this one
            self._finish_batch_check()
            self._grad_sync.start_from(0)

    def _gather_reports(self, report: Report, objective: Objective) -> Report:
        self._finish_batch_check()
        return super()._gather_reports(report, objective)

    def _share_norm_updates(self, pool: PendingUpdates) -> None:
        if self._shared_norms:
            own = move_data_to_device([pool.export(norm) for norm in self._shared_norms], _CPU)
            for rank, updates in enumerate(self.gather_objects(own)):
                if rank // self._mesh.ranks == self._mesh.replica and rank != self.global_rank:
                    for norm, of_norm in zip(self._shared_norms, updates, strict=True):
                        pool.absorb(norm, move_data_to_device(of_norm, self.root_device))

    def _reduce_gradients(self) -> None:
        if self._partition.shared:
            with self.recorder.span("gradient exchange"):
                self._grad_sync.sum_gradients()

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        self._absent_grads.hide()
        return super().training_step(batch, batch_idx)

    def _show_gradients(self) -> None:
        trainer = self.module.trainer
        hooks = _STEP_HOOKS[: 1 if compat.is_accumulating(trainer) else None]
        self._absent_grads.show(with_norms=has_hook(trainer, *hooks))

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._absent_grads.show_again()
        return result

    def _squared_grad_norm(self) -> Tensor:
        counted = (p.grad for p in self._optimized_parameters() if p in self._partition.primary)
        return self._sum_over_parts(squared_norm(counted, self.root_device))
