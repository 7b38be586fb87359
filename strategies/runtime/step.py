"""One step on one batch: records the user's code, and runs the graph when values are needed."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from shoal.strategies import compat, seeds
from shoal.strategies.attributes import default_dtype, replaced_attributes
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.host import Use
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.metric_calls import MetricCalls
from shoal.strategies.graph.nodes import Graph, Node, Value, evaluate, nodes_for
from shoal.strategies.graph.placements import JOINED, PARTIAL, WHOLE, Piece
from shoal.strategies.graph.recorder import Recorder
from shoal.strategies.parallel.batchnorm.patching import patch_batch_norms
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.stages.absent import Absent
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

T = TypeVar("T")
_SMALL = 1 << 20  # bytes: a value that the step may yet read is always kept if it takes no more


class Step(Holders):
    """Use it as a context manager. Call the user's code within `recording`, and then `finish`.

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
        checksums: tuple[int, int] = (0, 0),
        scale: Tensor | None = None,
        reduces: bool = False,
    ) -> None:
        super().__init__(engine, own_samples)
        self._kind, self._pieces, self._scale, self._reduces = kind, pieces, scale, reduces
        recomputes = scale is not None and engine.checkpoint == "always"
        is_uncut = engine.mesh.world_size == engine.layout.stages == len(pieces) == 1
        self.is_immediate = is_uncut and not recomputes and engine.sharded is None
        self.weights: Mapping[int, Tensor] = {} if self.is_immediate else engine.weights
        self.graph = Graph(own_samples.samples)
        self.recorder = Recorder(self.graph, self, engine.mesh.size("replica"))
        self.agreement = Agreement(engine.mesh, self.graph, checksums, self._draws, self._serve)
        self.metric_calls = MetricCalls(self.recorder, engine.metric_results, self._unless_none)
        self.passes = 1
        self.second_pass_cause = ""  # the operation and the user's line
        self.has_fused_head = False
        self.is_reduced = False  # whether the gradients have been summed over the replicas
        self._copying_from: torch.device | None = None
        self._segments: list[Segment] = []  # those with gradients
        self._token = torch.zeros((), device="cpu", requires_grad=True)
        self._whole = Piece.whole(self.graph.samples, own_samples.seed)

    def __enter__(self) -> "Step":
        engine = self._engine
        self._random_state = seeds.host_checksum() if engine.mesh.world_size > 1 else 0
        with ExitStack() as stack:
            stack.callback(self._forget)
            Absent.in_step = dtensors.Sharded.in_step = True
            stack.enter_context(engine.in_step(self._scale is not None))
            stack.enter_context(engine.interception.installed(self.recorder))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _forget(self) -> None:
        """Breaks the cycles, so that the batch is freed without the garbage collector."""
        Absent.in_step = dtensors.Sharded.in_step = False
        self._engine.runner.stale = set()
        self._token = self._pieces = None  # type: ignore[assignment]
        for part in (self.recorder.operators, self.recorder, self.metric_calls, *self._segments):
            vars(part).clear()
        self.agreement.close()
        self.graph.clear()

    def _draws(self) -> int:
        now = seeds.host_checksum()
        return 0 if now == self._random_state else now

    def _agree(self, cause: str) -> None:
        self.agreement.agree(Purpose.TRIAL, cause, subject=zlib.crc32(cause.encode()))

    def _unless_none(self, result: Any) -> Any:
        self._agree("a metric")
        return result if all(self._engine.mesh.gather_objects(result is not None)) else None

    def real(self, number: Any) -> Tensor:
        """Forces a tensor of the step, or makes one of a number."""
        if not isinstance(number, Tensor):
            return torch.tensor(number, dtype=torch.float64, device="cpu")
        return (
            self.recorder.force([number.value], "the count")[0] if type(number) is Lazy else number
        )

    # Forcing

    def force(self, values: Sequence[Value], cause: str, use: Use) -> list[Tensor]:
        wanted, is_read = self._compute_data(operands_of_joined(values), cause), use == "read"
        if not wanted:
            return self._evaluate(values)
        if is_read and self.holds_weights and self._is_local(wanted):
            return self._evaluate(values, self._locally(wanted))
        joins = (node.cause for node in nodes_for(values, lambda v: v.placement is not JOINED))
        cause = next(joins, None) or cause
        live = self._live() if use != "hook" else []  # what follows must come from the real tensor
        guess = self._guess_loss(wanted, live, is_read) if use != "hook" else None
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
        return is_known or len(self._pieces) == 1 or value.spec.nbytes <= _SMALL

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
        segment.totals.waits_for = self._copying_from
        with torch.inference_mode(not has_grad and torch.is_inference_mode_enabled()):
            if guess is not None and self._scale is not None and not segment.has_inputs_with_grad:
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

    # The end of the step

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._dtype = torch.get_default_dtype()
        engine, is_alone = self._engine, self.is_immediate and self.graph.samples == 1
        with (
            engine.spans.span("forward", 0)
            if self.is_immediate
            else engine.spans.span("recording"),
            replaced_attributes(self.metric_calls.changes(engine.metrics)),
            patch_batch_norms(engine.norms * is_alone),  # torch's refuses a single value
            self.recorder.recording(),
        ):
            yield

    def finish(
        self,
        loss: Tensor | None = None,
        grad: Tensor | None = None,
        scalars: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Runs what is left, and the backward pass of `loss` with that gradient.

        Every lazy tensor that is still in use becomes a real one. Returns `scalars`, on the host.
        """
        self._stack.enter_context(default_dtype(self._dtype))
        value = loss.value if type(loss) is Lazy else None
        grad = grad if loss is not None and (value or loss).requires_grad else None
        root = value if grad is not None and value and value.real is None else None
        copies, live = self._start_copies(scalars), self._live()
        wanted = operands_of_joined([value, *live] if value else live)
        wanted = [each for each in wanted if not (each.is_data and self._is_local([each]))]
        unfuse_heads(wanted)
        effects = [n for n in self.graph.nodes if n.has_effects and n.call and not n.passes]
        calls = len(self._engine.interception.called)
        subject = hash((value.key if value else loss is None, calls))
        wanted = self.agreement.agree(Purpose.END, "the end of the step", wanted, (), subject)[0]
        cause, roots = self._cause_of([value] if value else []), None
        if root and grad is not None and root.placement in (PARTIAL, WHOLE):
            roots = self._run_last_segment(wanted, effects, root, grad)
        elif wanted or effects:
            sums = [
                each for each in operands_of_joined([root] if root else []) if each.requires_grad
            ]
            guess = self._guess_loss(sums, [], is_read=False) if len(sums) == 1 else None
            self._run_segment(wanted, [], cause, guess, effects, root is not None)
        elif self._copying_from is not None:
            torch.zeros((), device=self._copying_from).item()
        self._compute_data([each for each in operands_of_joined(live) if each.is_data], cause)
        self._evaluate(live)
        on_host = [self._on_host(*pair) for pair in zip(scalars, copies, strict=True)]
        if roots is not None:
            self._backward(roots)
        elif grad is not None:
            real: Any = loss if value is None else value.real
            self._backward([(real, grad.to(real.dtype).expand_as(real))])
            used = [segment for segment in self._segments if segment.has_added]
            self.is_reduced = len(used) == 1 and used[0].is_reduced
        for lazy in self.recorder.lazies():
            lazy.become(lazy.value.real)  # type: ignore[arg-type]
        self._engine.update_norms()
        runs = max((node.passes for node in self.graph.nodes if node.is_costly), default=1)
        self.passes = max(runs, 1 + bool(self.second_pass_cause))
        return on_host

    def _cause_of(self, values: list[Value]) -> str:
        joins = nodes_for(values, lambda value: value.placement is not JOINED)
        return joins[0].cause if joins else "A tensor that outlives the step"

    def _run_last_segment(
        self, joined: list[Value], effects: list[Node], root: Value, grad: Tensor
    ) -> list[tuple[Any, Any]]:
        """One pass, forward and backward. Returns the real tensors where the gradient goes on."""
        check_memory(joined, "A tensor that outlives the step")
        segment = self._segment(joined, [], effects)
        segment.totals.waits_for = self._copying_from
        is_all = not segment.has_inputs_with_grad
        results = segment.run_with_backward(root, grad, self._reduces and is_all)
        inputs = [(value.real, own) for value, own in segment.finish_backward().items()]
        for value, real in zip(joined, results, strict=True):
            self.graph.resolve(value, real)
        return inputs if is_all or not self._segments else [*inputs, (self._token, None)]

    def _backward(self, roots: list[tuple[Any, Any]]) -> None:
        if roots:
            with self._engine.spans.span("backward", 0) if self.is_immediate else ExitStack():
                torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])

    def _start_copies(self, scalars: Sequence[Tensor]) -> list[Tensor | None]:
        """Those that are real already go to the host now, so that the device is waited for once."""
        data = [each.value for each in scalars if type(each) is Lazy and each.value.is_data]
        self.force([value for value in data if self._is_local([value])], "", "compute")
        copies: list[Tensor | None] = []
        for scalar in scalars:
            real = scalar.value.real if type(scalar) is Lazy else scalar
            is_known = type(scalar) is Lazy and scalar.value.number is not None
            if real is not None and not real.is_cpu and not is_known:
                self._copying_from = real.device
            copies.append(
                None if real is None or is_known else real.detach().to("cpu", non_blocking=True)
            )
        return copies

    def _on_host(self, scalar: Any, copy: Tensor | None) -> Tensor:
        if copy is not None:
            return copy
        value = scalar.value
        return (
            value.real.detach().cpu() if value.number is None else value.number.to(value.spec.dtype)
        )
