"""A pass: runs a plan for every micro-batch, through this rank's stages, in a schedule's order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.nodes import Value
from shoal.strategies.options import checkpointed_microbatches
from shoal.strategies.rules.placements import PARTIAL, WHOLE, Piece
from shoal.strategies.runtime.p2p import Channel
from shoal.strategies.runtime.plan import Plan, Source
from shoal.strategies.runtime.schedules import (
    Action,
    acknowledged_grads,
    first_backward,
    order_for,
    with_messages,
)
from shoal.strategies.runtime.stage import Stage, wait_for, weight_piece
from shoal.strategies.runtime.totals import Totals
from shoal.strategies.runtime.weight_grads import (
    DeferredGrad,
    accumulate_weight_grad,
    accumulate_weight_grads,
)

if TYPE_CHECKING:
    from shoal.strategies.runtime.engine import Engine


class Pass:
    """Joins the values in `totals`, and leaves those in `kept` on their ranks.

    Call `run` once with both directions, or with each in turn. `grads` has the whole gradients of
    joined values, and `input_grads` gets those of the real tensors that the plan reads.
    """

    def __init__(
        self,
        engine: "Engine",
        plan: Plan,
        pieces: list[Piece],
        totals: Totals | None = None,
        kept: Sequence[Value] = (),
    ) -> None:
        self._engine, self.plan, self._pieces = engine, plan, pieces
        self._totals, self._kept = totals, set(kept)
        self.grads: dict[Value, Tensor] = {}
        self.kept_grads: dict[Value, dict[int, Tensor]] = {}  # of those that an earlier pass kept
        self.input_grads = Totals(plan.inputs_with_grad(Source.REAL), engine.mesh, are_grads=True)
        self.has_grad, self.sharded, self.axes = False, engine.sharded, engine.axes
        self.is_selective = engine.checkpoint == "selective"
        self.is_compiled: Callable[[Any], bool] = engine.runner.compiled.is_in_use
        self.root: Value | None = None  # the only value with a gradient, if that is known
        self.is_repeated = False  # whether a second pass is to follow
        self._stages: dict[int, Stage] = {}
        self._after_product: Callable[[DeferredGrad], None] = lambda product: None

    # What the stages ask for

    def source_piece(self, value: Value, kind: Source, piece: Piece) -> Tensor:
        if kind is Source.WEIGHT:
            assert value.weight is not None
            split = self._engine.split
            return weight_piece(value, split.as_used(value.weight) if split else value.weight)
        tensor = value.source_piece(piece)
        return tensor.detach().requires_grad_(self.has_grad) if value.requires_grad else tensor

    def may_get_grad(self, value: Value) -> bool:
        return value.requires_grad and (self.root is None or value is self.root)

    def collect(self, piece: Piece, outputs: Mapping[Value, Tensor]) -> None:
        for value, tensor in outputs.items():
            if value in self._kept:
                self._new_pieces[value][piece.chunk] = tensor.detach()
            elif self._totals is not None:
                self._totals.add(value, piece, tensor)
        self._uncollected -= 1
        if self._totals is not None and not self._uncollected:
            self._totals.to_host()

    def grad_of(self, value: Value, piece: Piece) -> Tensor | None:
        if value in self._kept:
            return (value.kept_grads or {}).pop(piece.chunk, None)
        if (grad := self.grads.get(value)) is None:
            return None
        grad = grad if value.placement is PARTIAL else value.part_of(grad, piece)
        # Zeros keep the backward pass, and any collectives in it, the same on every replica.
        counts = piece.is_first if value.placement is WHOLE else not piece.is_dummy
        counts &= self.axes is None or self.axes.is_first  # their terms add up to the gradient
        return grad if counts else torch.zeros_like(grad)

    def collect_grad(self, value: Value, kind: Source, piece: Piece, grad: Tensor) -> None:
        if kind is Source.REAL:
            self.input_grads.add(value, piece, grad)
        else:
            own = self.kept_grads.setdefault(value, {})
            own[piece.chunk] = own[piece.chunk] + grad if piece.chunk in own else grad

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        with self._engine.spans.recomputing(), self._engine.weight_grads.deferring():
            yield

    # Running

    def _start(self, is_one_pass: bool) -> None:
        engine, plan, count = self._engine, self.plan, len(self._pieces)
        layout, position = engine.layout, engine.mesh.index("stage")
        for value, kind in plan.sources.items():
            real = value.real if kind is Source.REAL else None
            if real is not None and value.version not in (None, compat.version_counter(real)):
                raise ShoalError(
                    f"A tensor of shape {list(value.spec.shape)} has been changed in place after "
                    "the step used it, in a way that Shoal cannot see.\nChange a clone of it."
                )
        for node in plan.nodes:
            node.passes += 1
            weights = (v for v in node.inputs if plan.sources.get(v) is Source.WEIGHT)
            if (node.call and node.call.has_expired) or any(v.has_expired for v in weights):
                raise ShoalError(
                    f"A backward pass goes through {node.name}, whose weights an optimizer has "
                    "changed since.\nCall the model again after the optimizer's step, or detach "
                    "that result."
                )
        for index in (i for i in range(layout.stages) if layout.rank_of(i) == position):
            exempt = first_backward(self._order, index)
            recomputed = checkpointed_microbatches(engine.checkpoint, count, exempt)
            own = plan.stages[index]
            stage = self._stages[index] = Stage(own, self, self._pieces, recomputed, is_one_pass)
            if layout.ranks > 1:
                before, after = (layout.rank_of(i % layout.stages) for i in (index - 1, index + 1))
                stage.previous = Channel(engine.mesh, index, before, own.received, self.axes)
                stage.next = Channel(engine.mesh, index + 1, after, own.sent, self.axes)
        self._uncollected = count * len(self._stages)
        self._new_pieces: dict[Value, dict[int, Tensor]] = {value: {} for value in self._kept}

    def run(
        self, forward: bool, backward: bool, keeps_graph: bool = False, reduces: bool = False
    ) -> None:
        """With `reduces`, the replicas start to sum each gradient as soon as it is complete."""
        engine, self._order = self._engine, order_for(self._engine.layout, len(self._pieces))
        if forward:
            self.has_grad = backward or keeps_graph
            self._start(is_one_pass=backward)
        actions = with_messages(self._order, backward)[engine.mesh.index("stage")]
        actions = actions if forward else tuple(a for a in actions if not a.kind.endswith("F"))
        self._acknowledges = forward and backward
        self._backward_passes = dict.fromkeys(self._stages, len(self._pieces))
        last = self._last_passes(actions) if reduces and engine.grad_sync else {}
        nodes = [node for stage in self._stages.values() for node in stage.plan.nodes]
        with engine.in_pass(nodes):
            for action in actions:
                if action in last:
                    self._perform_last(action, last[action])
                else:
                    self._perform(*action)
            for stage in self._stages.values():
                for own in stage.microbatches:
                    wait_for(own.sends)
        for value, pieces in self._new_pieces.items() if forward else ():
            value.kept = value.kept or pieces
        if backward or not keeps_graph:
            self._stages = {}

    def _perform(self, index: int, kind: str, chunk: int) -> None:
        stage = self._stages[index]
        own = stage.microbatches[chunk]
        match kind:
            case "RECV_F":
                own.received = stage.previous.receive(own.piece, own.receives)
            case "F":
                self._forward(stage, index, chunk)
            case "SEND_F":
                stage.next.send(own.sent, own.sends)
                own.sent = own.sent if self.has_grad else []
            case "RECV_B":
                own.output_grads = stage.next.receive_grads(own.piece, own.receives)
            case "B" | "I":
                self._backward(stage, index, chunk, with_weights=kind == "B")
            case "SEND_B":
                stage.previous.send_grads(own.piece, own.input_grads, own.sends)
                own.input_grads = []
            case "W":
                with (
                    self._span("weight gradients", chunk, index) if own.products else nullcontext()
                ):
                    accumulate_weight_grads(own.products, self._add_product)
            case _:
                raise NotImplementedError(f"This torch has a new kind of action, {kind}.")

    def _span(self, kind: str, chunk: int, index: int) -> ExitStack:
        stage = index if self._engine.partition else None
        return self._engine.spans.span(kind, chunk, stage)  # type: ignore[return-value]

    def _forward(self, stage: Stage, index: int, chunk: int) -> None:
        own = stage.microbatches[chunk]
        wait_for(own.receives)
        if self._acknowledges and stage.plan.received:
            for earlier in acknowledged_grads(self._order, index).get(chunk, ()):
                wait_for(stage.microbatches[earlier].sends)
        with self._span(
            "first pass" if self.is_repeated and not self.has_grad else "forward", chunk, index
        ):
            stage.forward(chunk)
        if following := self._stages.get(index + 1):
            following.microbatches[chunk].received = [tensor.detach() for tensor in own.sent]
            own.sent = own.sent if self.has_grad else []

    def _backward(self, stage: Stage, index: int, chunk: int, with_weights: bool) -> None:
        own = stage.microbatches[chunk]
        is_answered = bool(own.receives)
        wait_for(own.receives)
        if is_answered:  # so the output has been received
            wait_for(own.sends)
        if own.output_grads and index + 1 not in self._stages:
            own.output_grads = stage.next.existing(own.output_grads)
        queue = self._add_product if with_weights else own.products.append
        with (
            self._span("backward", chunk, index),
            self._engine.weight_grads.deferring(queue, stage.rows),
        ):
            stage.backward(chunk)
            self._backward_passes[index] -= 1
            if not self._backward_passes[index]:
                stage.rows.add_all()
        if previous := self._stages.get(index - 1):
            previous.microbatches[chunk].output_grads, own.input_grads = own.input_grads, []

    def _add_product(self, product: DeferredGrad) -> None:
        accumulate_weight_grad(product)
        self._after_product(product)

    # Overlapping the replicas' sum with the last backward pass

    def _last_passes(self, actions: Sequence[Action]) -> dict[Action, int]:
        """Each stage's last backward pass and first layer, unless a later stage's pass follows."""
        last = {a.stage: (i, a) for i, a in enumerate(actions) if a.kind in ("B", "W")}
        found = {}
        for index, (place, action) in last.items():
            nodes = [node for node in self._stages[index].plan.nodes if node.call is not None]
            if nodes and all(other <= index or last[other][0] < place for other in last):
                found[action] = nodes[0].layer
                if action.kind == "B":
                    self._stages[index].on_layer = action.chunk, self._engine.reduce_after
        return found

    def _perform_last(self, action: Action, first_layer: int) -> None:
        if action.kind == "W":
            self._after_product = partial(self._engine.reduce_after_weight, first_layer)
        self._perform(*action)
        self._after_product = lambda product: None
        self._engine.reduce_after(first_layer - 1)
