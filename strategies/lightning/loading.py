"""The part of every strategy that loads a rank's samples, and cuts them into micro-batches."""

import time
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy

from shoal.strategies.data import batches
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.data.sample_dims import Dims
from shoal.strategies.data.sharded_loader import Shard, wrap_loader
from shoal.strategies.lightning import module_contract
from shoal.strategies.options import check_chunks
from shoal.strategies.seeds import derive_seed
from shoal.strategies.spans import Recorder


class LocalRows(NamedTuple):
    """The samples of one micro-batch that this rank runs."""

    rows: range  # indices into the tensors that this rank has loaded
    in_batch: range  # the same samples' indices in the global batch


class LoadingStrategy(Strategy):
    """Has one rank load all the samples. A subclass with replicas says how they share them."""

    def __init__(self, chunks: int | None, **kwargs: Any) -> None:
        check_chunks(chunks)
        super().__init__(**kwargs)
        self.chunks = chunks
        self.samples = 0  # of the latest global batch
        self.recorder = Recorder()
        self.loading_since: Any = None  # the `Recorder.mark` at which loading the batch began
        self.batch_arrived = 0.0  # by `time.perf_counter`, before any wait for other ranks
        self._seed = 0
        self._loaded: Shard | None = None  # the latest that a `ShardedLoader` has yielded
        self._shard: Shard | None = None  # of the batch that is running
        self._stream_dims: dict[bool, Dims] = {}  # by whether it is the training loader

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _check_batch(self, batch: Any) -> None:
        """Checks that this rank has the same global batch as the others."""

    def batch_checksum(self, batch: Any) -> int:
        """Of the global batch that is running. It is the same on ranks that load other shards."""
        return batches.fingerprint(batch) if self._shard is None else self._shard.checksum

    def _loader_shard(self) -> tuple[int, int]:
        """Returns `(i, n)`: this rank loads the samples i, i + n, ... of each batch."""
        return 0, 1

    def _partition_batch(self, loaded: int) -> tuple[int, list[LocalRows]]:
        """Returns the size of the global batch, and this rank's rows of each micro-batch."""
        ranges = batches.even_ranges(range(loaded), min(self.chunks or 1, loaded)) if loaded else []
        return loaded, [LocalRows(rows, rows) for rows in ranges]

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.module.trainer
        training = trainer.training

        def seed() -> int:
            return derive_seed(
                self._seed, "data", trainer.current_epoch if training else "held out"
            )

        # These hooks may look at the samples together, as mixup does.
        is_seen = module_contract.has_hook(trainer, *module_contract.BATCH_HOOKS)
        rank, ranks = (0, 1) if is_seen else self._loader_shard()
        return wrap_loader(
            dataloader, rank, ranks, seed, partial(self._on_loaded, training), self._cuts_batches
        )

    def _on_loaded(self, training: bool, report: Shard | Dims) -> None:
        if isinstance(report, Shard):
            self._loaded = report
        else:  # Lightning reads a stream one batch ahead, so this is not of the next to run
            self._stream_dims[training] = report

    @property
    def _cuts_batches(self) -> bool:
        return self.chunks != 1 or self._loader_shard()[1] > 1

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        self.batch_arrived = time.perf_counter()
        self.recorder.add("data", self.loading_since)
        self._shard, self._loaded = self._loaded, None
        self._check_batch(batch)
        return super().batch_to_device(batch, device, dataloader_idx)

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Splits a batch into input and target, with the module's `split_batch` if it has one."""
        input, target = getattr(self.module, "split_batch", batches.split_batch)(batch)
        return input, target

    def parts_of(self, batch: Any, kind: str) -> tuple[Any, Any]:
        """The input and target of a `Microbatch` that had the whole batch."""
        is_own = module_contract.has_own_step(self.module, kind)
        return (batch, None) if is_own else self.split_batch(batch)

    def _cut(self, batch: Any, batch_idx: int, kind: str) -> list[Microbatch]:
        """Returns this rank's micro-batches, and sets `samples`."""
        parts = self.parts_of(batch, kind)
        dims = self._shard.dims if self._shard else self._stream_dims.get(kind == "train")
        cutter = batches.Cutter(batch, parts, dims or {})
        if self._cuts_batches:
            cutter.check()
        self.samples, local = self._partition_batch(cutter.samples)
        step = self.module.global_step if kind == "train" else 0
        microbatches = []
        for rows, in_batch in local:
            # A dummy sample, if this rank has none.
            input, target = cutter.take(rows or range(1)) if self._cuts_batches else parts
            seed = derive_seed(self._seed, kind, step, batch_idx, in_batch.start)
            form = cutter.has_columns, cutter.has_lists
            microbatches.append(Microbatch(input, target, len(rows), seed, in_batch, *form))
        return microbatches
