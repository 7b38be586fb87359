"""The part of the multi-rank strategies that makes the mesh, and splits the weights over it."""

import weakref
from collections.abc import Iterable
from contextlib import closing
from typing import Any, NoReturn

from torch import Tensor, nn

from shoal.strategies import seeds
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import CannotPickle, ShoalError
from shoal.strategies.lightning.collectives import CollectiveStrategy
from shoal.strategies.model.deferred_init import dtype_of, materialize
from shoal.strategies.options import check_axes
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.meshes import Meshes
from shoal.strategies.parallel.sharding.partition import Weight, shard_parameters
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.profiling import sample_batch
from shoal.strategies.profiling.tensor_split import find_cuts, nothing_splits
from shoal.strategies.runtime.step import Step

_SPLIT = "_shoal_split"


class Split:
    """What a strategy has made of a module's weights. The module keeps it for a later strategy."""

    def __init__(self, module: nn.Module, kind: str, parts: dict[str, Any]) -> None:
        self.module, self.kind, self.parts = weakref.ref(module), kind, parts

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise CannotPickle

    def __deepcopy__(self, memo: Any) -> "Split":
        return self


class SplittingStrategy(CollectiveStrategy):
    """The mesh is (replica, stage, context, tensor), so neighbouring ranks split a weight."""

    shard_group_size: int | None

    def __init__(
        self, *args: Any, tensor_parallel: int = 1, context_parallel: int = 1, **kwargs: Any
    ) -> None:
        check_axes(tensor_parallel, context_parallel)
        super().__init__(*args, **kwargs)
        self.tensor_parallel, self.context_parallel = tensor_parallel, context_parallel
        self._axes: Axes | None = None
        self._cuts: dict[str, Cut] = {}  # of tensor parallelism, by the weights' names
        self._weights: list[Weight] = []  # that are `DTensor`s on this rank
        self._split_parameters: list[nn.Parameter] = []  # all, as they were when that was done
        self._has_tokens = False

    @property
    def ranks_per_stage(self) -> int:
        return check_axes(self.tensor_parallel, self.context_parallel, self.world_size)

    def _kind_of_split(self, **settings: Any) -> str:
        """What a later strategy must match, to go on with weights that this one has split."""
        sizes = {name: getattr(self, name) for name in ("tensor_parallel", "context_parallel")}
        settings |= {name: size for name, size in sizes.items() if size > 1}
        given = (f"{key}={own!r}" for key, own in settings.items() if own not in (None, "auto"))
        return f"{type(self).__name__}({', '.join(given)})".replace("'", '"')

    def _make_mesh(self, stages: int) -> None:
        tensor, context = self.tensor_parallel, self.context_parallel
        sizes = {"replica": self.world_size // self.ranks_per_stage // stages, "stage": stages}
        sizes |= {"context": context, "tensor": tensor}
        self.mesh = Mesh(self.root_device, self._settings.timeout, **sizes)
        self._cuts = self._find_cuts() if tensor > 1 else {}
        self._axes = Axes(tensor, context, self.mesh) if tensor * context > 1 else None

    def _find_cuts(self) -> dict[str, Cut]:
        """Every rank traces the step, as the ranks of an axis try each split together."""
        blocks, trace, failure = self.find_blocks(), None, ""
        with seeds.preserve_rng_state(self.root_device):
            first = sample_batch.first_batch(sample_batch.first_loader(self.module.trainer))
            try:
                trace = first and self.trace(blocks, first)
                failure = "" if trace else "the data is empty, or can be read only once"
            except Exception as error:
                failure = (
                    f"that has failed ({type(error).__name__}: {error}".partition("\n")[0] + ")"
                )
            if failure := next(filter(None, self.gather_objects(failure)), ""):
                raise ShoalError(
                    "tensor_parallel finds its split by tracing the step on the first batch, "
                    f"before on_fit_start, and {failure}.\nMend that, or try strategy=fsdp."
                )
            assert trace is not None
            with closing(trace):
                cuts = find_cuts(trace, Axes(self.tensor_parallel, 1, self.mesh))
        if not (cuts := self.gather_objects(cuts)[0]):
            raise nothing_splits(blocks.model, self.tensor_parallel)
        sizes = {name: p.numel() for name, p in self.module.named_parameters()}
        share = sum(map(sizes.__getitem__, cuts)) / sum(sizes.values())
        self._say(f"tensor_parallel={self.tensor_parallel} splits {share:.0%} of the weights.")
        return cuts

    def _make_weights(self) -> list[tuple[Tensor, Tensor]]:
        """Makes this rank's parts. Returns each replaced parameter, with its new one."""
        is_sharded, mesh = self.shard == "all", self.mesh
        if not is_sharded and self.tensor_parallel == 1:
            materialize(self.module)
            return []
        axis = self._axes.tensor if self._axes and self.tensor_parallel > 1 else None
        self._meshes = Meshes(mesh, axis, is_sharded, self.shard_group_size if is_sharded else None)
        dtensors.Sharded.host_group = self.host_group
        if mesh.size("stage") > 1:  # only a stage's own ranks gather its weights
            dtensors.Sharded.host_group = mesh.along("facts", "tensor", backend="gloo")
        arguments = self.root_device, dtype_of(self.precision_plugin), self._meshes, self._cuts
        self._weights = shard_parameters(self.module, *arguments, self._weights)
        return [(weight.original, weight.shard) for weight in self._weights]

    def _split_among(self, parameters: Iterable[Tensor]) -> int | None:
        """How many of their values tensor parallelism splits."""
        cut = {id(p) for name, p in self.module.named_parameters() if name in self._cuts}
        return sum(p.numel() for p in parameters if id(p) in cut) if self._cuts else None

    def _has_other_weights(self, parameters: list[nn.Parameter]) -> bool:
        """Than when they were split. A hook may replace a head, or make a new teacher."""
        return list(map(id, parameters)) != list(map(id, self._split_parameters))

    def _forget_replaced_cuts(self) -> None:
        """A weight that a hook has put in the place of a split one stays whole."""
        known = set(map(id, self._split_parameters))
        kept = (name for name, p in self.module.named_parameters() if id(p) in known)
        self._cuts = {name: self._cuts[name] for name in kept if name in self._cuts}

    def _leave_split(self, kind: str, *attributes: str) -> None:
        self._split_parameters = list(self.module.parameters())
        names = "mesh", "_axes", "_cuts", "_weights", "_split_parameters", *attributes
        vars(self.module)[_SPLIT] = Split(self.module, kind, {n: getattr(self, n) for n in names})

    def _take_over_split(self, kind: str | None) -> bool:
        """Goes on with the weights as an earlier Trainer has left them, if it has split them."""
        if (split := vars(self.module).get(_SPLIT)) is None:
            self._weights = []
            return False
        if split.kind != kind or split.module() is not self.module:
            raise ShoalError(
                f"This module's weights are already split, by {split.kind}.\nUse that again, or "
                "save a checkpoint and load it into a new module."
            )
        vars(self).update(split.parts)
        return True

    def _check_recorded(self, step: Step) -> None:
        calls = (node for node in step.graph.nodes if node.call and node.inputs)
        if self.context_parallel > 1 and not self._has_tokens:
            self._has_tokens = any(Axes.has_tokens(*n.inputs[0].spec[::2]) for n in calls)
            if not self._has_tokens:
                raise ShoalError(
                    f"context_parallel={self.context_parallel} splits a sample's tokens, but no "
                    "block takes ids (samples, tokens) or activations (samples, tokens, width) "
                    "first.\nTry strategy.context_parallel=1."
                )

    def teardown(self) -> None:
        """Leaves `DTensor`s on their device. Moving them fails if a view of one is still alive."""
        with replaced_attributes([(self.module, "cpu", lambda: None)] if self._weights else []):
            super().teardown()
