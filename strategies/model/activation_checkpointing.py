"""Runs consecutive layers on one chunk, keeping or dropping their activations.

A checkpoint round a whole stage rebuilds all of its activations at once, and saves nothing with one
chunk in flight, so each layer has its own. `torch.utils.checkpoint` alone is not enough either: it
updates a layer's buffers twice, and fails on a layer that overwrites its input.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shoal.strategies import compat
from shoal.strategies.cpu.depthwise import convolve, depthwise_in
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.step.batches import Microbatch, tensors_in
from shoal.strategies.step.metrics import Objective
from shoal.strategies.step.seeds import derive_seed, reseed

Context = Callable[[], AbstractContextManager[Any]]
Buffers = list[tuple[nn.Module, str, Tensor]]


def copy_buffers(modules: Iterable[nn.Module]) -> Buffers:
    return [
        (module, name, buffer.clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
    ]


@contextmanager
def scratch_buffers(copies: Buffers) -> Iterator[None]:
    """Runs the block on `copies`, and leaves the modules' own buffers as they are."""
    originals = [getattr(module, name) for module, name, _ in copies]
    for module, name, copy in copies:
        setattr(module, name, copy)
    try:
        yield
    finally:
        for (module, name, _), original in zip(copies, originals, strict=True):
            setattr(module, name, original)


class LayerRunner:
    """Layers `first`, `first + 1`, ... of a model.

    `precision` wraps forward passes only: autocast must be off in the backward pass.
    `replaying` wraps each recomputation. `entering` hears of the chunk before each layer's call.
    """

    def __init__(
        self,
        layers: Sequence[nn.Module],
        first: int,
        device: torch.device,
        precision: Context,
        replaying: Context = nullcontext,
        entering: Callable[[Microbatch], None] = lambda chunk: None,
    ) -> None:
        self.layers = layers
        self.first = first
        self.device = device
        self.precision = precision
        self.replaying = replaying
        self.entering = entering
        self._depthwise = [depthwise_in(layer) if device.type == "cpu" else [] for layer in layers]
        self._convolving = ForwardOverride(convolve)
        # What layers were seen to do on their first call. Until then the worst is assumed.
        self._overwrites_input: dict[Hashable, bool] = {}
        self._updates_buffers: dict[Hashable, bool] = {}

    def __call__(
        self, value: Any, chunk: Microbatch, objective: Objective | None, recompute: bool = False
    ) -> Any:
        """The last layer's output or, given an objective, the chunk's scores."""
        calls = [partial(self._call, i, chunk, None) for i in range(len(self.layers) - 1)]
        # The loss shares the last layer's checkpoint, or it would keep every chunk's logits.
        calls.append(partial(self._call, len(self.layers) - 1, chunk, objective))

        def run_all(value: Any) -> Any:
            for call in calls:
                value = call(value)
            return value

        if not torch.is_grad_enabled():
            return run_all(value)
        modes = tuple(tuple(part.training for part in layer.modules()) for layer in self.layers)
        if not recompute:
            return self._protect_input(("all", modes), run_all, value)
        for i, call in enumerate(calls):
            value = self._checkpoint((i, modes[i]), self.layers[i], call, value)
        return value

    def _call(self, index: int, chunk: Microbatch, objective: Objective | None, value: Any) -> Any:
        self.entering(chunk)
        reseed(derive_seed(chunk.seed, self.first + index), self.device)
        with self.precision(), self._convolving.on(self._depthwise[index]):
            output = self.layers[index](value)
            return output if objective is None else objective.score(output, chunk)

    def _protect_input(self, key: Hashable, call: Callable[[Any], Any], value: Any) -> Any:
        """Calls on a copy if `call` works in place: the input is a leaf, or is needed again."""
        if not self._overwrites_input.get(key, True):
            return call(value)
        value = apply_to_collection(value, Tensor, torch.clone)
        versions = [(tensor, compat.version_counter(tensor)) for tensor in tensors_in(value)]
        output = call(value)
        self._overwrites_input.setdefault(
            key, any(compat.version_counter(t) != was for t, was in versions)
        )
        return output

    def _checkpoint(
        self, key: Hashable, layer: nn.Module, call: Callable[[Any], Any], value: Any
    ) -> Any:
        before = copy_buffers(layer.modules()) if self._updates_buffers.get(key, True) else []
        has_run = False

        def run(value: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return self._protect_input(key, call, value)
            with self.replaying(), scratch_buffers(before):
                return self._protect_input(key, call, value)

        output = checkpoint(
            run, value, use_reentrant=False, preserve_rng_state=False, early_stop=False
        )
        if key not in self._updates_buffers:
            unchanged = all(torch.equal(getattr(part, name), old) for part, name, old in before)
            self._updates_buffers[key] = not unchanged
        return output
