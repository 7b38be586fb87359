"""Stands between a step and the model's blocks, without replacing any module."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.containers import map_tensors, tensors_in
from shoal.strategies.graph import fused_head
from shoal.strategies.graph.calls import (
    BlockCall,
    Calls,
    Trials,
    has_inner_hooks,
    settings_among,
)
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.nodes import Value
from shoal.strategies.graph.recorder import Recorder
from shoal.strategies.graph.trial import Cuts, Outputs
from shoal.strategies.model.blocks import Blocks, blocks_within
from shoal.strategies.model.compiling import compiled
from shoal.strategies.model.forward_override import has_own_forward
from shoal.strategies.model.linear_cross_entropy import differentiate
from shoal.strategies.rules.placements import WHOLE, Piece, Rows

_OPEN: Any = object()


class _Call(partial[Any]):
    def __deepcopy__(self, memo: Any) -> None:
        """A copy of a block is called as usual. torch sees to that for all but RNNs."""


class Interception:
    """Intercepts the calls of blocks in every step of a run. It is idle without a `recorder`."""

    def __init__(self, blocks: Blocks, trials: Trials | None = None) -> None:
        self.blocks, self.trials = blocks, trials or Trials()
        self._heads = set(fused_head.heads_in(blocks.model))
        compiles = self._heads and blocks.compile is not None
        self._compiled_loss = compiled(differentiate, "the loss", blocks) if compiles else None
        self._holds_head = {
            part
            for part in blocks.model.modules()
            if not self._heads.isdisjoint(list(part.modules())[1:]) and not compat.compiler_of(part)
        }
        self._holds_lazy = {  # a lazy layer draws its weights as the glue would
            part
            for layer in blocks.model.modules()
            if any(hasattr(hook, "draws_weights") for hook in compat.hook_tables(layer)[1].values())
            for part in blocks.model.modules()
            if layer in list(part.modules())[1:]
        }
        self._names = {part: name for name, part in blocks.model.named_modules()}
        self._overrides: dict[nn.Module, Callable[..., Any]] = {}
        self._recorder: Recorder | None = None

    def _override(self, block: nn.Module) -> tuple[nn.Module, str, Any]:
        """It is the same object in every step, so that a block's attributes stay the same."""
        if block not in self._overrides:
            self._overrides[block] = _Call(self._on_call, block, compat.call_of(block))
        return block, compat.CALL_OVERRIDE, self._overrides[block]

    @contextmanager
    def installed(self, recorder: Recorder | None = None) -> Iterator[None]:
        """Wraps a step: its recording, and the passes that run it."""
        with ExitStack() as self._stack:
            self._stack.enter_context(replaced_attributes(map(self._override, self.blocks.index)))
            self._stack.callback(vars(self).update, _recorder=None, _calls=None)
            if recorder is not None:
                self._recorder, self._calls = (
                    recorder,
                    Calls(recorder.graph, recorder.host, self.trials),
                )
            self._opened: set[nn.Module] = set()
            self.outer: nn.Module | None = None  # the outermost block that is open
            self._within = 0
            self.called: list[nn.Module] = []  # a block for each call
            self.layers: list[nn.Module] = []
            yield

    @compat.disable_dynamo
    def _on_call(self, block: nn.Module, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._recorder is None or Lazy.record is None:
            return usual(*args, **kwargs)
        if not compat.has_hooks(block):
            return self._forward(block, args, kwargs)
        own = vars(block).get("forward")

        def forward(*args: Any, **kwargs: Any) -> Any:
            vars(block).pop("forward") if own is None else vars(block).update(forward=own)
            return self._forward(block, args, kwargs)

        with replaced_attributes([(block, "forward", forward)]):  # its hooks are glue
            return compat.call_with_hooks(block)(*args, **kwargs)

    def _layer_for(self, block: nn.Module, arguments: Any) -> int:
        """In a trace, a call joins an earlier layer of its block if its inputs can get there.

        So an encoder that is called on two texts is cut once, and no rank holds all of it.
        """
        assert self._recorder is not None
        if self._recorder.host.is_tracing and not self.blocks.by_calls and block in self.layers:
            values = (each.value for each in tensors_in(arguments) if type(each) is Lazy)
            start = max((v.home + 1 for v in values if v.is_anchored and v.real is None), default=0)
            if block in self.layers[start:]:
                return self.layers.index(block, start)
        self.layers.append(block)
        return len(self.layers) - 1

    def _forward(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        recorder, outer = self._recorder, self.outer
        assert recorder is not None
        if outer is None:
            recorder.graph.layer, self._within = self._layer_for(block, [*args, kwargs]), 0
            self.called.append(block)
        self._within += outer is not None
        with recorder.suspended():
            if (result := self._record(recorder, block, args, kwargs)) is not _OPEN:
                return result
        if block not in self._opened:
            self._opened.add(block)
            self._stack.enter_context(
                replaced_attributes(map(self._override, blocks_within(block)))
            )
        self.outer = block if outer is None else outer
        try:
            return block.forward(*args, **kwargs)
        finally:
            self.outer = outer

    def _record(self, recorder: Recorder, block: nn.Module, args: Any, kwargs: Any) -> Any:
        host, graph = recorder.host, recorder.graph
        number = (len(self.called) - 1, self._within)[: 1 + bool(self._within)]
        name, tensors = self._names.get(block) or type(block).__name__, tensors_in([*args, kwargs])
        finds_head = self.blocks.fuses_head or not host.is_immediate  # to spare it a trial
        is_head = finds_head and block in self._heads and len(args) == 1
        is_head = is_head and not has_own_forward(block)
        if finds_head and block in self._holds_head:
            return _OPEN
        if block in self._holds_lazy and has_inner_hooks(self.trials.state_of(block)):
            return _OPEN
        if host.is_immediate and not is_head:
            if lazies := [each.value for each in tensors if type(each) is Lazy]:
                recorder.force(lazies, f"the call of {name}")
                args, kwargs = map_tensors(recorder.lazily, (args, kwargs))
            return host.run_now(block, number, args, kwargs)
        recorder.refuse_transform(f"calls {name}")
        state = self.trials.state_of(block)
        call = BlockCall(block, name, state, number, compat.autocast_dtype(host.device))
        settings = settings_among(args, kwargs, graph.samples)
        has_others = not host.is_immediate and any(
            id(p[2]) not in host.weights for p in state.parameters
        )
        if settings is None or state.is_glue or has_others or has_inner_hooks(state):
            return _OPEN
        statistics = [(norm, own) for norm in state.norms for own in norm.buffers(False)]
        for buffer in (own for norm, own in statistics if not norm.training):
            recorder.before_reading(buffer)
        if (found := self._values(recorder, call, tensors)) is None:
            return _OPEN
        values, stage = found
        if is_head := is_head and fused_head.has_whole_rows(values[0]):
            placed = _linear_outputs(call, values[0], host.dtype_of(block.get_parameter("weight")))
        elif (placed := self._calls.find(call, args, kwargs, values, settings, stage)) is None:  # type: ignore[assignment]
            return _OPEN
        written = [tensors[i] for i in placed[2].written]
        if not all(
            type(x) is Lazy and x.resolved is None and x.aliases.alive() == [x] for x in written
        ):
            return _OPEN
        node = self._calls.add(call, args, kwargs, values, placed, stage)
        recorder.statistics |= {compat.storage_id(x): x for norm, x in statistics if norm.training}
        node.is_checkpointed = recorder.autograd.is_checkpointing
        if is_head and self.blocks.fuses_head:
            node.head = [recorder.value_of(weight) for _, _, weight in state.parameters]
            node.compiled_loss = None if host.is_tracing else self._compiled_loss
        outputs = iter(node.outputs)
        result = map_tensors(lambda _: Lazy(next(outputs)), placed[2].template)
        for lazy, value in zip(written, outputs, strict=True):
            lazy.bind(value)  # type: ignore[attr-defined]
        return result

    def _values(
        self, recorder: Recorder, call: BlockCall, tensors: list[Tensor]
    ) -> tuple[list[Value], int] | None:
        """The arguments' values, and the call's stage. Forces those that cannot get there."""
        values = list(map(recorder.value_of, tensors))
        lowest = max((value.home for value in values), default=0)
        stage = recorder.host.stage_for(call.block, self.outer, lowest)
        late = [
            value
            for value in values
            if not (value.placement is WHOLE or getattr(value.placement, "counts", 0) is None)
            or (stage is None and value.home)
        ]
        if not late:
            return None if stage is None else (values, stage)
        real = dict(zip(late, recorder.force(late, f"the call of {call.name}"), strict=True))
        pairs = zip(values, tensors, strict=True)
        return self._values(recorder, call, [real.get(value, tensor) for value, tensor in pairs])


def _linear_outputs(
    call: BlockCall, input: Value, dtype: torch.dtype
) -> tuple[Cuts, Cuts, Outputs]:
    """What a trial would find of a head. That would make the logits, which may be very large."""
    rows = input.placement if type(input.placement) is Rows else None
    shape = *input.shape_in(Piece.whole(1))[:-1], call.block.get_parameter("weight").shape[0]
    dtype = dtype if dtype == torch.float64 else call.autocast or dtype
    grad = torch.is_grad_enabled() and (input.requires_grad or any(call.state.trainable))
    cast = list(range(len(call.state.tensors)))
    output = shape, tuple(range(len(shape))), dtype, input.spec.device.type == "cpu", grad
    return [rows], [rows], Outputs(torch.empty(0), [output], [], False, [[]], cast)
