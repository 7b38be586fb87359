"""Decides which ranks hold each part of a module, and frees the rest on this rank.

A rank keeps the module's whole structure, so that names, `configure_optimizers` and the numbering
of an optimizer's state are those of the unsplit model. Other ranks' tensors are `Absent`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.deferred_init import like, materialize, own_attributes, own_tensors
from shoal.strategies.parallel.mesh import ProcessMesh
from shoal.strategies.parallel.stages.absent import Absent, Origin
from shoal.strategies.parallel.stages.layers import Outline
from shoal.strategies.step.torchmetrics_calls import METRIC_TYPES


class _RemoteLayerGuard:
    """A hook that raises if a layer held by another rank, and so empty here, is run."""

    def __init__(self, name: str, position: int, lifted: list[bool]) -> None:
        self.name, self.position, self._lifted = name, position, lifted

    def __call__(self, *args: Any) -> None:
        if self._lifted:
            return
        fix = (
            "To use the whole model, call trainer.save_checkpoint(path) on every rank, and load "
            "that file into a new module."
        )
        if compat.in_backward_pass():
            fix = "Turn off the model's own activation checkpointing, and try checkpoint=always."
        raise ShoalError(
            f"Layer {self.name} lives on rank {self.position} of the pipeline, and is empty "
            f"here.\n{fix}"
        )


def is_split(module: nn.Module) -> bool:
    """Whether a `Partition` has already emptied some of the module's layers."""
    hooks = (hook for part in module.modules() for hook in compat.forward_pre_hooks(part))
    return any(isinstance(hook, _RemoteLayerGuard) for hook in hooks)


class Partition:
    """Materialises this rank's weights, and empties all the others.

    `positions[i]` is the pipeline rank of layer `i`. Buffers in no block, and metrics, stay whole.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: Blocks,
        outline: Outline,
        positions: Sequence[int],
        mesh: ProcessMesh,
    ) -> None:
        self._module = module
        self._mesh = mesh
        self._lifted: list[bool] = []
        holders = outline.holders(module, blocks)
        where = {tensor: {positions[i] for i in layers} for tensor, layers in holders.items()}
        for metric in (part for part in module.modules() if isinstance(part, METRIC_TYPES)):
            where |= {
                tensor: set(positions) for tensor in (*metric.parameters(), *metric.buffers())
            }
        # By module, and by module and attribute: moving a module replaces its buffers.
        self._owners: dict[Any, set[int]] = {}
        for block, layers in outline.layers_of(blocks).items():
            for part in blocks.parts[block]:
                self._owners.setdefault(part, set()).update(positions[i] for i in layers)
        self._replace_others(where, blocks)
        materialize(module)

        parameters = {p: tuple(sorted(where[p])) for p in module.parameters()}
        self.held = {p for p, ranks in parameters.items() if mesh.position in ranks}
        self.absent = {id(p): name for name, p in module.named_parameters() if p not in self.held}
        # Each parameter is counted, and saved, by just one of the ranks that hold it.
        self.primary = {
            p for p, ranks in parameters.items() if ranks[0] == mesh.position and mesh.replica == 0
        }
        # The parameters that have copies on several ranks, keyed by the positions that hold them.
        self.shared = {
            held_by: [p for p, other in parameters.items() if other == held_by]
            for held_by in sorted(set(parameters.values()))
            if len(held_by) * mesh.replicas > 1
        }

    def _replace_others(self, where: dict[Tensor, set[int]], blocks: Blocks) -> None:
        names = {part: name for name, part in self._module.named_modules()}
        names |= {part: name for name, part in blocks.model.named_modules()}
        stand_ins: dict[Tensor, Tensor] = {}
        for part in self._module.modules():
            self._owners |= {(part, key): where[tensor] for key, tensor in own_tensors(part)}
            foreign = [
                (key, tensor)
                for key, tensor in own_tensors(part)
                if self._mesh.position not in where[tensor]
                and (part in self._owners or isinstance(tensor, nn.Parameter))
            ]
            if foreign:
                name, holder = names[part] or type(part).__name__, min(where[foreign[0][1]])
                part.register_forward_pre_hook(_RemoteLayerGuard(name, holder, self._lifted))
            for key, tensor in foreign:
                if tensor not in stand_ins:
                    origin = Origin(f"{names[part]}.{key}".lstrip("."), min(where[tensor]))
                    stand_ins[tensor] = like(tensor, Absent(tensor, origin, "cpu"))
                    vars(stand_ins[tensor]).update(own_attributes(tensor))
                setattr(part, key, stand_ins[tensor])
        for tensor, stand_in in stand_ins.items():
            where[stand_in] = where[tensor]
            tensor.data = tensor.new_empty(0)  # the user's code may still refer to it

    def is_shared(self, part: nn.Module) -> bool:
        """Whether several of the pipeline's ranks call the module."""
        return len(self._owners.get(part, ())) > 1

    def holds_key(self, key: str) -> bool:
        """Whether this rank holds the entry of the module's state dict with that key."""
        *path, name = key.split(".")
        part: Any = self._module
        while path and (child := compat.children_table(part).get(path.pop(0))) is not None:
            part = child
        owners = self._owners.get((part, name)) or self._owners.get(part, {self._mesh.ranks - 1})
        return self._mesh.position in owners

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """Lets modules be called within the block, although their tensors are empty."""
        self._lifted.append(True)
        try:
            yield
        finally:
            self._lifted.pop()

    def buffers(self) -> list[Tensor]:
        """The buffers that this rank holds."""
        named = self._module.named_buffers(remove_duplicate=False)
        return [buffer for name, buffer in named if self.holds_key(name)]
