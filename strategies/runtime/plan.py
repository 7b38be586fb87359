"""A plan: which nodes of the graph each stage runs for some values, and what crosses each cut."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from itertools import groupby

from shoal.strategies.graph.nodes import Node, Value, nodes_for
from shoal.strategies.rules.placements import WHOLE

_SUMS = frozenset({"add", "sub", "stack", "cat"})
_SCALINGS = frozenset({"mul", "div", "neg", "sum", "mean", "_to_copy", "view", "detach", "clone"})


class Source(Enum):
    REAL = 1
    KEPT = 2
    WEIGHT = 3
    BATCH = 4


def source_of(value: Value) -> Source | None:
    if value.real is not None:
        return Source.REAL
    if value.kept is not None:
        return Source.KEPT
    if value.node is not None:
        return None
    return Source.BATCH if value.weight is None else Source.WEIGHT


def unfuse_heads(values: Sequence[Value]) -> None:
    """Gives up the fused losses whose logits are computed anyway, for another of these values."""
    needed = set(nodes_for(values, lambda value: value.is_source))
    for node in [node for node in needed if node.unfused is not None]:
        if (head := _head_of(node)) is None or head in needed:
            _unfuse(node)


def _unfuse(node: Node) -> None:
    assert node.unfused is not None
    node.inputs, node.unfused, node.run = node.unfused.outputs, None, lambda _, own: own


def _head_of(fused: Node) -> Node | None:
    """The node that makes the logits of a fused loss, unless they are known already."""
    assert fused.unfused is not None
    logits = [value for value in fused.unfused.inputs if value.spec.is_differentiable]
    before = nodes_for(logits[:1], lambda v: v.is_source or v in fused.inputs)
    return before[0] if before and before[0].head is not None else None


class StagePlan:
    """One stage's part: its nodes in order, and the values that it reads, gets and hands on."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: dict[Value, Source] = {}
        self.received: list[Value] = []
        self.sent: list[Value] = []
        self.outputs: list[Value] = []
        self.frees: dict[Node, list[Value]] = {}  # the values that nothing reads after a node

    def find_lifetimes(self, others: Iterable[Value] = ()) -> None:
        alive = {*self.sent, *self.outputs, *others}
        for node in reversed(self.nodes):
            used = dict.fromkeys(
                [*node.inputs, *(v for v in node.outputs if v not in self.sources)]
            )
            self.frees[node] = [value for value in used if value not in alive]
            alive.update(node.inputs)

    def layers(self) -> list[list[Node]]:
        """The nodes, in runs of one block's call with the glue after it."""
        return [list(own) for _, own in groupby(self.nodes, layer_of)]

    def after_fused_heads(self, root: Value | None) -> tuple[list[Node], list[Node]]:
        """The fused losses whose values can wait for the backward pass, and the nodes after them.

        Those nodes must be linear, so that no gradient depends on such a value.
        """
        fused = [node for node in self.nodes if node.unfused is not None]
        derived = {value: {node} for node in fused for value in node.outputs}
        after = []
        for node in self.nodes if fused else ():
            if own := [derived[value] for value in node.inputs if value in derived]:
                is_scaled = (
                    node.name in _SCALINGS
                    and len(own) == 1
                    and not any(
                        value.requires_grad for value in node.inputs if value not in derived
                    )
                )
                if node.name == "div" and node.inputs[0] not in derived:
                    return [], []
                if not (is_scaled or node.name in _SUMS):
                    return [], []
                derived |= dict.fromkeys(node.outputs, set().union(*own))
                after.append(node)
        is_reached = root is None or (derived.get(root) == set(fused) and _is_on_path(root, fused))
        if not is_reached or any(value in derived for value in self.sent):
            return [], []
        return fused, after


def _is_on_path(root: Value, fused: list[Node]) -> bool:
    return set(fused) <= set(nodes_for([root], lambda value: not value.requires_grad))


def layer_of(node: Node) -> int:
    """What follows from the batch alone comes first, and belongs to no layer."""
    return -1 if node.outputs[0].is_data else node.layer


class Plan:
    """Computes `wanted`, and runs the nodes in `effects`. `source` says where a value comes from.

    A plan does not change when more values become known, so a second pass can follow it again.
    """

    def __init__(
        self,
        wanted: Sequence[Value],
        stages: int,
        effects: Iterable[Node] = (),
        source: Callable[[Value], Source | None] = source_of,
    ) -> None:
        self.stages = [StagePlan() for _ in range(stages)]
        self.sources: dict[Value, Source] = {}
        self._nodes: list[set[Node]] = [set() for _ in range(stages)]
        self._reaches: dict[Value, int] = defaultdict(int)  # the last stage that it is sent to
        self._source = source
        for value in wanted:
            # What any stage can compute goes to the last, which has the loss to report anyway.
            stage = self._home(value) if value.stages and not self._is_real(value) else stages - 1
            self.stages[stage].outputs.append(value)
            self._need(value, stage)
        for node in effects:
            self._need(node.outputs[0], self._home(node.outputs[0]))
        for value, last in self._reaches.items():
            for stage in range(self._home(value), last):
                self.stages[stage].sent.append(value)
                self.stages[stage + 1].received.append(value)
        for own, nodes in zip(self.stages, self._nodes, strict=True):
            own.nodes = sorted(nodes, key=lambda node: (layer_of(node) >= 0, node.order))
        self.nodes = sorted(set().union(*self._nodes), key=lambda node: node.order)
        self._with_grad = {value for value in wanted if value.requires_grad}
        for node in reversed(self.nodes):
            if not self._with_grad.isdisjoint(node.outputs):
                self._with_grad.update(value for value in node.inputs if value.requires_grad)
        values = [*self.sources, *(value for node in self.nodes for value in node.outputs)]
        # Whether micro-batches differ. If not, one piece does the work.
        self.is_cut = Source.KEPT in self.sources.values() or any(
            value.placement is not WHOLE for value in values
        )

    def _is_real(self, value: Value) -> bool:
        return self._source(value) is Source.REAL

    def _home(self, value: Value) -> int:
        return min(value.stages or [0])

    def _need(self, value: Value, stage: int) -> None:
        waiting = [(value, stage)]
        while waiting:
            value, stage = waiting.pop()
            source = self._source(value)
            if value.stages is not None and stage not in value.stages and source is not Source.REAL:
                self._reaches[value] = max(self._reaches[value], stage)
                stage = self._home(value)
            if source is not None:
                self.sources[value] = self.stages[stage].sources[value] = source
            elif (node := value.node) is not None and node not in self._nodes[stage]:
                if node.unfused is not None and _head_of(node) is None:
                    _unfuse(node)  # the step has written to the head since
                self._nodes[stage].add(node)
                waiting += [(each, stage) for each in node.inputs]

    def again(self, wanted: Sequence[Value]) -> "Plan":
        """A plan for some of this one's values, from the same sources."""
        plan = Plan(wanted, len(self.stages), (), self.sources.get)
        plan.is_cut = self.is_cut
        return plan

    def inputs_with_grad(self, kind: Source) -> list[Value]:
        """Those that a gradient can reach, which one that is only used detached is not."""
        return [v for v, own in self.sources.items() if own is kind and v in self._with_grad]
