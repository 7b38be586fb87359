"""Runs consecutive layers on one micro-batch, with or without activation checkpointing.

Each layer has its own checkpoint. One checkpoint round a whole stage would recompute all of its
activations at once, and save nothing when only one micro-batch is in progress.

`torch.utils.checkpoint` alone is not enough either: it updates a layer's buffers twice, and fails
on a layer that overwrites its input.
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
    """Runs the layers `first`, `first + 1`, ... of a model, seeding each call.

    `precision` wraps forward passes only: autocast must be off in the backward pass.
    `recompute_context` wraps each checkpoint's recomputation. `before_layer` is called with the
    micro-batch before each layer runs.
    """

    def __init__(
        self,
        layers: Sequence[nn.Module],
        first: int,
        device: torch.device,
        precision: Context,
        recompute_context: Context = nullcontext,
        before_layer: Callable[[Microbatch], None] = lambda microbatch: None,
    ) -> None:
        self.layers = layers
        self.first = first
        self.device = device
        self.precision = precision
        self.recompute_context = recompute_context
        self.before_layer = before_layer
        self._depthwise = [depthwise_in(layer) if device.type == "cpu" else [] for layer in layers]
        self._depthwise_override = ForwardOverride(convolve)
        # What layers were seen to do on their first call. Until then the worst is assumed.
        self._overwrites_input: dict[Hashable, bool] = {}
        self._updates_buffers: dict[Hashable, bool] = {}

    def __call__(
        self,
        value: Any,
        microbatch: Microbatch,
        objective: Objective | None,
        recompute: bool = False,
    ) -> Any:
        """Returns the last layer's output or, given an objective, the micro-batch's scores."""
        calls = [partial(self._call, i, microbatch, None) for i in range(len(self.layers) - 1)]
        # The loss is inside the last layer's checkpoint, so that no micro-batch's logits are kept.
        calls.append(partial(self._call, len(self.layers) - 1, microbatch, objective))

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

    def _call(
        self, index: int, microbatch: Microbatch, objective: Objective | None, value: Any
    ) -> Any:
        self.before_layer(microbatch)
        reseed(derive_seed(microbatch.seed, self.first + index), self.device)
        with self.precision(), self._depthwise_override.on(self._depthwise[index]):
            output = self.layers[index](value)
            return output if objective is None else objective.score(output, microbatch)

    def _protect_input(self, key: Hashable, call: Callable[[Any], Any], value: Any) -> Any:
        """Runs `call` on a copy of `value`, unless it is known not to change its input in place.

        The input may be an autograd leaf, or be needed again for recomputation.
        """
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
        """Checkpoints one layer. It is recomputed on copies of its buffers, as they were before."""
        before = copy_buffers(layer.modules()) if self._updates_buffers.get(key, True) else []
        has_run = False

        def run(value: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return self._protect_input(key, call, value)
            with self.recompute_context(), scratch_buffers(before):
                return self._protect_input(key, call, value)

        output = checkpoint(
            run, value, use_reentrant=False, preserve_rng_state=False, early_stop=False
        )
        if key not in self._updates_buffers:
            unchanged = all(torch.equal(getattr(part, name), old) for part, name, old in before)
            self._updates_buffers[key] = not unchanged
        return output
