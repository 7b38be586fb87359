"""Decides which ranks hold each part of a module, and frees the rest on this rank.

A rank keeps the module's whole structure, so that names, `configure_optimizers` and the numbering
of an optimizer's state are those of the unsplit model. Other ranks' tensors are merely empty.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import like, materialize, replace_contents
from shoal.strategies.pipeline.mesh import ProcessMesh


class _RemoteLayerGuard:
    """A hook that raises if a layer held by another rank, and so empty here, is run or saved."""

    def __init__(self, name: str, position: int) -> None:
        self.name, self.position, self.enabled = name, position, True

    def __call__(self, *args: Any) -> None:
        if self.enabled:
            raise ShoalError(
                f"Layer {self.name} lives on rank {self.position} of the pipeline, and is empty "
                "here.\nTo use the whole model, call trainer.save_checkpoint(path) on every rank, "
                "and load that file into a new module."
            )


def is_split(module: nn.Module) -> bool:
    """Whether a `Partition` has already emptied some of the module's layers."""
    hooks = (hook for part in module.modules() for hook in compat.forward_pre_hooks(part))
    return any(isinstance(hook, _RemoteLayerGuard) for hook in hooks)


def own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def outside_layers(module: nn.Module, layers: Sequence[nn.Module]) -> nn.ModuleList:
    """Returns childless proxies of the modules in no layer, such as a loss with its own weights.

    They share the originals' tensors, so moving or materialising them does that to the originals.
    """
    inside = {part for layer in layers for part in layer.modules()}
    outside = (part for part in module.modules() if part not in inside)
    return nn.ModuleList(map(compat.without_children, outside))


class Partition:
    """Materialises this rank's layers, and empties the tensors of all the others.

    `positions[i]` is the pipeline rank of layer `i`. Modules in no layer go with the last layer.
    """

    def __init__(
        self, module: nn.Module, layers: nn.Sequential, positions: Sequence[int], mesh: ProcessMesh
    ) -> None:
        self._module = module
        self._mesh = mesh
        owners: dict[nn.Module, set[int]] = defaultdict(set)
        for layer, position in zip(layers, positions, strict=True):
            for part in layer.modules():
                owners[part].add(position)
        inside = set(owners)
        self._owners = {part: owners.get(part, {positions[-1]}) for part in module.modules()}

        tensors: dict[Tensor, set[int]] = defaultdict(set)
        for part, where in self._owners.items():
            for tensor in own_tensors(part):
                tensors[tensor] |= where
        in_layers = {tensor for part in inside for tensor in own_tensors(part)}
        self._emptied: list[nn.Parameter] = []
        for tensor, where in tensors.items():
            if mesh.position not in where and tensor in in_layers:
                # As many dimensions as before: optimizers often group parameters by that.
                empty = torch.zeros((0,) * tensor.dim(), dtype=tensor.dtype)
                replace_contents(tensor, like(tensor, empty))
                if isinstance(tensor, nn.Parameter):
                    self._emptied.append(tensor)
        materialize(module)

        self._guards = []
        for name, part in layers.named_modules():
            if part in inside and own_tensors(part) and mesh.position not in owners[part]:
                guard = _RemoteLayerGuard(name, min(owners[part]))
                part.register_forward_pre_hook(guard)
                part.register_state_dict_pre_hook(guard)
                self._guards.append(guard)

        parameters = {p: tuple(sorted(tensors[p])) for p in module.parameters()}
        self.held = {p for p, where in parameters.items() if mesh.position in where}
        # Each parameter is counted, and saved, by just one of the ranks that hold it.
        self.primary = {
            p for p, where in parameters.items() if where[0] == mesh.position and mesh.replica == 0
        }
        # The parameters that have copies on several ranks, keyed by the positions that hold them.
        self.shared = {
            held_by: [p for p, other in parameters.items() if other == held_by]
            for held_by in sorted(set(parameters.values()))
            if len(held_by) * mesh.replicas > 1
        }

    def holds_key(self, key: str) -> bool:
        """Whether this rank holds the entry of the module's state dict with that key."""
        path = key.split(".")[:-1]
        part: Any = self._module
        while path and (child := compat.child_modules(part).get(path.pop(0))) is not None:
            part = child
        return self._mesh.position in self._owners.get(part, {self._mesh.position})

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """Lets `state_dict` be called within the block, although other ranks' layers are empty."""
        for guard in self._guards:
            guard.enabled = False
        try:
            yield
        finally:
            for guard in self._guards:
                guard.enabled = True

    def buffers(self) -> list[Tensor]:
        """The buffers that this rank holds."""
        held = (part for part, where in self._owners.items() if self._mesh.position in where)
        return [buffer for part in held for buffer in part.buffers(recurse=False)]

    def refuse_foreign_grads(self) -> None:
        """Raises if a parameter that this rank does not hold has been given a gradient."""
        for parameter in self._emptied:
            if parameter.grad is not None:
                name = next(n for n, p in self._module.named_parameters() if p is parameter)
                raise ShoalError(
                    f"{name} is used outside its own layer, on a rank that does not hold it.\n"
                    "To share a weight, assign it to both modules (b.weight = a.weight). To "
                    "penalise weights, use the optimizer's weight decay."
                )
