"""The part of every strategy that loads a rank's samples, and deals them into micro-batches."""

import time
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule

from shoal.strategies import compat
from shoal.strategies.data import batches, padding
from shoal.strategies.data.sample_dims import Dims
from shoal.strategies.data.sharded_loader import Shard, have_equal_shards, wrap_loader
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning import module_contract
from shoal.strategies.lightning.attachment import AttachedStrategy
from shoal.strategies.options import check_chunks
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.rules.placements import Piece
from shoal.strategies.seeds import derive_seed
from shoal.strategies.spans import Recorder


class Loaded(NamedTuple):
    """A batch as this rank has it."""

    batch: Any
    axes: dict[int, int]  # see `Samples`
    is_whole: bool  # or else its tensors have only this replica's rows
    own_samples: Piece
    pieces: list[Piece]


class LoadingStrategy(AttachedStrategy):
    """Replica r of n takes the samples r, r + n, and so on of each batch."""

    mesh: Mesh

    def __init__(self, chunks: int | None, **kwargs: Any) -> None:
        check_chunks(chunks)
        super().__init__(**kwargs)
        self.chunks = chunks
        self.samples = 0  # of the latest global batch
        self.recorder = Recorder()
        self.loading_since: Any = None  # the `Recorder.mark` at which loading the batch began
        self.batch_arrived = 0.0  # by `time.perf_counter`, before any wait for other ranks
        self._seed = 0
        self._loops_with_read_batches: set[str] = set()
        self._checksums = 0, 0  # of the global batch, and of what this rank has loaded
        self._loaded: Shard | None = None  # the latest that a `ShardedLoader` has yielded
        self._shard: Shard | None = None  # of the batch that is running
        self._stream_dims: dict[bool, Dims] = {}  # by whether it is the training loader

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def batch_checksum(self, batch: Any) -> int:
        """Of the global batch that is running. It is the same on ranks that load other shards."""
        return batches.fingerprint(batch) if self._shard is None else self._shard.checksum

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer, replicas = self.module.trainer, self.mesh.size("replica")
        training = trainer.training

        def seed() -> int:
            return derive_seed(
                self._seed, "data", trainer.current_epoch if training else "held out"
            )

        # Hooks may look at the samples together, as mixup does, or beside the step's outputs.
        loop = "test" if trainer.testing else "predict" if trainer.predicting else "validation"
        is_seen = ("train" if training else loop) in self._loops_with_read_batches
        is_seen |= module_contract.has_hook(trainer, *module_contract.BATCH_HOOKS)

        def share() -> tuple[int, int]:
            loaders = compat.loaders_of_a_batch(trainer)
            is_whole = is_seen or (len(loaders) > 1 and not have_equal_shards(loaders))
            return (0, 1) if is_whole else (self.mesh.index("replica"), replicas)

        on_loaded, is_cut = partial(self._on_loaded, training), self.chunks != 1 or replicas > 1
        return wrap_loader(dataloader, share, seed, on_loaded, is_cut)

    def _on_loaded(self, training: bool, report: Shard | Dims) -> None:
        if isinstance(report, Shard):
            self._loaded = report
        else:  # Lightning reads a stream one batch ahead, so this is not of the next to run
            self._stream_dims[training] = report

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        self.batch_arrived = time.perf_counter()
        self.recorder.add("data", self.loading_since)
        self._shard, self._loaded = self._loaded, None
        if self.mesh.world_size > 1:
            is_read = self._shard is None or self.mesh.per_replica > 1
            own = batches.fingerprint(batch) if is_read else 0
            self._checksums = own if self._shard is None else self._shard.checksum, own
        if self._shard is not None and self._shard.pads is not None:
            batch = self._padded(batch, self._shard, self._shard.pads)
        return super().batch_to_device(batch, device, dataloader_idx)

    def _padded(self, batch: Any, shard: Shard, pads: padding.Pads) -> Any:
        """Pads this replica's rows to the whole batch's lengths, or else loads the whole batch."""
        assert shard.load_whole is not None
        rows = len(shard.seeded[shard.rank :: shard.ranks]) or 1
        own = padding.shapes_in(batch)
        is_usual = shard.only_pads and all(shape[:1] == (rows,) for shape in own.values())
        shapes = self.mesh.gather_objects(own if is_usual else None)
        if all(shapes) and (alike := padding.padded_alike(batch, pads, shapes)) is not None:
            return alike
        self._shard = shard._replace(rank=0, ranks=1)
        return self.precision_plugin.convert_input(shard.load_whole())

    def _deal(self, batch: Any, batch_idx: int, kind: str) -> Loaded:
        """Splits the global batch into micro-batches, and then each of those over the replicas.

        In that order, a micro-batch has the same samples as it would in one process.
        """
        dims = self._shard.dims if self._shard else self._stream_dims.get(kind == "train")
        is_combined, mesh = len(compat.loaders_of_a_batch(self.module.trainer)) > 1, self.mesh
        loaded, axes = batches.find_samples(batch, None if is_combined else dims or {})
        index, replicas = mesh.index("replica"), mesh.size("replica")
        is_whole = self._shard is None or self._shard.ranks == 1
        self.samples = loaded if self._shard is None or is_whole else len(self._shard.seeded)
        samples = max(1, self.samples) if axes else 1
        own = range(index, samples, replicas)
        if not is_whole:
            batch = self._with_whole_lists(batch, loaded, len(own), axes)
            axes = batches.find_samples(batch, {}).axes

        def piece(number: int, rows: range, start: int) -> Piece:
            seed = derive_seed(self._seed, kind, step, batch_idx, start)
            real = rows or own[:1] or range(1)  # a dummy is a sample that this rank has loaded
            first = real.start // replicas
            at = real if is_whole else range(first, first + len(real))
            return Piece(number, real, at, samples, seed, not rows)

        step = self.module.global_step if kind == "train" else 0
        pieces: list[Piece] = []
        for part in batches.even_ranges(range(samples), min(self.chunks or 1, samples)):
            rows = part[(index - part.start) % replicas :: replicas]
            pieces.append(piece(len(pieces), rows, rows.start))
        return Loaded(batch, axes, is_whole, piece(0, own, 0), pieces)

    def _with_whole_lists(self, batch: Any, loaded: int, expected: int, axes: Any) -> Any:
        """The step sees the whole batch, and texts cannot be lazy, so the replicas gather them."""
        if loaded != (expected or 1) or not axes:
            raise ShoalError(
                f"A batch of {expected} samples came out of the loader with {loaded} rows.\n"
                "Keep one row for each sample, or make the batches in an IterableDataset."
            )
        mesh, replicas = self.mesh, self.mesh.size("replica")

        def gathered(items: Any) -> list[Any]:
            by_replica = mesh.gather_objects(items)[:: mesh.per_replica]
            return [by_replica[i % replicas][i // replicas] for i in range(self.samples)]

        return batches.map_lists(gathered, batch, loaded)
