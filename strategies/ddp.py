"""Data parallelism that gives the result of one process, on torch's DistributedDataParallel.

Lightning's own DDP multiplies the batch size by the world size, averages the ranks' mean losses
whatever their sample counts, and counts some validation samples twice.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shoal.strategies import compat
from shoal.strategies.base import Report, StageInfo
from shoal.strategies.distributed import DistributedStrategy, broadcast_all
from shoal.strategies.errors import ShoalError
from shoal.strategies.herring.hook import Herring, as_herring, herring_hook
from shoal.strategies.model.block_runner import BlockRunner
from shoal.strategies.model.blocks import Patterns
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.options import CheckpointMode, Reduce, checkpointed_microbatches
from shoal.strategies.sparse_grads import sum_sparse
from shoal.strategies.step.batches import Microbatch
from shoal.strategies.step.metrics import MetricSums
from shoal.strategies.step.objective import Objective


class _LossModule(nn.Module):
    """The module that torch's DDP wraps: it holds the parameters, and calls any loss function.

    `anchor` is a dummy parameter that every loss depends on, so that a rank with no samples can
    still run a backward pass and join the all-reduce.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)
        dtype = self.weights[0].dtype if self.weights else None
        self.anchor = nn.Parameter(torch.zeros((), dtype=dtype, device=device))

    def forward(self, loss: Callable[[], Tensor | None]) -> Tensor:
        return 0 * self.anchor + (0 if (value := loss()) is None else value)


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Whether a reentrant checkpoint hides some weights from the graph, and so from torch's DDP."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if "checkpoint" in node.name().lower():
                return True
            seen.add(node)
            nodes += (parent for parent, _ in node.next_functions)
    return False


class DataParallelStrategy(DistributedStrategy):
    """Runs a module's own steps, or its `layers` and `loss`, on each rank's shard of a batch.

    A loader's batch is the global batch. Rank r takes its samples r, r + world size, and so on.

    Args:
        chunks: The number of micro-batches. They run one after another, each over all the ranks.
        checkpoint: Which micro-batches use activation checkpointing.
        sync_bn: Whether BatchNorm layers take their statistics over the ranks.
        sync_bn_group_size: How many neighbouring ranks share statistics. By default, all.
        blocks: Names or patterns of the modules to checkpoint. By default they are found.
        reduce: How gradients are summed: "allreduce", "herring", or a `Herring` with settings.
        logger: Whether `train_loss`, `val_loss` and the metrics go to the Trainer's loggers.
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
        reduce: Reduce | Herring = "allreduce",
        logger: bool = True,
        **kwargs: Any,
    ) -> None:
        chunks = 1 if chunks is None else chunks
        super().__init__(chunks, checkpoint, blocks, logger, sync_bn, sync_bn_group_size, **kwargs)
        if (herring := as_herring(reduce)) is not None:
            if self._settings.ddp_comm_hook is not None:
                raise ShoalError("Herring is a ddp_comm_hook itself.\nLeave out one of the two.")
            self._settings = self._settings._replace(
                ddp_comm_hook=herring_hook, ddp_comm_state=herring
            )
        self._is_reduced = self._has_state = False
        self._unsent = Report(MetricSums(), [], [])
        self._sparse: list[Tensor] = []
        self._has_reentrant = False

    def _set_up(self, trainer: Trainer) -> None:
        self._synchronise_loaders(trainer)
        blocks = self.find_blocks()
        self._check_norms(self.world_size)
        materialize(self.module)
        tables = (m for m in self.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = list(dict.fromkeys(table.weight for table in tables if table.sparse))
        super()._set_up(trainer)
        if self.sync_bn and self._norms and self.sync_kernel is None:
            self._synchronise_norms(ranks=1)
        precision = self.precision_plugin.forward_context
        self._runner = BlockRunner(
            blocks, self.root_device, precision, self.recorder.recomputing, self._enter_microbatch
        )
        size = sum(p.numel() for p in blocks.model.parameters())
        self.stage_table = [StageInfo(None, blocks.names, size)]

    def configure_ddp(self) -> None:
        self._trainable = [p.requires_grad for p in self.module.parameters()]
        # Until one step has shown what the backward pass does, the all-reduce waits for its end.
        self._knows_backward = False
        # The reducer is given sums, which a rank without samples must join too. So it has to find
        # unused parameters. That also keeps the buckets, and so the order of summation, fixed.
        options: dict[str, Any] = {"gradient_as_bucket_view": True} | self._settings.ddp_kwargs
        options |= {"find_unused_parameters": True, "static_graph": False}
        sparse = set(self._sparse)
        dense = (p for p in self.module.parameters() if p not in sparse)
        self._ddp = DistributedDataParallel(_LossModule(dense, self.root_device), **options)
        broadcast_all(self._sparse, 0)
        state, wrapper = self._settings.ddp_comm_state, self._settings.ddp_comm_wrapper
        if isinstance(state, Herring):
            state.connect()
        if (hook := self._settings.ddp_comm_hook) is not None:  # Lightning skips this on a CPU
            self._ddp.register_comm_hook(state, wrapper(hook) if wrapper else hook)
        self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        broadcast_all(self.module.buffers(), 0)

    def _replica(self) -> tuple[int, int]:
        return self.global_rank, self.world_size

    def _check_batch(self, batch: Any) -> None:
        """Adds the batch to a checksum, which the ranks compare when they next reduce metrics."""
        self._checksum = zlib.crc32(self.batch_checksum(batch).to_bytes(4), self._checksum)

    def _run_microbatches(self, microbatches: list[Microbatch], objective: Objective) -> None:
        with self._runner.intercepting():
            if objective.training:
                return self._train(microbatches, objective)
            for microbatch in (microbatch for microbatch in microbatches if microbatch.samples):
                self._runner.forward(objective, microbatch)

    def _train(self, microbatches: list[Microbatch], objective: Objective) -> None:
        if self._trainable != [p.requires_grad for p in self.module.parameters()]:
            self.configure_ddp()  # the existing DDP would never reduce an unfrozen layer
        recomputed = checkpointed_microbatches(
            self.checkpoint, len(microbatches), exempt=len(microbatches) - 1
        )
        # The all-reduce overlaps the last backward pass, if every rank has samples for that pass.
        assert self._accumulation is not None
        overlaps = (
            self._knows_backward
            and not self._has_reentrant
            and self._accumulation.reduces_after_backward(
                compat.is_accumulating(self.module.trainer)
            )
            and objective.samples // len(microbatches) >= self.world_size
        )
        self._is_reduced = overlaps
        for i, microbatch in enumerate(microbatches):
            if microbatch.samples:
                reduces = overlaps and i == len(microbatches) - 1
                with nullcontext() if reduces else self._ddp.no_sync():
                    with self.recorder.span("forward", i):
                        run = partial(self._runner.forward, objective, microbatch, i in recomputed)
                        loss = self._ddp(run)
                    if not self._knows_backward:
                        self._has_reentrant |= _has_reentrant_checkpoint(loss)
                    with self.recorder.span("backward", i), self._timing_exchange(loss, i, reduces):
                        loss.backward()
            elif self.sync_kernel is not None:
                self._run_dummy_batch(microbatch, objective, i in recomputed)

    @contextmanager
    def _timing_exchange(self, loss: Tensor, index: int, reduces: bool) -> Iterator[None]:
        """Records how long the backward pass waits for the gradient all-reduce.

        torch's DDP waits for its buckets in an autograd callback, which runs after the one here.
        """
        marks: list[Any] = []
        if reduces and self.recorder.step is not None:
            queue = compat.after_backward_pass
            loss.register_hook(lambda _: queue(lambda: marks.append(self.recorder.mark())))
        yield
        for mark in marks:
            self.recorder.add("gradient exchange", mark, chunk=index)

    def _run_dummy_batch(
        self, microbatch: Microbatch, objective: Objective, recompute: bool
    ) -> None:
        """Runs a dummy batch to join SyncBatchNorm's collectives, without changing any gradient."""
        loss = self._runner.forward(objective, microbatch, recompute)
        if loss is not None and loss.requires_grad:
            trainable = [p for p in self.module.parameters() if p.requires_grad]
            torch.autograd.grad(loss, trainable, allow_unused=True)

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

    def _learn_backward(self) -> None:
        """Tells all ranks of the reentrant checkpoints and sparse gradients that any has met."""
        parameters = list(self.module.parameters())
        own = [i for i, p in enumerate(parameters) if p.grad is not None and p.grad.is_sparse]
        found, reentrant = zip(*self.gather_objects((own, self._has_reentrant)), strict=True)
        self._has_reentrant = any(reentrant)
        if new := {parameters[i] for own in found for i in own} - set(self._sparse):
            self._sparse = [p for p in parameters if p in new or p in set(self._sparse)]
            self.configure_ddp()
        self._knows_backward = True

    def _use_gradients(self) -> Any:
        """A loss of 0 that tells a new reducer which parameters have gradients already."""
        return sum(p.flatten()[:0].sum() for p in self._ddp.module.weights if p.grad is not None)

    def _reduce_gradients(self) -> None:
        if is_new := not self._knows_backward:
            self._learn_backward()
        if self._is_reduced and not self._sparse:
            return
        with self.recorder.span("gradient exchange"):
            if not self._is_reduced:
                self._ddp(self._use_gradients if is_new else lambda: None).backward()
            for parameter in self._sparse:
                sum_sparse(parameter)
                if parameter.grad is not None:
                    parameter.grad /= self.world_size

    def _gradient_divisor(self) -> int:
        return self.world_size
