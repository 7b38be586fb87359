"""Forcing: runs the graph as far as some values, for a step that cannot go on without them.

Each force makes a *segment*. Its forward pass keeps no activations. The joined values are real
tensors in autograd's graph, and their backward pass runs the micro-batches forward a second time,
each with its part of the gradient. Segments are chained, so they run backward in reverse order.

Two cases need no second pass. A single micro-batch keeps its activations. And if a scalar looks
like the loss, the forward pass differentiates it at once, into gradients that are set aside: if
the true loss depends on nothing else, those only have to be scaled.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.nodes import Graph, Node, Value, nodes_for
from shoal.strategies.model.inventory import Taken, add_gradients, scale_gradients, take_gradients
from shoal.strategies.rules.placements import JOINED, PARTIAL, Piece
from shoal.strategies.runtime.engine import Engine
from shoal.strategies.runtime.passes import Pass
from shoal.strategies.runtime.plan import Plan, Source
from shoal.strategies.runtime.totals import Totals


def place_of(value: Value) -> Hashable:
    """Tells a value from most others in a step, and finds it again in the next."""
    node = value.node
    return node and (node.layer, node.name, node.outputs.index(value), len(value.spec.shape))


def operands_of_joined(values: Sequence[Value]) -> list[Value]:
    """What a pass must compute for these values. Those that are `JOINED` then follow."""
    joined = nodes_for(
        values, lambda value: value.real is not None or value.placement is not JOINED
    )
    found = [*values, *(value for node in joined for value in node.inputs)]
    return [v for v in dict.fromkeys(found) if v.real is None and v.placement is not JOINED]


def blocks_for(values: Sequence[Value]) -> set[Node]:
    return {node for node in nodes_for(values, lambda value: value.is_source) if node.is_costly}


def worth_taking(
    graph: Graph, wanted: Sequence[Value], live: Sequence[Value], is_worth: Callable[[Value], bool]
) -> tuple[list[Value], list[Value]]:
    """What else to join, and what to keep in pieces, so that no block has to run again for it.

    `live` has the values that the step still refers to. It may never read some, such as logits,
    so those are kept only if that `is_worth` their memory.
    """
    blocks, is_ready, follows = blocks_for(wanted), set(), set()
    for node in graph.nodes:
        pending = [value.node for value in node.inputs if not value.is_source]
        if (node in blocks or not node.is_costly) and all(each in is_ready for each in pending):
            is_ready.add(node)
            if node in blocks or any(each in follows for each in pending):
                follows.add(node)
    to_join = set(operands_of_joined([value for value in live if value.placement is JOINED]))
    goals = [value for value in operands_of_joined(live) if not value.is_source]
    later = nodes_for(goals, lambda value: value.is_source or value.node in is_ready)
    needed = [value for node in later for value in node.inputs if not value.is_source]
    joined, kept = [], []
    for value in dict.fromkeys([*goals, *needed]):
        if value.node not in follows or value in wanted:
            continue
        if value in goals and (value.placement is PARTIAL or value in to_join):
            joined.append(value)
        elif value in needed or is_worth(value):
            kept.append(value)
        else:
            value.was_dropped = True
    return joined, kept


class _Guess(NamedTuple):
    """The weights' gradients, if `root` gets the gradient `grad`."""

    root: Value
    grad: Tensor
    weights: Taken
    is_summed: bool  # over the ranks
    writes: int  # how many `later_writes` its nodes had


class Segment:
    """One force. `on_miss` is called if the gradients that it has set aside were of no use."""

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        pieces: list[Piece],
        joined: list[Value],
        kept: list[Value],
    ) -> None:
        self._engine, self._plan, self._pieces = engine, plan, pieces
        self.joined, self._kept = joined, kept
        self.totals = Totals(joined, engine.mesh)
        self._first: Pass | None = Pass(engine, plan, pieces, self.totals, kept)
        self._guess: _Guess | None = None
        self.on_miss: Callable[[], object] = lambda: None
        self.on_second_pass: Callable[[], object] = lambda: None
        self._has_added = False
        self._summed: Taken | None = None

    @property
    def has_inputs_with_grad(self) -> bool:
        return any(self._plan.inputs_with_grad(kind) for kind in (Source.REAL, Source.KEPT))

    def note_bypassed(self) -> None:
        for value in (value for node in self._plan.nodes for value in node.inputs):
            value.is_bypassed |= self._plan.sources.get(value) is not Source.REAL

    def run_with_backward(self, root: Value, grad: Tensor, reduces: bool) -> list[Tensor]:
        """One pass, forward and backward. `finish_backward` then gives its inputs' gradients."""
        assert self._first is not None
        self._first.root, self._first.grads = (
            root,
            {root: grad.to(root.spec.dtype).expand(root.spec.shape)},
        )
        self._first.run(True, True, reduces=reduces)
        return self.totals.finish()

    def run_with_guess(self, root: Value, grad: Tensor, reduces: bool) -> list[Tensor]:
        parameters, sync = self._engine.parameters, self._engine.grad_sync
        earlier = take_gradients(parameters)
        reduces = reduces and sync is not None and not self.has_inputs_with_grad
        results = self.run_with_backward(root, grad, reduces)
        if reduces and sync is not None:
            sync.sum_gradients()
        self._guess = _Guess(root, grad, take_gradients(parameters), reduces, self._writes())
        add_gradients(earlier)
        return results

    def _writes(self) -> int:
        return sum(node.later_writes for node in self._plan.nodes)

    def take_gradients(self) -> tuple[bool, Taken | None]:
        """Since the last call: whether it has added to the weights' gradients, and those that it
        has left out of them, since the ranks have summed them already."""
        taken, self._has_added, self._summed = (self._has_added, self._summed), False, None
        return taken

    def run_forward(self, has_grad: bool) -> list[Tensor]:
        assert self._first is not None
        self._first.is_repeated = has_grad
        self._first.run(True, False, keeps_graph=has_grad and len(self._pieces) == 1)
        self._first = self._first if self._first.has_grad else None
        return self.totals.finish()

    def attached(self, results: list[Tensor], token: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Puts the joined values into autograd's graph, after the segment that gave `token`."""
        inputs = [value.real for value in self._plan.inputs_with_grad(Source.REAL)]
        with torch.enable_grad():
            token, *outputs = _Attached.apply(self, results, token, *inputs)
        return token, outputs

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {v: grad for v, grad in zip(self.joined, grads, strict=True) if grad is not None}
        kept = [value for value in self._kept if value.kept_grads is not None]
        inputs = self._plan.inputs_with_grad(Source.REAL)
        (guess, self._guess), (own, self._first) = (self._guess, None), (self._first, None)
        if guess and list(given) == [guess.root] and not kept and guess.writes == self._writes():
            factor = (given[guess.root] / guess.grad).reshape(())
            scale_gradients([grad for _, grad in guess.weights], factor)
            if guess.is_summed:
                self._summed = guess.weights
            else:
                add_gradients(guess.weights)
                self._has_added = True
            return list(map(self.finish_backward(own, factor).get, inputs))
        if not (given or kept):
            self._guess, self._first = guess, own  # another backward pass may follow
            return [None] * len(inputs)
        if is_second := own is None or guess is not None:
            own = Pass(self._engine, self._plan.again([*given, *kept]), self._pieces, None, kept)
            self.on_second_pass()
        if guess is not None:
            self.on_miss()
        del guess
        assert own is not None
        own.grads, self._has_added = given, True
        own.run(is_second, True)
        found = self.finish_backward(own)
        for value in kept:
            value.kept_grads = None
        return [found.get(value) for value in inputs]

    def finish_backward(
        self, own: Pass | None = None, factor: Tensor | None = None
    ) -> dict[Value, Tensor]:
        """Hands the gradients on to the kept values, and returns those of the real inputs."""
        own = own or self._first
        assert own is not None

        def scaled(grad: Tensor) -> Tensor:
            return grad if factor is None else grad * factor.to(grad.device)

        for value in own.plan.inputs_with_grad(Source.KEPT):
            so_far = value.kept_grads = value.kept_grads or {}
            for index, grad in own.kept_grads.get(value, {}).items():
                so_far[index] = so_far[index] + scaled(grad) if index in so_far else scaled(grad)
        return {value: scaled(grad) for value, grad in own.input_grads.of_any_rank().items()}

    def without_grad(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [
            own for value, own in zip(self.joined, outputs, strict=True) if not value.requires_grad
        ]


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: Segment, results: list[Tensor], token: Tensor, *_: Any) -> Any:
        ctx.segment = segment
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*segment.without_grad(results))
        return torch.zeros_like(token), *results

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled() or not compat.is_whole_backward():
            raise ShoalError(
                "The step calls torch.autograd.grad through a tensor that needs the whole batch, "
                "or through several stages of a pipeline.\nTry strategy=ddp (DataParallelStrategy) "
                "with a gradient of each sample's own output, or strategy=single chunks=1."
            )
        return None, None, torch.zeros((), device="cpu"), *ctx.segment.backward(grads)
