"""Data parallelism that gives the result of one process, on torch's DistributedDataParallel.

Lightning's own DDP multiplies the batch by the ranks, averages the ranks' mean losses whatever
their sizes, and counts some validation samples twice.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shoal.strategies import batches
from shoal.strategies.base import Part, StageInfo
from shoal.strategies.batches import Chunk
from shoal.strategies.chain import Chain, named_layers
from shoal.strategies.contract import layers_of
from shoal.strategies.deferred import materialize
from shoal.strategies.distributed import DistributedStrategy
from shoal.strategies.errors import ShoalError
from shoal.strategies.norms import norms_in
from shoal.strategies.options import CheckpointMode, check_group_size, recomputed_chunks
from shoal.strategies.scores import Objective, Tally
from shoal.strategies.shares import Share
from shoal.strategies.syncbn.convert import is_synchronised
from shoal.strategies.syncbn.exchange import Exchange, own_group
from shoal.strategies.syncbn.kernel import SyncKernel


def refuse_synchronised(model: nn.Module) -> None:
    if any(map(is_synchronised, norms_in(model))):
        raise ShoalError(
            "The model has SyncBatchNorm layers, but the strategy does not synchronise them.\n"
            "Try strategy=ddp_syncbn, or DataParallelStrategy(sync_bn=True)."
        )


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
        logger: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(1 if chunks is None else chunks, checkpoint, logger, **kwargs)
        if sync_bn_group_size is not None and not sync_bn:
            raise ShoalError("sync_bn_group_size means nothing alone.\nAdd sync_bn=True.")
        self.sync_bn = sync_bn
        self.sync_bn_group_size = sync_bn_group_size
        self.sync_kernel: SyncKernel | None = None
        self._share: Share | None = None
        self._accumulating = False
        self._unshared = Tally()
        self._all_have_last_chunk = True

    def setup(self, trainer: Trainer) -> None:
        self._align_loaders(trainer)
        if self._layer_sync is not None:  # Trainer(sync_batchnorm=True)
            self.sync_bn, self._layer_sync = True, None
        model = layers_of(self.module)
        check_group_size(self.sync_bn_group_size, self.world_size)
        if not self.sync_bn:
            refuse_synchronised(self.module)
        materialize(self.module)
        super().setup(trainer)
        if self.sync_bn and self._norms and self.sync_kernel is None:
            group = own_group(self.sync_bn_group_size, self._timeout)
            self._norm_kernel = self.sync_kernel = SyncKernel(Exchange(group, self._timeout))
        named = named_layers(model)
        precision = self.precision_plugin.forward_context
        self._chain = Chain(list(named.values()), 0, self.root_device, precision)
        self.stage_table = [
            StageInfo(None, tuple(named), sum(p.numel() for p in model.parameters()))
        ]

    def configure_ddp(self) -> None:
        self._trainable = [p.requires_grad for p in self.module.parameters()]
        # Looking for unused parameters also keeps the buckets, and so the order of sums, fixed.
        options: dict[str, Any] = {"gradient_as_bucket_view": True} | self._ddp_kwargs
        options["find_unused_parameters"] = True
        self._ddp = DistributedDataParallel(_Pass(self.module.parameters()), **options)
        if (hook := self._ddp_comm_hook) is not None:  # Lightning would skip this on a CPU
            wrapped = self._ddp_comm_wrapper(hook) if self._ddp_comm_wrapper else hook
            self._ddp.register_comm_hook(self._ddp_comm_state, wrapped)
        self._align_buffers()

    def _align_buffers(self) -> None:
        """Ranks that saw different samples must still validate, and leave, one model: rank 0's."""
        for buffer in self.module.buffers():
            values = buffer.contiguous()
            dist.broadcast(values, 0)
            if values is not buffer:
                buffer.copy_(values)

    def on_validation_start(self) -> None:
        self._align_buffers()

    def on_train_end(self) -> None:
        self._align_buffers()

    # Data

    def _loading_share(self) -> tuple[int, int]:
        return self.global_rank, self.world_size

    def _note_share(self, share: Share) -> None:
        self._share = share

    def _check_batch(self, batch: Any) -> None:
        checksum = batches.fingerprint(batch) if self._share is None else self._share.checksum
        self._checksum = zlib.crc32(checksum.to_bytes(4), self._checksum)

    def _cut(self, loaded: int) -> tuple[int, list[Part]]:
        """Chunks first, ranks second, so that a chunk is the same samples as in one process."""
        share, self._share = self._share, None
        rank, ranks = self.global_rank, self.world_size
        samples = loaded if share is None else share.samples
        if share is not None and loaded != (expected := len(range(rank, samples, ranks)) or 1):
            raise ShoalError(
                f"A batch of {expected} samples came out of the loader with {loaded} rows.\n"
                "Keep one row for each sample, or make the batches in an IterableDataset."
            )
        parts = []
        for chunk in batches.even_ranges(range(samples), min(self.chunks or 1, samples)):
            own = chunk[(rank - chunk.start) % ranks :: ranks]
            start = own.start // ranks
            parts.append(Part(own if share is None else range(start, start + len(own)), own.start))
            self._all_have_last_chunk = len(chunk) >= ranks
        return samples, parts

    def _norm_samples(self, samples: int) -> int:
        together = (self.sync_bn_group_size or self.world_size) if self.sync_bn else 1
        return samples * together // (self.world_size * (self.chunks or 1))

    # The step

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Lightning puts this round the batches that do not end an optimizer step."""
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = False

    def _run_chunks(self, chunks: list[Chunk], objective: Objective) -> None:
        if not objective.training:
            for chunk in (chunk for chunk in chunks if chunk.samples):
                objective.record(self._chain(chunk.input, chunk, objective))
            return
        if self._trainable != [p.requires_grad for p in self.module.parameters()]:
            self.configure_ddp()  # torch's would never reduce a layer that has been unfrozen
        recomputed = recomputed_chunks(self.checkpoint, len(chunks), exempt=len(chunks) - 1)
        # Reducing overlaps the last backward pass, if every rank has one.
        overlaps = not self._accumulating and self._all_have_last_chunk
        for i, chunk in enumerate(chunks):
            if chunk.samples:
                with nullcontext() if overlaps and i == len(chunks) - 1 else self._ddp.no_sync():
                    self._train_on(chunk, objective, i in recomputed)
            elif self.sync_kernel is not None:
                self._keep_in_step(self.sync_kernel, chunk, objective, i in recomputed)
        if not self._accumulating and not overlaps:
            self._ddp(lambda: 0.0).backward()

    def _train_on(self, chunk: Chunk, objective: Objective, recompute: bool) -> None:
        def loss() -> Tensor:
            return objective.record(self._chain(chunk.input, chunk, objective, recompute))

        self._ddp(loss).backward()

    def _keep_in_step(
        self, kernel: SyncKernel, chunk: Chunk, objective: Objective, recompute: bool
    ) -> None:
        """Meets the others at each BatchNorm layer, with a stand-in sample that counts for nothing.

        Many models fail on an empty batch.
        """
        kernel.absent = True
        try:
            loss = self._chain(chunk.input, chunk, objective, recompute)["loss"].total
            if loss.requires_grad:
                trainable = [p for p in self.module.parameters() if p.requires_grad]
                torch.autograd.grad(loss, trainable, allow_unused=True)
        finally:
            kernel.absent = False

    def _combine_tallies(self, tally: Tally, training: bool) -> Tally:
        if not training:
            return super()._combine_tallies(tally, training)
        self._unshared = Tally.merge([self._unshared, tally])
        if self._accumulating:
            return Tally()
        tally, self._unshared = self._unshared, Tally()
        return super()._combine_tallies(tally, training)

    def _combine_gradients(self) -> int:
        return self.world_size
