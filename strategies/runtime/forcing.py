"""Gives a step the values that it cannot go on without, by running its graph as far as those."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.host import Use
from shoal.strategies.graph.nodes import Graph, Node, Value, evaluate, nodes_for
from shoal.strategies.graph.recorder import Recorder
from shoal.strategies.rules.placements import JOINED, PARTIAL, Piece
from shoal.strategies.runtime.agreement import Agreement, Purpose
from shoal.strategies.runtime.engine import Engine
from shoal.strategies.runtime.holders import Holders
from shoal.strategies.runtime.plan import Plan, unfuse_heads
from shoal.strategies.runtime.segments import (
    Segment,
    blocks_for,
    operands_of_joined,
    place_of,
    worth_taking,
)
from shoal.strategies.runtime.totals import Totals, check_memory

_SMALL = 1 << 20  # bytes: a value that the step may yet read is always kept if it takes no more


class Forcing(Holders):
    """The part of a `Step` that is the recorder's host.

    `pieces` are this rank's micro-batches, and `own_samples` all of them together. In training,
    `scale` is about what the loss's gradient will be. With `reduces`, the replicas are to sum
    their gradients after this step.
    """

    def __init__(
        self,
        engine: Engine,
        kind: str,
        pieces: list[Piece],
        own_samples: Piece,
        checksums: tuple[int, int],
        scale: Tensor | None,
        reduces: bool,
    ) -> None:
        super().__init__(engine, own_samples)
        self._kind, self._pieces, self._scale, self._reduces = kind, pieces, scale, reduces
        recomputes = scale is not None and engine.checkpoint in ("always", "selective")
        is_uncut = engine.mesh.world_size == engine.layout.stages == len(pieces) == 1
        self.is_immediate = is_uncut and not recomputes and engine.sharded is None
        self.weights: Mapping[int, Tensor] = {} if self.is_immediate else engine.weights
        self.graph = Graph(own_samples.samples)
        self.recorder = Recorder(
            self.graph, self, engine.mesh.world_size // engine.mesh.size("stage")
        )
        self.agreement = Agreement(engine.mesh, self.graph, checksums, self._serve)
        self.second_pass_cause = ""  # the operation and the user's line
        self.has_fused_head = False
        self.keeps_up_to = _SMALL
        self._copying_from: torch.device | None = None
        self._segments: list[Segment] = []  # those with gradients
        self._token = torch.zeros((), device="cpu", requires_grad=True)
        self._whole = Piece.whole(self.graph.samples, own_samples.seed)

    def in_backward(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def use_gradient(self, tensor: Tensor, is_replaced: bool) -> None:
        raise NotImplementedError

    def _calls_with_effects(self) -> list[Node]:
        """Those that have BatchNorm layers to update, and have not run."""
        return [
            node for node in self.graph.nodes if node.has_effects and node.call and not node.passes
        ]

    def _update_norms(self) -> None:
        calls = (node.call for node in self.graph.nodes if node.has_effects and node.call)
        self._engine.update_norms({norm for call in calls for norm in call.state.norms})

    def update_statistics(self, buffers: list[Tensor]) -> None:
        self._agree("a use of BatchNorm's statistics")
        if effects := self._calls_with_effects():
            self._run_segment([], [], "", effects=effects, has_grad=False)
        with self.recorder.writes.writing(buffers):
            self._update_norms()

    def _agree(self, cause: str) -> None:
        self.agreement.agree(Purpose.TRIAL, cause, subject=zlib.crc32(cause.encode()))

    def force(self, values: Sequence[Value], cause: str, use: Use) -> list[Tensor]:
        wanted, is_read = self._compute_data(operands_of_joined(values), cause), use == "read"
        if not wanted:
            return self._evaluate(values)
        if is_read and self.holds_weights and self._is_local(wanted):
            return self._evaluate(values, self._locally(wanted))
        joins = (node.cause for node in nodes_for(values, lambda v: v.placement is not JOINED))
        cause = next(joins, None) or cause
        live = self._live() if use != "hook" else []  # what follows must come from the real tensor
        others = [] if use == "backward" else live
        guess = self._guess_loss(wanted, others, is_read) if use != "hook" else None
        wanted += [guess] if guess is not None and guess not in wanted else []
        unfuse_heads(wanted)
        joined, kept = worth_taking(self.graph, wanted, live, self._is_worth_keeping)
        purpose = Purpose.READ if is_read else Purpose.FORCE
        agreed = self.agreement.agree(purpose, cause, wanted, [*joined, *kept])
        if agreed.is_alone:
            return self._for_this_rank(values, self._serve(agreed.wanted), cause)
        joined, kept = ([v for v in own if v.key in agreed.optional] for own in (joined, kept))
        self._run_segment([*wanted, *joined], kept, cause, guess)
        return self._evaluate(values)

    def _live(self) -> list[Value]:
        values = [lazy.value for lazy in self.recorder.lazies()]
        effects = [
            n for n in self.graph.nodes if n.has_effects and n.outputs[0].placement is JOINED
        ]
        return [*values, *(node.outputs[0] for node in effects)]

    def _is_worth_keeping(self, value: Value) -> bool:
        is_known = (self._kind, place_of(value)) in self._engine.read_after_force
        return is_known or len(self._pieces) == 1 or value.spec.nbytes <= self.keeps_up_to

    def _guess_loss(self, wanted: list[Value], live: list[Value], is_read: bool) -> Value | None:
        """The latest sum over the samples, if the values that are wanted need no other gradient."""
        if self._scale is None or len(self._pieces) == 1:
            return None
        if not is_read and any(v.requires_grad and not v.is_scalar for v in wanted):
            return None
        sums = [
            value
            for value in operands_of_joined([*wanted, *live])
            if value.placement is PARTIAL and value.is_scalar and value.requires_grad and value.node
        ]
        latest = max(sums, key=lambda value: value.node.order, default=None)  # type: ignore[union-attr]
        if latest is None or (self._kind, place_of(latest)) in self._engine.not_the_loss:
            return None
        return None if blocks_for([latest]).isdisjoint(blocks_for(wanted)) else latest

    def _is_local(self, values: Sequence[Value]) -> bool:
        """Whether they need no block, and no sample that only another replica has loaded."""
        nodes = nodes_for(values, lambda value: value.real is not None)
        sources = [*values, *(value for node in nodes for value in node.inputs)]
        is_partial = (value.real is None and value.loaded is not None for value in sources)
        return not any(is_partial) and not any(v.is_anchored and v.real is None for v in sources)

    def _locally(self, values: Sequence[Value], piece: Piece | None = None) -> dict[Value, Tensor]:
        own = piece or self._whole

        def known(value: Value) -> Tensor | None:
            if value.real is None and value.weight is not None:
                return value.weight if value.weight_before is None else value.weight_before
            return value.source_piece(own) if value.is_source else None

        with torch.no_grad(), compat.without_autocast(self.device):
            return evaluate(values, own, known)

    def _compute_data(self, values: list[Value], cause: str) -> list[Value]:
        """Computes those that follow from the batch alone, and returns the others."""
        data, mesh = [value for value in values if value.is_data], self._engine.mesh
        if not data:
            return values
        if self._is_local(data):
            found = self._locally(data)
            results = [found[value] for value in data]
        elif (agreed := self.agreement.agree(Purpose.FORCE, cause, data)).is_alone:
            results = self._evaluate(data, self._serve(agreed.wanted))
        else:
            found, totals = (
                self._locally(data, self.own_samples),
                Totals(data, mesh, on_device=True),
            )
            for value in data:
                totals.add(value, self.own_samples, found[value])
            results = totals.finish("replica")
        for value, real in zip(data, results, strict=True):
            self.graph.resolve(value, real)
        return [value for value in values if not value.is_data]

    def _segment(
        self, joined: list[Value], kept: list[Value], effects: Sequence[Node] = ()
    ) -> Segment:
        engine = self._engine
        plan = Plan([*joined, *kept], engine.layout.stages, effects)
        pieces = self._pieces
        if not plan.is_cut:
            pieces = [
                Piece.whole(self.graph.samples, pieces[0].seed, not self.own_samples.is_first)
            ]
            if kept:
                return self._segment([*joined, *kept], [], effects)
        for value in (value for node in plan.nodes for value in node.inputs if value.was_dropped):
            engine.read_after_force.add((self._kind, place_of(value)))
        for value in (value for value in joined if value.was_dropped):
            engine.read_after_force.add((self._kind, place_of(value)))
        self.has_fused_head |= any(node.unfused for node in plan.nodes)
        return Segment(engine, plan, pieces, joined, kept)

    def _run_segment(
        self,
        joined: list[Value],
        kept: list[Value],
        cause: str,
        guess: Value | None = None,
        effects: Sequence[Node] = (),
        has_grad: bool = True,
    ) -> None:
        check_memory(joined, cause)
        segment = self._segment(joined, kept, effects)
        has_grad = has_grad and any(value.requires_grad for value in (*joined, *kept))
        if has_grad:
            self.recorder.refuse_transform("uses the model")
        segment.totals.waits_for = self._copying_from
        with torch.inference_mode(not has_grad and torch.is_inference_mode_enabled()):
            if guess is not None and self._scale is not None:
                results = segment.run_with_guess(guess, self._scale, self._reduces)
                segment.on_miss = partial(
                    self._engine.not_the_loss.add, (self._kind, place_of(guess))
                )
            else:
                results = segment.run_forward(has_grad)
            if has_grad:
                self._token, results = segment.attached(results, self._token)
                self._segments.append(segment)
                segment.note_bypassed()
                segment.on_second_pass = partial(self._note_second_pass, cause)
        for value, real in zip(segment.joined, results, strict=True):
            self.graph.resolve(value, real)

    def _note_second_pass(self, cause: str) -> None:
        self.second_pass_cause = cause  # the earliest segment is the last to say so

    def _serve(self, values: list[Value]) -> dict[Value, Tensor]:
        """Computes values that not every rank has asked for. The graph stays as it is."""
        with torch.no_grad():
            return dict(zip(values, self._segment(values, []).run_forward(False), strict=True))

    def _for_this_rank(
        self, values: Sequence[Value], served: dict[Value, Tensor], cause: str
    ) -> list[Tensor]:
        def refuse(_: Tensor) -> None:
            raise ShoalError(
                f"Only some ranks have come to {cause}, and their loss depends on it.\nLet the "
                "step compute the same loss on every rank."
            )

        results = [each.detach() for each in self._evaluate(values, served)]
        for value, result in zip(values, results, strict=True):
            if value.requires_grad and not result.is_inference():
                result.requires_grad_().register_hook(refuse)
        return results

    def _evaluate(
        self, values: Sequence[Value], given: dict[Value, Tensor] | None = None
    ) -> list[Tensor]:
        """Computes the rest from whole tensors. With `given` ones, the graph stays as it is."""
        if all(value.real is not None for value in values):
            return [value.real for value in values]  # type: ignore[misc]
        known = {value.key: real for value, real in (given or {}).items()}
        with (
            torch.set_grad_enabled(not torch.is_inference_mode_enabled()),
            compat.without_autocast(self.device),
        ):
            found = evaluate(values, self._whole, lambda value: known.get(value.key, value.real))
        for value, real in found.items():
            is_alive = value.lazy is not None and value.lazy() is not None
            has_effects = value.node is not None and value.node.has_effects
            is_final = given is None and (is_alive or value in values)
            if value.real is None and (has_effects or is_final):
                self.graph.resolve(value, real)
        return [found[value] for value in values]
