"""Runs a step on one micro-batch, and intercepts its calls of the model's blocks.

The step is the user's own code, so nothing of the model is replaced. Each call of a block is seeded
and, on request, checkpointed. A pipeline stage also decides whether the block runs at all.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.data.batches import Microbatch, tensors_in
from shoal.strategies.model.activation_checkpointing import (
    Checkpoint,
    Context,
    Habits,
    LossInCheckpoint,
)
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.compiling import CompiledBlocks
from shoal.strategies.model.depthwise import convolve, depthwise_in
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.model.transformers_tuning import tuned_attributes
from shoal.strategies.seeds import derive_seed, preserve_rng_state, reseed
from shoal.strategies.step.objective import Objective

_NOTHING = nullcontext()


class Observer(Protocol):
    """A function mode for the glue, which also stands between the step and its blocks."""

    stage: int

    def __enter__(self) -> Any: ...

    def __exit__(self, *exception: Any) -> Any: ...

    def on_block(self, block: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Returns `run(*args, **kwargs)`, or something in its place."""

    def skip_layers(self, input: Any) -> tuple[int, Any]:
        """How many of a sequence's first layers need not be called, and the next one's input."""


@dataclass
class _Pass:
    microbatch: Microbatch
    observer: Observer | None
    tail: LossInCheckpoint | None  # None without activation checkpointing
    objective: Objective
    calls: int = 0
    block: nn.Module | None = None  # the last that was called
    checkpoints: list[Checkpoint] = field(default_factory=list)
    copies: dict[Any, Any] = field(default_factory=dict)


class BlockRunner:
    """Runs passes through a model. Use `forward`, and the backward passes, within `intercepting`.

    `precision` wraps forward passes only: autocast must be off in the backward pass.
    `recompute_context` wraps each checkpoint's recomputation. `before_block` is called with the
    micro-batch before each block runs. `holding` wraps each block's call, given the block and
    whether it is compiled.
    """

    def __init__(
        self,
        blocks: Blocks,
        device: torch.device,
        precision: Context,
        recompute_context: Context = nullcontext,
        before_block: Callable[[Microbatch], None] = lambda microbatch: None,
        holding: Callable[[nn.Module, bool], Any] | None = None,
    ) -> None:
        self.blocks = blocks
        self.device = device
        self.precision = precision
        self.recompute_context = recompute_context
        self.before_block = before_block
        self._holding = holding
        is_tuned = device.type == "cpu" and blocks.compile is None
        self._depthwise = {b: depthwise_in(b) if is_tuned else [] for b in blocks.modules}
        self._depthwise_override = ForwardOverride(convolve)
        self._habits = Habits()
        self._overwrites_batch: dict[Hashable, bool] = {}
        self._last_block = blocks.modules[-1]
        self._pass: _Pass | None = None
        self._in_block = False
        self.compiled = CompiledBlocks(blocks)
        self._in_blocks = {part for parts in blocks.parts.values() for part in parts}
        self._changes = [
            *tuned_attributes(blocks.model),
            *(
                (block, compat.CALL_OVERRIDE, partial(self._on_call, block))
                for block in blocks.index
            ),
        ]
        if blocks.in_sequence and "forward" not in vars(blocks.model):
            self._changes.append((blocks.model, "forward", self._run_sequence))

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        head = self.blocks.head
        with (
            self.compiled.in_use(),
            replaced_attributes(self._changes),
            head.bypassing() if head else nullcontext(),
        ):
            yield

    def forward(
        self,
        objective: Objective,
        microbatch: Microbatch,
        recompute: bool = False,
        observer: Observer | None = None,
    ) -> Tensor | None:
        """Runs the objective on the micro-batch. Returns the tensor to call backward on, if any."""
        tail = LossInCheckpoint() if recompute and torch.is_grad_enabled() else None
        self._pass = current = _Pass(microbatch, observer, tail, objective)
        reseed(derive_seed(microbatch.seed, "step"), self.device)
        objective.before_pass(stage := observer.stage if observer else 0)
        state, in_blocks = objective.state, self._in_blocks
        try:
            with (
                self._protected(microbatch, objective.training) as given,
                state.around_pass(microbatch, stage, in_blocks) if state else _NOTHING,
                self.precision(),
                observer or _NOTHING,
                tail or _NOTHING,
            ):
                root = objective.run(given)
        finally:
            self._end_pass(current)
        self._last_block = self._last_block if current.block is None else current.block
        return objective.after_pass(objective, microbatch, root)

    def _end_pass(self, current: _Pass) -> None:
        self._pass = None
        current.copies.clear()
        for checkpoint in current.checkpoints:
            checkpoint.close()

    @contextmanager
    def _protected(self, microbatch: Microbatch, key: Hashable) -> Iterator[Microbatch]:
        """Yields a copy of the micro-batch, unless the step is known not to change it in place.

        Micro-batches are views of one batch, and a rank with several stages runs each again.
        """
        copies = self._overwrites_batch.get(key, True) or any(
            tensor.is_inference() != torch.is_inference_mode_enabled()
            for tensor in tensors_in(microbatch.input)
        )
        given = microbatch.mapped(torch.clone if copies else lambda tensor: tensor)
        tensors = tensors_in((given.input, given.target))
        versions = list(map(compat.version_counter, tensors))
        try:
            yield given
        finally:
            changed = versions != list(map(compat.version_counter, tensors))
            self._overwrites_batch[key] = self._overwrites_batch.get(key, False) or changed

    @compat.disable_dynamo
    def _run_sequence(self, input: Any) -> Any:
        """The `forward` of a plain `nn.Sequential`, which has no glue for a stage to replay."""
        model, layers, current = self.blocks.model, self.blocks.modules, self._pass
        is_as_found = tuple(compat.children_table(model).values()) == layers
        if current is None or current.calls or not is_as_found:
            return nn.Sequential.forward(model, input)  # type: ignore[arg-type]
        with glue.outside_glue():
            current.objective.note_call(self.blocks.names[0], glue.operands([input]))
            if current.observer is not None:
                current.calls, input = current.observer.skip_layers(input)
            for layer in layers[current.calls :]:
                seed = derive_seed(current.microbatch.seed, current.calls)
                input = self._call_in_pass(current, layer, seed, (input,), {})
        return input

    @compat.disable_dynamo
    def _on_call(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_block:
            return self.compiled.calls[block](*args, **kwargs)
        with glue.outside_glue():
            if (current := self._pass) is not None and self.blocks.in_sequence:
                seed = derive_seed(current.microbatch.seed, current.calls)
            else:
                # A seed that follows from the generator's is the same when the model's own
                # checkpoint calls the block again, outside any pass.
                seed = derive_seed(torch.initial_seed(), "block")
            if current is None:
                output = self.run_block(block, seed, None, *args, **kwargs)
            else:
                current.objective.note_call(self.blocks.name_of(block), glue.operands(args, kwargs))
                output = self._call_in_pass(current, block, seed, args, kwargs)
            if not self.blocks.in_sequence:  # the glue draws the same where the block is skipped
                reseed(derive_seed(seed, "glue"), self.device)
            return output

    def _call_in_pass(
        self, current: _Pass, block: nn.Module, seed: int, args: Any, kwargs: Any
    ) -> Any:
        current.calls, current.block = current.calls + 1, block
        run = partial(self.run_block, block, seed, current.microbatch)
        if current.tail is not None:
            current.tail.checkpoint = None
            if torch.is_grad_enabled():
                run = partial(self._checkpointed, current, block, run)
        if current.observer is None:
            return run(*args, **kwargs)
        return current.observer.on_block(block, run, args, kwargs)

    def _checkpointed(
        self, current: _Pass, block: nn.Module, run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        name, parts = self.blocks.name_of(block), self.blocks.parts[block]
        checkpoint = Checkpoint(
            name, parts, self.device, self._habits, current.copies, self._recomputing
        )
        current.checkpoints.append(checkpoint)
        if current.tail is not None and block is self._last_block:
            current.tail.checkpoint = checkpoint
        return checkpoint.run(run, *args, **kwargs)

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        # Within a pass, the step is taking a gradient of its own, and goes on afterwards.
        keeps_rng = nullcontext() if self._pass is None else preserve_rng_state(self.device)
        with self.recompute_context(), self.precision(), keeps_rng:
            yield

    def run_block(
        self,
        block: nn.Module,
        seed: int,
        microbatch: Microbatch | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Calls the block as the model would, without activation checkpointing."""
        if microbatch is not None:
            self.before_block(microbatch)
        reseed(seed, self.device)
        outer, self._in_block = self._in_block, True
        is_compiled, depthwise = block in self.compiled.modules, self._depthwise[block]
        state = self._pass.objective.state if self._pass and not is_compiled else None
        tracker = state.following(self.blocks.parts[block]) if state else None
        try:
            if not (self._holding or depthwise or tracker):
                return self.compiled.calls[block](*args, **kwargs)
            with (
                self._holding(block, is_compiled) if self._holding else _NOTHING,
                self._depthwise_override.on(depthwise),
                tracker or _NOTHING,
            ):
                return self.compiled.calls[block](*args, **kwargs)
        finally:
            self._in_block = outer
            torch.clear_autocast_cache()  # or the pass would hold a copy of every weight
