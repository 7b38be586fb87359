"""What the strategies with several ranks share: one global batch, and small facts about it."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from shoal.strategies import seeds
from shoal.strategies.base import ChunkedStrategy
from shoal.strategies.errors import ShoalError
from shoal.strategies.options import CheckpointMode
from shoal.strategies.scores import Score, Tally


def check_same_batches(checksums: Sequence[float]) -> None:
    if len(set(checksums)) > 1:
        other = next(rank for rank, value in enumerate(checksums) if value != checksums[0])
        raise ShoalError(
            f"Ranks 0 and {other} read different batches, but each is to take its part of the same "
            "one.\nCall lightning.seed_everything(0) before making the data, seed any generator of "
            "your own, and do not use a DistributedSampler."
        )


class DistributedStrategy(ChunkedStrategy, DDPStrategy):
    """Takes launching and the process group from Lightning's DDP, and not its wrapper."""

    def __init__(
        self, chunks: int | None, checkpoint: CheckpointMode, logger: bool, **kwargs: Any
    ) -> None:
        super().__init__(chunks, checkpoint, logger, **kwargs)
        self._host: Any = None
        self._checksum = 0  # of batches that the ranks have yet to compare

    def setup_distributed(self) -> None:
        super().setup_distributed()
        # Small facts that the host acts on go over gloo, so that nobody waits for a GPU.
        self._host = dist.new_group(backend="gloo", timeout=self._timeout)

    def _align_loaders(self, trainer: Trainer) -> None:
        """All ranks read the same batches: no sampler shards them, and all shuffle alike."""
        trainer._accelerator_connector.use_distributed_sampler = False
        seeds.set_host_state(self.broadcast(seeds.host_state()))

    def configure_ddp(self) -> None:
        """The LightningModule is not wrapped."""

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def process_dataloader(self, dataloader: Any) -> Any:
        seeds_workers = int(os.environ.get("PL_SEED_WORKERS", 0))
        if seeds_workers and getattr(dataloader, "worker_init_fn", False) is None:
            # Lightning would seed each rank's workers differently, and so their streams.
            dataloader.worker_init_fn = partial(pl_worker_init_function, rank=0)
        return super().process_dataloader(dataloader)

    def _gather_numbers(self, *numbers: float) -> list[tuple[float, ...]]:
        """Each number as every rank has it. All-to-all is gloo's one collective of a single hop."""
        own = torch.tensor([numbers] * self.world_size, dtype=torch.float64, device="cpu")
        rows = torch.empty_like(own)
        dist.all_to_all_single(rows, own, group=self._host)
        return list(zip(*rows.tolist(), strict=True))

    def gather_objects(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._host)
        return values

    def _combine_tallies(self, tally: Tally, training: bool) -> Tally:
        tally, checksum, self._checksum = tally.on_host(), self._checksum, 0
        if training:
            numbers = self._gather_numbers(*tally.loss, tally.loss_is_mean, checksum)
            totals, targets, are_means, checksums = numbers
            combined = Tally({"loss": Score(sum(totals), sum(targets))}, any(are_means))
        else:
            tallies, checksums = zip(*self.gather_objects((tally, checksum)), strict=True)
            combined = Tally.merge(tallies)
        check_same_batches(checksums)
        return combined
