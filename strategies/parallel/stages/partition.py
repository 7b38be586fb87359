"""Decides which ranks hold each part of a module, and frees the rest on this rank.

A rank keeps the module's whole structure, so that names, `configure_optimizers` and the numbering
of an optimizer's state are those of the unsplit model. Other ranks' weights are `Absent`, and so
are their BatchNorm statistics. Every rank has all other buffers, which only the glue may change.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.model.blocks import METRIC_TYPES, Blocks
from shoal.strategies.model.deferred_init import (
    like,
    named_tensors,
    own_attributes,
    own_tensors,
)
from shoal.strategies.parallel.copies import is_first_copy
from shoal.strategies.parallel.layout import Layout
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.stages.absent import Absent, Origin
from shoal.strategies.parallel.stages.layers import Layers
from shoal.strategies.parallel.stages.sharing import Sharing


class Partition:
    """Materialises this rank's weights, and empties all the others.

    `make` does the first, and returns the parameters that it has replaced, each with its new one.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: Blocks,
        layers: Layers,
        balance: Sequence[int],
        layout: Layout,
        mesh: Mesh,
        make: Callable[[], list[tuple[Tensor, Tensor]]],
    ) -> None:
        self._module, self._position, self._ranks = module, mesh.index("stage"), layout.ranks
        stage_of = [stage for stage, count in enumerate(balance) for _ in range(count)]
        positions = list(map(layout.rank_of, stage_of))
        of_blocks = layers.of_blocks(blocks)
        # The stage of each call of a block, in their order.
        self.calls = {block: [stage_of[i] for i in own] for block, own in of_blocks.items()}
        holders = layers.holders(module, blocks)
        where = {tensor: {positions[i] for i in own} for tensor, own in holders.items()}
        for part in module.modules():
            everywhere: list[Tensor] = (
                [*part.parameters()] if isinstance(part, METRIC_TYPES) else []
            )
            everywhere += [] if isinstance(part, compat.BatchNormBase) else part.buffers(False)
            where |= {tensor: set(positions) for tensor in everywhere}
        # By module, and by module and attribute: moving a module replaces its buffers.
        self._owners: dict[Any, set[int]] = {}
        for block, own in of_blocks.items():
            for part in blocks.parts[block]:
                self._owners.setdefault(part, set()).update(positions[i] for i in own)
        self._note_places(where, blocks)
        self._replace_others(where)
        where |= {new: where[old] for old, new in make()}
        self._layout, self._mesh = layout, mesh
        self.sharing = Sharing(self._origins, mesh)
        self._list_holders(blocks, where)

    def follow(self, blocks: Blocks) -> None:
        """Takes on new parts of the module. A tensor's holders are the ranks that have its values.

        So all hold a new layer, and a copy of a layer stays with the original. For every rank.
        """
        tensors = [tensor for _, tensor in named_tensors(self._module)]
        by_rank = self._mesh.gather_objects([not isinstance(x, Absent) for x in tensors])
        by_stage = (by_rank[self._mesh.neighbour("stage", i)] for i in range(self._ranks))
        where = {
            tensor: set(compress(range(self._ranks), held))
            for tensor, *held in zip(tensors, *by_stage, strict=True)
        }
        self._note_places(where, blocks)
        for block in blocks.index:
            holders = set(range(self._ranks)).intersection(
                *(where[x] for _, x in named_tensors(block))
            )
            self._owners |= {
                part: holders for part in blocks.parts[block] if part not in self._owners
            }
        self._list_holders(blocks, where)

    def _list_holders(self, blocks: Blocks, where: dict[Tensor, set[int]]) -> None:
        module, layout, mesh = self._module, self._layout, self._mesh
        for part in {module, *blocks.outside, *blocks.index}:
            if not isinstance(part, (torch.jit.ScriptModule, *METRIC_TYPES)):
                self.sharing.watch_calls_of(part)
        self._stages = {
            ranks: frozenset(s for s in range(layout.stages) if layout.rank_of(s) in ranks)
            for ranks in {*map(frozenset, self._owners.values())}
        }
        parameters = {p: tuple(sorted(where[p])) for p in module.parameters()}
        self._of_parameters = {p: self._stages[frozenset(own)] for p, own in parameters.items()}
        self.held = {p for p, ranks in parameters.items() if self._position in ranks}
        # Each value is counted by just one of the ranks that hold it.
        self.primary = {
            p
            for p, own in parameters.items()
            if own[0] == self._position and is_first_copy(p, mesh)
        }
        # The parameters that have copies on several ranks, keyed by the positions that hold them.
        self.shared = {
            held_by: [p for p, other in parameters.items() if other == held_by]
            for held_by in sorted(set(parameters.values()))
            if len(held_by) * mesh.world_size > layout.ranks
        }

    def _note_places(self, where: dict[Tensor, set[int]], blocks: Blocks) -> None:
        names = {part: name for name, part in self._module.named_modules()}
        names |= {part: name for name, part in blocks.model.named_modules()}
        origins: dict[Tensor, Origin] = {}
        self._places: list[tuple[nn.Module, str, Origin]] = []
        for part in self._module.modules():
            for key, tensor in own_tensors(part):
                self._owners[part, key] = where[tensor]
                name = f"{names[part]}.{key}".lstrip(".")
                origin = origins.setdefault(tensor, Origin(name, frozenset(where[tensor])))
                self._places.append((part, key, origin))
                if isinstance(tensor, Absent):
                    tensor.origin = replace(origin)

    def _replace_others(self, where: dict[Tensor, set[int]]) -> None:
        placeholders: dict[Tensor, Tensor] = {}
        for part, key, origin in self._places:
            if self._position not in origin.holders:
                if (tensor := getattr(part, key)) not in placeholders:
                    placeholders[tensor] = like(tensor, Absent(tensor, replace(origin), "cpu"))
                    vars(placeholders[tensor]).update(own_attributes(tensor))
                setattr(part, key, placeholders[tensor])
        self.replaced = list(placeholders.items())  # the user's code may still refer to them
        for tensor, placeholder in self.replaced:
            where[placeholder], tensor.data = where[tensor], tensor.new_empty(0)

    def _origins(self) -> dict[int, Origin]:
        return {id(getattr(part, key, None)): origin for part, key, origin in self._places}

    def stages_of(self, tensor: Tensor) -> frozenset[int] | None:
        """The stages whose ranks hold a parameter, or a buffer of a BatchNorm layer."""
        if (found := self._of_parameters.get(tensor)) is not None:  # type: ignore[call-overload]
            return found
        owners = (
            part for part in self._module.modules() if any(b is tensor for b in part.buffers(False))
        )
        return self.stages_of_module(next(owners, self._module))

    def stages_of_module(self, part: nn.Module) -> frozenset[int] | None:
        """None for a module that is in no block."""
        return self._stages[frozenset(self._owners[part])] if part in self._owners else None

    def is_shared(self, part: nn.Module) -> bool:
        """Whether several of the pipeline's ranks call the module."""
        return len(self._owners.get(part, ())) > 1

    def holds_key(self, key: str) -> bool:
        """Whether this rank holds the entry of the module's state dict with that key."""
        *path, name = key.split(".")
        part: Any = self._module
        while path and (child := compat.children_table(part).get(path.pop(0))) is not None:
            part = child
        owners = self._owners.get((part, name)) or self._owners.get(part, {self._ranks - 1})
        return self._position in owners

    def buffers(self) -> list[Tensor]:
        """The buffers that this rank holds."""
        named = self._module.named_buffers(remove_duplicate=False)
        return [buffer for name, buffer in named if self.holds_key(name)]
