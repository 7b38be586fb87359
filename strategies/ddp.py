"""Data parallelism that gives the result of one process, on torch's DistributedDataParallel.

Lightning's own DDP multiplies the batch by the ranks, averages the ranks' mean losses whatever
their sizes, and counts some validation samples twice.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shoal.strategies import compat
from shoal.strategies.base import StageInfo
from shoal.strategies.distributed import DistributedStrategy, broadcast_all
from shoal.strategies.errors import ShoalError
from shoal.strategies.herring.hook import Herring, as_herring, herring_hook
from shoal.strategies.model.activation_checkpointing import LayerRunner
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.model.layers import named_layers
from shoal.strategies.options import CheckpointMode, Reduce, recomputed_chunks
from shoal.strategies.step import batches
from shoal.strategies.step.batches import Microbatch
from shoal.strategies.step.metrics import MetricSums, Objective
from shoal.strategies.step.module_contract import layers_of


class _Pass(nn.Module):
    """What torch's DDP wraps: the parameters, and any computation of a loss from them.

    Through the anchor every loss reaches some parameter, so a rank with no samples can take part.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)
        self.anchor = nn.Parameter(self.weights[0].new_zeros(()))

    def forward(self, loss: Callable[[], Tensor | float]) -> Tensor:
        return 0 * self.anchor + loss()


class DataParallelStrategy(DistributedStrategy):
    """Runs a module's `layers`, any `nn.Module`, and its `loss` on each rank's share of a batch.

    A loader's batch is the global batch. Rank r takes its samples r, r + ranks, and so on.

    Args:
        chunks: Parts to cut each batch into. They run one after another, each on all the ranks.
        checkpoint: Which chunks' activations to recompute instead of keeping.
        sync_bn: Whether BatchNorm layers take their statistics over the ranks.
        sync_bn_group_size: Over how many neighbouring ranks. By default, all.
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
        reduce: Reduce | Herring = "allreduce",
        logger: bool = True,
        **kwargs: Any,
    ) -> None:
        chunks = 1 if chunks is None else chunks
        super().__init__(chunks, checkpoint, logger, sync_bn, sync_bn_group_size, **kwargs)
        if (herring := as_herring(reduce)) is not None:
            if self._settings.ddp_comm_hook is not None:
                raise ShoalError("Herring is a ddp_comm_hook itself.\nLeave out one of the two.")
            self._settings = self._settings._replace(
                ddp_comm_hook=herring_hook, ddp_comm_state=herring
            )
        self._accumulating = False
        self._unshared = MetricSums()

    def setup(self, trainer: Trainer) -> None:
        self._align_loaders(trainer)
        model = layers_of(self.module)
        self._check_norms(self.world_size)
        materialize(self.module)
        super().setup(trainer)
        if self.sync_bn and self._norms and self.sync_kernel is None:
            self._synchronise_norms(ranks=1)
        named = named_layers(model)
        precision = self.precision_plugin.forward_context
        layers, replaying = list(named.values()), self.recorder.recomputing
        self._runner = LayerRunner(
            layers, 0, self.root_device, precision, replaying, self._enter_microbatch
        )
        self.stage_table = [
            StageInfo(None, tuple(named), sum(p.numel() for p in model.parameters()))
        ]

    def configure_ddp(self) -> None:
        self._trainable = [p.requires_grad for p in self.module.parameters()]
        # Looking for unused parameters also keeps the buckets, and so the order of sums, fixed.
        options: dict[str, Any] = {"gradient_as_bucket_view": True} | self._settings.ddp_kwargs
        options["find_unused_parameters"] = True
        self._ddp = DistributedDataParallel(_Pass(self.module.parameters()), **options)
        state, wrapper = self._settings.ddp_comm_state, self._settings.ddp_comm_wrapper
        if isinstance(state, Herring):
            state.connect()
        if (hook := self._settings.ddp_comm_hook) is not None:  # Lightning skips this on a CPU
            self._ddp.register_comm_hook(state, wrapper(hook) if wrapper else hook)
        self._align_buffers()

    def _align_buffers(self) -> None:
        broadcast_all(self.module.buffers(), 0)

    def _replica(self) -> tuple[int, int]:
        return self.global_rank, self.world_size

    def _check_batch(self, batch: Any) -> None:
        checksum = batches.fingerprint(batch) if self._shard is None else self._shard.checksum
        self._checksum = zlib.crc32(checksum.to_bytes(4), self._checksum)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Lightning puts this round the batches that do not end an optimizer step."""
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = False

    def _run_microbatches(self, chunks: list[Microbatch], objective: Objective) -> None:
        if not objective.training:
            for chunk in (chunk for chunk in chunks if chunk.samples):
                objective.record(self._runner(chunk.input, chunk, objective))
            return
        if self._trainable != [p.requires_grad for p in self.module.parameters()]:
            self.configure_ddp()  # torch's would never reduce a layer that has been unfrozen
        recomputed = recomputed_chunks(self.checkpoint, len(chunks), exempt=len(chunks) - 1)
        # Reducing overlaps the last backward pass, if every rank has one.
        overlaps = not self._accumulating and objective.samples // len(chunks) >= self.world_size
        for i, chunk in enumerate(chunks):
            if chunk.samples:
                reduces = overlaps and i == len(chunks) - 1
                with nullcontext() if reduces else self._ddp.no_sync():
                    with self.recorder.span("forward", i):
                        loss = self._forward(chunk, objective, i in recomputed)
                    with self.recorder.span("backward", i), self._timing_exchange(loss, i, reduces):
                        loss.backward()
            elif self.sync_kernel is not None:
                self._keep_in_step(chunk, objective, i in recomputed)
        if not self._accumulating and not overlaps:
            with self.recorder.span("gradient exchange"):
                self._ddp(lambda: 0.0).backward()

    def _forward(self, chunk: Microbatch, objective: Objective, recompute: bool) -> Tensor:
        def loss() -> Tensor:
            return objective.record(self._runner(chunk.input, chunk, objective, recompute))

        return self._ddp(loss)

    @contextmanager
    def _timing_exchange(self, loss: Tensor, chunk: int, reduces: bool) -> Iterator[None]:
        """Torch's DDP waits for its buckets in a callback of the backward pass, after this one."""
        marks: list[Any] = []
        if reduces and self.recorder.step is not None:
            queue = compat.after_backward_pass
            loss.register_hook(lambda _: queue(lambda: marks.append(self.recorder.mark())))
        yield
        for mark in marks:
            self.recorder.add("gradient exchange", mark, chunk=chunk)

    def _keep_in_step(self, chunk: Microbatch, objective: Objective, recompute: bool) -> None:
        """Meets the others at each BatchNorm layer, and leaves the gradients as they are."""
        loss = self._runner(chunk.input, chunk, objective, recompute)["loss"].total
        if loss.requires_grad:
            trainable = [p for p in self.module.parameters() if p.requires_grad]
            torch.autograd.grad(loss, trainable, allow_unused=True)

    def _reduce_metrics(self, sums: MetricSums, training: bool) -> MetricSums:
        if not training:
            return super()._reduce_metrics(sums, training)
        self._unshared = MetricSums.merge([self._unshared, sums])
        if self._accumulating:
            return MetricSums()
        sums, self._unshared = self._unshared, MetricSums()
        return super()._reduce_metrics(sums, training)

    def _reduce_gradients(self) -> int:
        return self.world_size
