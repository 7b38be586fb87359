"""One stage's part of a step: replay the transcript, run the stage's own blocks, and stop.

    stage 0   embed  block0 | stop
    stage 1   .....  ...... | block1  block2 | stop          . replayed: nothing is computed
    stage 2   .....  ...... | ......  ...... | head  loss

While replaying, derived tensors are placeholders full of NaN, so that a mistake cannot pass for a
result. At the cut, those that were received get their values and their place in the autograd graph.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.attributes import Snapshot, containers_of
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.parallel.stages.layers import Outline
from shoal.strategies.pipeline import transcript
from shoal.strategies.pipeline.transcript import Event, Ref, Slot, Surroundings, Transcriber

_USE_DDP = "Try strategy=ddp (DataParallelStrategy)"


class Cut(BaseException):
    """Ends a stage's run of the step. It is no `Exception`, so that the step cannot catch it."""


class Note(NamedTuple):
    """What crosses a cut beside the tensors: the transcript, and which tensors they are."""

    events: list[Event]
    refs: list[Ref]


class Handoff(NamedTuple):
    note: Note | None  # None if the step has ended on an earlier stage
    tensors: Sequence[Tensor] = ()


@dataclass
class StagePlan:
    """What all of a stage's passes share."""

    index: int
    last_layer: int
    is_last: bool
    blocks: Blocks
    outline: Outline
    stages_of: Mapping[nn.Module, Sequence[int]]  # each block's stage, for each of its calls
    runnable: Container[nn.Module]  # the blocks whose weights this rank holds
    device: torch.device
    trusts_scout: bool  # or else every derived tensor that is still alive crosses the cut
    absent: Mapping[int, str]  # the names of other ranks' weights, by their ids
    buffers: Container[int] = ()
    surroundings: dict[nn.Module, Surroundings] = field(default_factory=dict)


@functools.cache
def _filler(dtype: torch.dtype, device: torch.device) -> Tensor:
    inexact = dtype.is_floating_point or dtype.is_complex
    value = torch.nan if inexact else dtype != torch.bool and torch.iinfo(dtype).min
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


class _Attach(torch.autograd.Function):
    """Sends the gradient of `tensor` to `leaf`, whose memory it shares. Unlike a leaf, it may then
    be changed in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad


class StagePass(Transcriber):
    """Watches one pass of one stage. If `Cut` ends it, `handoff` is for the next stage."""

    handoff = Handoff(None)

    def __init__(self, plan: StagePlan, received: Handoff | None, training: bool) -> None:
        super().__init__(plan.blocks, plan.buffers)
        self._plan, self._training, self.stage = plan, training, plan.index
        self._surroundings = plan.surroundings
        note = received.note if received else None
        self._script = note.events if note else []
        self._received = (
            dict(zip(note.refs, received.tensors, strict=True)) if note and received else {}
        )
        self._replaying = note is not None
        self._tensors: weakref.WeakValueDictionary[Ref, Tensor] = weakref.WeakValueDictionary()
        self._adopted: set[Ref] = set()
        self._missing: set[Ref] = set()  # the placeholders
        self._calls: Counter[nn.Module] = Counter()
        self._replayed: list[Snapshot] = []
        if not plan.is_last:
            found = (each for module in plan.blocks.outside for _, each in containers_of(module))
            self.lists.append(Snapshot(each for each in found if isinstance(each, list)))

    @property
    def has_called_block(self) -> bool:
        return bool(self._calls)

    def undo(self) -> None:
        """Takes back what the replay left in modules, and what a cut step added to lists."""
        for snapshot in reversed(self.lists if self.handoff.note else []):
            snapshot.restore()
        for snapshot in reversed(self._replayed):
            snapshot.restore()

    def on_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        has_nothing_to_note = self._plan.is_last and not self._replaying
        if has_nothing_to_note and not any(map(self._lacks, glue.operands(args, kwargs))):
            return func(*args, **kwargs)
        return super().on_op(name, func, args, kwargs)

    def _lacks(self, tensor: Tensor) -> bool:
        return id(tensor) in self._plan.absent or self.refs.get(tensor) in self._missing

    def on_derived_op(
        self, name: str, func: Any, args: Any, kwargs: Any, read: list[Tensor]
    ) -> Any:
        if self._replaying:
            return self._replay(self._next_event("op", name), glue.operands(args, kwargs))
        self._check_present(read, name)
        if self._plan.is_last:
            return func(*args, **kwargs)
        return super().on_derived_op(name, func, args, kwargs, read)

    def skip_layers(self, input: Any) -> tuple[int, Any]:
        """Skips those of the earlier stages, if each has done nothing but give a tensor."""
        script = self._script
        for kind, _, written, result, changes in script:
            if kind != "block" or written or changes or not isinstance(result, Slot):
                return 0, input
        if not 0 < len(script) < len(self.blocks):  # the step may call the model again
            return 0, input
        self.events = list(script)
        self._calls.update(self.blocks.modules[: len(script)])
        return len(script), transcript.decode(script[-1].result, partial(self._resolve, []))

    def on_block(self, block: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        plan, stages = self._plan, self._plan.stages_of[block]
        stage = stages[min(self._calls[block], len(stages) - 1)]
        self._calls[block] += 1
        arguments, name = transcript.arguments_of(args, kwargs), self.blocks.name_of(block)
        if len(self.events) < len(self._script):
            return self._replay_block(block, arguments)
        if self._replaying:
            self._fill_placeholders()
        tensors = [item for item in arguments if isinstance(item, Tensor)]
        if stage > plan.index:
            self._stop(name, tensors)
        if block not in plan.runnable:
            raise ShoalError(
                f"The step calls {name}, which is on stage {stage}, after it has gone on to stage "
                f"{plan.index}. The first batch did not, and a pipeline cannot go back, as "
                f"generating text or a second forward pass would need.\n{_USE_DDP}, or use the "
                "first pass's output again, or do this after training."
            )
        self._check_present(tensors, name)
        if plan.is_last:
            return run(*args, **kwargs)
        return self._transcribe(block, run, args, kwargs, arguments)

    def _check_present(self, tensors: list[Tensor], user: str) -> None:
        for tensor in filter(self._lacks, tensors):
            if (weight := self._plan.absent.get(id(tensor))) is not None:
                raise ShoalError(
                    f"{user} on stage {self._plan.index} uses {weight}, which that stage does not "
                    f"hold, as the first batch did not use it there.\n{_USE_DDP}."
                )
            if (ref := self.refs.get(tensor)) is not None:
                raise ShoalError(
                    f"{user} on stage {self._plan.index} uses a result of "
                    f"{self.events[ref[0]].name} that was not sent there, as the first batch did "
                    "not use it.\nTry strategy.fixed_shapes=false (fixed_shapes=False)."
                )

    # Replaying

    def _next_event(self, kind: str, name: str) -> Event:
        event = self._script[len(self.events)] if len(self.events) < len(self._script) else None
        if event is None or event[:2] != (kind, name):
            raise ShoalError(
                f"The step took another path on stage {self._plan.index} than on those before: "
                f"it came to {name}, and they to {event.name if event else 'the cut'}.\nMake it "
                f"depend only on the batch and the model, and not on a rank or a clock. {_USE_DDP}."
            )
        return event

    def _placeholder(self, slot: Slot) -> Tensor:
        tensor = self._tensors.get(slot.ref)
        if tensor is not None and (tensor.shape == slot.shape or slot.ref in self._adopted):
            return tensor
        device = torch.device("cpu") if slot.on_cpu else self._plan.device
        filled = _filler(slot.dtype, device).expand(slot.shape).data
        if tensor is not None:  # an operation such as `unsqueeze_` has reshaped it
            tensor.data = filled
            return tensor
        self._tensors[slot.ref], self.refs[filled] = filled, slot.ref
        self._missing.add(slot.ref)
        return filled

    def _resolve(self, arguments: list[Any], stand_in: Slot | int) -> Any:
        return arguments[stand_in] if isinstance(stand_in, int) else self._placeholder(stand_in)

    def _replay(self, event: Event, arguments: list[Any]) -> Any:
        for tensor in self.adopt(arguments, event.written):
            ref = self.refs.get(tensor)
            assert ref is not None
            self._tensors[ref] = tensor
            self._adopted.add(ref)
            self._missing.add(ref)
        self.events.append(event)
        return transcript.decode(event.result, partial(self._resolve, arguments))

    def _replay_block(self, block: nn.Module, arguments: list[Any]) -> Any:
        name, parts, rest = self.blocks.name_of(block), self.blocks.parts[block], self._script
        if rest[len(self.events)].kind == "block" and not rest[len(self.events)].changes:
            return self._replay(self._next_event("block", name), arguments)
        own = next((e for e in rest[len(self.events) :] if e.kind == "block"), None)
        containers = transcript.containers_near(parts, arguments) if own and own.changes else {}
        lengths = {address: len(container) for address, container in containers.items()}
        self._replayed.append(Snapshot(c for address, c in containers.items() if address[1:]))
        while rest[len(self.events)].kind == "hook":
            self._replay_hooks(parts, *self._replay(self._next_event("hook", name), arguments))
        output = self._replay(event := self._next_event("block", name), arguments)
        for change in event.changes:
            address, (removed, added) = transcript.decode(change, partial(self._resolve, arguments))
            if isinstance(container := containers.get(address), list):
                container[max(0, lengths[address] - removed) :] = added
            elif container is not None:
                for key in removed:
                    container.pop(key, None)
                container.update(added)
        return output

    def _replay_hooks(
        self, parts: list[nn.Module], index: int, args: Any, kwargs: Any, output: Any
    ) -> None:
        with self:
            for hook, with_kwargs in compat.forward_hooks(parts[index]):
                result = hook(parts[index], args, *[kwargs] * with_kwargs, output)
                output = output if result is None else result

    def _fill_placeholders(self) -> None:
        self._replaying = False
        with torch.enable_grad():
            for ref, received in self._received.items():
                if (tensor := self._tensors.get(ref)) is None:
                    continue
                self._missing.discard(ref)
                if ref in self._adopted:
                    tensor.copy_(received)
                    continue
                tensor.detach_().data = received.data
                if received.requires_grad:
                    with compat.preserving_version(tensor):  # the model's checkpoint may hold it
                        _Attach.apply(tensor, received)
        self._received = {}

    # Stopping

    def _stop(self, next_block: str, arguments: list[Tensor]) -> None:
        for tensor in arguments:
            if tensor.grad_fn is not None and not self.is_derived(tensor):
                raise ShoalError(
                    f"{next_block} is given a tensor from {tensor.grad_fn.name()}, which Shoal "
                    "cannot follow across a cut.\nMake that function return a new tensor, such as "
                    "x.view_as(x), or set a balance that cuts elsewhere."
                )
        given, is_needed = set(map(id, arguments)), self._rule_for_sending()
        alive = ((ref, tensor) for tensor, ref in self.refs.items() if ref not in self._missing)
        crossing = {ref: t for ref, t in alive if id(t) in given or not t.dim() or is_needed(ref)}
        refs = sorted(crossing)
        self.handoff = Handoff(Note(self.events, refs), [crossing[ref] for ref in refs])
        raise Cut

    def _rule_for_sending(self) -> Callable[[Ref], bool]:
        """Says which of the derived tensors that are still alive the later stages may use.

        Without gradients, only those are alive that the step can still reach. In training the
        autograd graph keeps many more, and the scout has seen which are used.
        """
        plan, outline = self._plan, self._plan.outline
        names = [event.name for event in self.events]
        if self._training and plan.trusts_scout and names == outline.events[: len(names)]:
            return lambda ref: outline.last_use.get(ref, len(outline)) > plan.last_layer
        if self._training and plan.blocks.in_sequence:  # where a layer's output is not used again
            events = self.events
            return lambda ref: events[ref[0]].kind != "block" or bool(events[ref[0]].changes)
        return lambda ref: True
